// Two versions side by side.

import * as api from "../api.js";
import { h } from "../dom.js";
import { evaluations, FIRST_CLASSES } from "../figures.js";
import { count, percent, points } from "../format.js";
import { originFacts, preprocessingFacts, trainingFacts } from "../manifest.js";
import { card, emptyState, heading, hint, load, table } from "../parts.js";
import { aliasPills, exact, link, noModels, picker, remember, versionLink } from "../references.js";

export async function compareScreen({ query: { a = "", b = "" } }) {
  const models = await api.models();
  if (!models.length) return [heading("Compare"), noModels()];
  const chosen = { a, b };
  const results = h("div.stack");
  const choose = (side) => (reference) => {
    chosen[side] = reference;
    remember("compare", chosen);
    load(results, () => comparison(chosen));
  };
  load(results, () => comparison(chosen));
  return [
    heading("Compare", "Two versions side by side."),
    card(null, h("div.fields", picker("Current", models, a, choose("a")), picker("Candidate", models, b, choose("b")))),
    results,
  ];
}

async function comparison({ a, b }) {
  if (!a || !b)
    return emptyState(
      "Choose two versions",
      h("p.quiet", "Their accuracy, origin and preprocessing will appear here."),
    );
  const pair = await Promise.all([api.version(a), api.version(b)]);
  const [first, second] = pair.map(({ summary }) => exact(summary));
  const [before, after] = pair.map(evaluations);
  const shared = [...before.keys()]
    .filter((key) => after.has(key))
    .map((key) => [key, before.get(key), after.get(key)]);
  return [
    card(
      "Accuracy",
      shared.length > 0 &&
        gainTable(
          "Data and protocol",
          first,
          second,
          shared.map(([key, x, y]) => [key, x.top1, y.top1]),
        ),
      hint(
        shared.length
          ? "A small difference may be chance. For a paired test on the same images:"
          : "They have not been evaluated on the same data with the same protocol. Test both on the same images:",
        `cnnreg compare ${first} ${second} DATA`,
      ),
    ),
    classesCard(first, second, shared),
    card(
      null,
      h(
        "div.row.spread",
        h("h2", "Details"),
        h("a", { href: link("try", { model: first, other: second }) }, "Try both on a photo"),
      ),
      factsTable(pair),
    ),
  ];
}

/** Rows are [name, the first's share, the second's]. */
function gainTable(title, first, second, rows) {
  const gain = ([, x, y]) => h(`span.${y > x ? "better" : y < x ? "worse" : "quiet"}`, points(y - x));
  return table(
    rows,
    [
      [title, ([name]) => name],
      [first, ([, x]) => percent(x), "number"],
      [second, ([, , y]) => percent(y), "number"],
      ["Points", gain, "number"],
    ],
    FIRST_CLASSES,
  );
}

function classesCard(first, second, shared) {
  const [key, before, after] = shared.find(([, x, y]) => x.classes && y.classes) ?? [];
  if (!key) return null;
  const recalls = new Map(after.classes.map(({ label, recall }) => [label, recall]));
  const rows = before.classes
    .map(({ label, recall }) => [label, recall, recalls.get(label)])
    .filter(([, x, y]) => Number.isFinite(x) && Number.isFinite(y))
    .sort((p, q) => p[2] - p[1] - (q[2] - q[1]));
  return card(
    "Recall by class",
    h("p.quiet", `On ${key}, with the greatest fall first.`),
    gainTable("Class", first, second, rows),
  );
}

function factsTable(pair) {
  const sides = pair.map(({ summary, manifest }) => ({
    Note: summary.note,
    Parent: manifest.origin.parent,
    Classes: count(manifest.labels.length),
    ...originFacts(manifest),
    ...preprocessingFacts(manifest),
    ...trainingFacts(manifest),
  }));
  const names = Object.keys({ ...sides[0], ...sides[1] }).filter((name) => sides.some((side) => side[name]));
  const column = ({ summary }, place) => [
    h("div.row", versionLink(exact(summary)), aliasPills(summary)),
    (name) => h(sides[0][name] === sides[1][name] ? "span.note" : "mark.note", sides[place][name] || "–"),
  ];
  return table(names, [[h("span.unseen", "Property"), (name) => name, "quiet"], ...pair.map(column)]);
}
