// Every name, with its aliases, accuracy and last change.

import * as api from "../api.js";
import { h } from "../dom.js";
import { count, percent, plural } from "../format.js";
import { card, heading, searchable, table, time } from "../parts.js";
import { aliasPills, noModels, untrainedPill } from "../references.js";

export async function modelsScreen() {
  const models = await api.models();
  if (!models.length) return [heading("Models"), noModels()];
  const [box, results] = searchable("Search names, aliases and notes", models, textOf, modelTable);
  const versions = models.reduce((sum, { numbers }) => sum + numbers.length, 0);
  return [
    heading("Models", `${plural(models.length, "name")}, ${plural(versions, "version")}`, box),
    card(null, results),
  ];
}

function textOf({ name, usual, aliased }) {
  const words = ({ network, note, aliases, canaries, shadows }) => [
    network,
    note,
    aliases,
    Object.keys(canaries).map((alias) => `${alias} canary`),
    Object.keys(shadows).map((alias) => `${alias} shadow`),
  ];
  return [name, [usual, ...aliased].map(words)].flat(Infinity).join(" ");
}

function modelTable(models) {
  return table(models, [
    [
      "Name",
      ({ name, usual }) => [
        h("a", { href: `#/models/${name}` }, name),
        h("p.quiet.small.wide-only", `${usual.network}, ${usual.origin}`),
      ],
    ],
    [
      "Aliases",
      ({ aliased, usual }) =>
        h(
          "div.row",
          aliased.map((each) => aliasPills(each, true)),
          untrainedPill(usual.trained),
        ),
    ],
    ["Top-1", ({ usual }) => accuracyCell(usual), "number"],
    ["Versions", ({ numbers }) => count(numbers.length), "number.wide-only"],
    ["Last change", ({ changed }) => time(changed), "number.quiet.wide-only"],
  ]);
}

export function accuracyCell({ accuracy }) {
  if (!accuracy) return h("span.quiet", "–");
  return [
    h("b", percent(accuracy.top1)),
    h("p.quiet.small.wide-only", accuracy.data ? `on ${accuracy.data} (${accuracy.tta})` : "on held-out images"),
  ];
}
