// One version: where it came from, what it takes, how well it does, and how to call it.

import * as api from "../api.js";
import { h } from "../dom.js";
import { classesCard, gatesCard, protocolsCard, trainingCard } from "../figures.js";
import { count, percent } from "../format.js";
import { historyCard } from "../history.js";
import { inputSize, originFacts, preprocessingFacts } from "../manifest.js";
import { card, facts, heading, hint, paged, pill, searchable, tiles, time } from "../parts.js";
import { aliasPills, exact, link, untrainedPill, versionLink } from "../references.js";
import { callsCard } from "../snippets.js";

const FIRST_LABELS = 24;

export async function versionScreen({ name, number, server }) {
  const version = await api.version(exact({ name, number }));
  const { summary, manifest } = version;
  const reference = exact(summary);
  const about = h(
    "div.row",
    aliasPills(summary),
    untrainedPill(summary.trained),
    h("span", "Made ", time(summary.created)),
  );
  const actions = h(
    "div.row",
    h("a.button", { href: link("compare", { a: name, b: reference }) }, "Compare"),
    h("a.button.primary", { href: link("try", { model: reference }) }, "Try it"),
  );
  return [
    heading([h("a", { href: `#/models/${name}` }, name), `:${summary.number}`], about, actions),
    summary.note && card("Note", h("p.note", summary.note)),
    tiles(
      [
        "Top-1",
        percent(summary.accuracy?.top1),
        summary.accuracy ? `on ${summary.accuracy.data ?? "held-out images"}` : "not measured",
      ],
      ["Classes", count(manifest.labels.length)],
      ["Input", inputSize(manifest.preprocessing), "pixels"],
      ["Network", manifest.network],
    ),
    h("div.columns", originCard(version), card("Preprocessing", facts(preprocessingFacts(manifest)))),
    protocolsCard(version),
    classesCard(version),
    gatesCard(version),
    trainingCard(version),
    labelsCard(manifest.labels),
    callsCard(reference, manifest.labels.length ? "classify" : "embed", server),
    h("div.columns", historyCard(version.history), summary.trained && nextStepCard(summary, version.has_prod)),
  ];
}

function originCard({ manifest, parent, children }) {
  return card(
    "Where it came from",
    facts({
      ...originFacts(manifest),
      Parent: parent ? versionLink(parent) : manifest.origin.parent,
      Children:
        children.length > 0 &&
        h(
          "span.row",
          children.map((child) => versionLink(child)),
        ),
    }),
  );
}

function labelsCard(labels) {
  if (!labels.length)
    return card("Labels", h("p.quiet", "This version is a backbone. It gives features, and has no classes."));
  const draw = (found) => {
    const list = h("div.row");
    return [list, paged(list, found, ([index, label]) => pill(`${index} ${label}`), FIRST_LABELS)];
  };
  const [box, results] = searchable("Search labels", [...labels.entries()], (entry) => entry.join(" "), draw);
  return card(null, h("div.row.spread", h("h2", "Labels"), labels.length > FIRST_LABELS && box), results);
}

/** The console never changes the registry, so it shows the commands that do. */
function nextStepCard({ name, number, aliases, canaries, shadows }, hasProd) {
  const [trial] = Object.keys({ ...canaries, ...shadows });
  const alias = `${name}@${trial ?? aliases[0] ?? "prod"}`;
  const promote = hint(
    "Promote it, if it is as good on your labelled images:",
    `cnnreg alias ${alias} ${number} --gate DATA`,
  );
  if (trial) return card("Next step", promote, hint("Or end its trial:", `cnnreg rollback ${alias}`));
  if (aliases.length)
    return card("Next step", hint(`Undo the last move of ${aliases[0]}:`, `cnnreg rollback ${alias}`));
  // A gate and a shadow both need a version to compare with.
  if (!hasProd)
    return card("Next step", hint("Make it the first prod:", `cnnreg alias ${alias} ${number} --expect none`));
  return card(
    "Next step",
    promote,
    hint("Or first run it beside prod, unseen by callers:", `cnnreg alias ${alias} ${number} --shadow 10`),
  );
}
