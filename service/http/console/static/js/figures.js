// What has been measured on a version: evaluations, gates and training curves.

import { plot } from "./charts.js";
import { h } from "./dom.js";
import { count, decimal, interval, percent, points } from "./format.js";
import { trainingFacts } from "./manifest.js";
import { card, facts, hint, pill, searchable, table, time } from "./parts.js";
import { exact, versionLink } from "./references.js";

export const FIRST_CLASSES = 10;

/** The newest evaluation for each data set and protocol, newest first, by a key that names them. */
export function evaluations({ attachments }) {
  const found = new Map();
  for (const { kind, result } of attachments.toReversed()) {
    const key = `${result.data} (${result.tta}${result.scales?.length ? ` at ${result.scales.join(", ")}` : ""})`;
    if (kind === "evaluation" && !found.has(key)) found.set(key, result);
  }
  return found;
}

export function protocolsCard(version) {
  const results = [...evaluations(version)];
  if (!results.length) {
    const command = `cnnreg evaluate ${exact(version.summary)} DATA`;
    return card(
      "Accuracy by protocol",
      hint("This version has not been evaluated. Measure it on labelled images:", command),
    );
  }
  return card(
    "Accuracy by protocol",
    table(results, [
      ["Data and protocol", ([name]) => name],
      ["Images", ([, each]) => count(each.images), "number.wide-only"],
      ["Top-1", ([, each]) => h("b", percent(each.top1)), "number"],
      ["95% interval", ([, each]) => interval(each.top1_interval), "number.quiet.wide-only"],
      ["Top-5", ([, each]) => percent(each.top5), "number"],
      ["Balanced", ([, each]) => percent(each.balanced_accuracy), "number.wide-only"],
      ["Views", ([, each]) => decimal(each.views), "number"],
    ]),
  );
}

export function classesCard(version) {
  const sources = [...evaluations(version), ["the images that training held out", version.manifest.details.training]];
  const [source, { classes }] = sources.find(([, result]) => result?.classes) ?? [null, {}];
  if (!classes) return null;
  const worstFirst = classes.filter(({ images }) => images).sort((a, b) => a.recall - b.recall);
  const [box, results] = searchable(
    "Search classes",
    worstFirst,
    ({ label }) => label,
    (found) =>
      table(
        found,
        [
          ["Class", ({ label }) => label],
          ["Images", ({ images }) => count(images), "number"],
          ["Recall", ({ recall }) => h("b", percent(recall)), "number"],
          ["95% interval", ({ recall_interval }) => interval(recall_interval), "number.quiet.wide-only"],
          ["Precision", ({ precision }) => percent(precision), "number"],
        ],
        FIRST_CLASSES,
      ),
  );
  const about = h("p.quiet", `On ${source}, with the weakest first.`);
  return card("Accuracy by class", h("div.row.spread", about, worstFirst.length > FIRST_CLASSES && box), results);
}

export function gatesCard({ attachments }) {
  const gates = attachments.filter(({ kind }) => kind === "gate").reverse();
  return (
    gates.length > 0 &&
    card(
      "Gates",
      table(gates, [
        [
          "Verdict",
          ({ result }) => [
            result.passed ? pill("passed", "stable") : pill("refused", "bad"),
            h("p.small.quiet", [result.refusal, ...result.warnings].filter(Boolean).join("; ")),
          ],
        ],
        ["Against", ({ result }) => [versionLink(result.current), ` on ${result.data}`]],
        ["Top-1 points", ({ result }) => points(result.candidate_top1 - result.current_top1), "number"],
        ["Fixed", ({ result }) => count(result.fixed), "number.wide-only"],
        ["Broke", ({ result }) => count(result.broke), "number.wide-only"],
        ["When", ({ created }) => time(created), "number.quiet.wide-only"],
      ]),
    )
  );
}

export function trainingCard({ manifest }) {
  const curves = manifest.details.training?.curves;
  if (!curves?.length) return null;
  const curve = (title, name, options) =>
    h(
      "div.stack",
      h("h3", title),
      plot(
        { Training: curves.map((epoch) => epoch[name]), "Held out": curves.map((epoch) => epoch[`val_${name}`]) },
        { ends: ["Epoch 1", curves.length], ...options },
      ),
    );
  const accuracy = curve("Accuracy", "accuracy", { format: (share) => percent(share, 0), top: 1 });
  return card(
    "Training",
    facts(trainingFacts(manifest)),
    h("div.columns", accuracy, curve("Loss", "loss", { format: decimal })),
  );
}
