// What the server is doing now.

import * as api from "../api.js";
import { bars, histogram, plot } from "../charts.js";
import { fill, h } from "../dom.js";
import { bytes, count, decimal, duration, percent, plural } from "../format.js";
import { card, emptyState, facts, heading, pill, problem, tiles } from "../parts.js";
import { between, buckets } from "../rates.js";
import { versionLink } from "../references.js";

const POLL_SECONDS = 2;
const POINTS = 60; // on a plot
const RECENT_POINTS = 5; // behind the large figures
const MAX_CLASSES = 6;

export async function liveScreen({ signal }) {
  let samples = [];
  let paused = false;
  const [board, trouble] = [h("div.stack"), h("div", { hidden: true })];
  const pause = h("button", { onclick: () => fill(pause, (paused = !paused) ? "Resume" : "Pause") }, "Pause");

  async function refresh() {
    const { status, activity } = await api.live();
    if (activity.seconds < samples.at(-1)?.seconds) samples = []; // the server has restarted
    samples = [...samples.slice(-POINTS), activity];
    if (paused) return;
    const focused = board.contains(document.activeElement) && document.activeElement.href;
    fill(
      board,
      serverFigures(samples),
      h("div.columns", batchesCard(activity), deviceCards(status)),
      trafficCards(status.traffic),
    );
    [...board.querySelectorAll("a")].find(({ href }) => href === focused)?.focus({ preventScroll: true });
  }

  async function poll() {
    if (signal.aborted) return;
    const error = await refresh().catch((error) => error);
    fill(trouble, error && problem(error)).hidden = !error;
    setTimeout(poll, 1000 * POLL_SECONDS);
  }

  await refresh();
  setTimeout(poll, 1000 * POLL_SECONDS);
  return [
    heading("Live", `Calls that run a model, over gRPC and HTTP. It updates every ${POLL_SECONDS} seconds.`, pause),
    trouble,
    board,
  ];
}

function serverFigures(samples) {
  const now = samples.at(-1);
  const recent = between(samples.at(-1 - RECENT_POINTS) ?? samples[0], now);
  const steps = samples.slice(1).map((sample, place) => between(samples[place], sample));
  const series = (name) => [...Array(POINTS - steps.length).fill(null), ...steps.map((step) => step[name])];
  const ends = [`${(POINTS * POLL_SECONDS) / 60} minutes ago`, "Now"];
  return [
    tiles(
      ["Calls a second", decimal(recent.answered), `${count(now.calls.OK ?? 0)} answered in all`],
      ["Images a second", decimal(recent.images), `${count(now.images)} in all`],
      ["Median latency", duration(recent.median), `95% within ${duration(recent.slow)}`],
      ["Refused as full", count(now.calls.RESOURCE_EXHAUSTED ?? 0), "calls in all"],
      ["Memory", bytes(now.memory), "of all processes"],
    ),
    h(
      "div.columns",
      card(
        "Calls a second",
        plot(
          { Answered: series("answered"), Refused: series("refused"), Failed: series("failed") },
          { format: decimal, ends },
        ),
      ),
      card(
        "Latency",
        plot({ Median: series("median"), "95th percentile": series("slow") }, { format: duration, ends }),
      ),
    ),
  ];
}

function batchesCard({ batch_sizes }) {
  const sizes = buckets(batch_sizes)
    .filter(([bound, number]) => bound < Infinity || number)
    .map(([bound, number]) => [bound < Infinity ? `≤${bound}` : "more", number]);
  if (!sizes.length) return card("Batch sizes", h("p.quiet", "No batch has run yet."));
  return card("Batch sizes", h("p.quiet.small", "Batches so far, by their number of views."), histogram(sizes));
}

function deviceCards({ devices, restarting_devices }) {
  const loaded = (models) => [...Map.groupBy(models, ({ model }) => model).keys()].map((model) => versionLink(model));
  const device = (each) =>
    card(
      `Device: ${each.description}`,
      facts({
        Busy: `${percent(each.busy, 0)} of the time, at ${decimal(each.views_per_second)} views a second`,
        Queue: plural(each.queued_images, "image"),
        "Models' memory": `${bytes(each.memory)} of ${bytes(each.memory_limit)}`,
        Loaded: each.models.length ? h("span.row", loaded(each.models)) : "Nothing yet",
      }),
    );
  return [
    restarting_devices > 0 &&
      card("Restarting", h("p.problem", `${plural(restarting_devices, "device")} can't answer yet.`)),
    devices.map(device),
  ];
}

function trafficCards(traffic) {
  if (!traffic.length) {
    return emptyState(
      "No image has been classified yet",
      h(
        "p.quiet",
        "Each version's mix of classes and its confidence will appear here. ",
        h("a", { href: "#/try" }, "Try a photo."),
      ),
    );
  }
  return traffic.map(({ model, role, images, classes, confidence, confidence_histogram, unfamiliar, shadow }) => {
    const about = [plural(images, "image"), unfamiliar !== null && `${count(unfamiliar)} unfamiliar`]
      .filter(Boolean)
      .join(", ");
    const commonest = classes
      .slice(0, MAX_CLASSES)
      .filter((each) => each.images)
      .map((each) => [each.label, each.images / images]);
    return card(
      null,
      h("div.row", h("h2", versionLink(model)), pill(role, role), h("span.quiet.small", about)),
      h(
        "div.columns",
        h("div.stack", h("h3", "Commonest classes"), bars(commonest)),
        h(
          "div.stack",
          h("h3", `Confidence, ${percent(confidence, 0)} on average`),
          histogram(confidence_histogram.map((number, tenth) => [`${10 * tenth}%`, number])),
        ),
      ),
      shadow &&
        facts({
          [`Differs from ${shadow.against}`]: `on ${count(shadow.disagreements)} of ${plural(images, "image")}`,
          "Commonest changes": shadow.changes
            .slice(0, 3)
            .map((each) => h("p", `${each.answered} → ${each.shadow} (${count(each.images)})`)),
          "Not run": `${count(shadow.dropped)} dropped, ${count(shadow.failed)} failed`,
          "Last failure": shadow.error,
        }),
    );
  });
}
