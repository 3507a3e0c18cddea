// One name: its versions and its history.

import * as api from "../api.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import { historyCard } from "../history.js";
import { card, heading, table, time } from "../parts.js";
import { aliasPills, exact, link, untrainedPill, versionLink } from "../references.js";
import { accuracyCell } from "./models.js";

const FIRST_VERSIONS = 15;

export async function modelScreen({ name }) {
  const { versions, history } = await api.model(name);
  const [a, b] = versions.slice(-2).map(exact);
  const actions = h(
    "div.row",
    b && h("a.button", { href: link("compare", { a, b }) }, "Compare"),
    h("a.button.primary", { href: link("try", { model: name }) }, "Try it"),
  );
  return [
    heading(name, plural(versions.length, "version"), actions),
    card(
      null,
      table(
        versions.toReversed(),
        [
          ["Version", (each) => [versionLink(exact(each)), h("p.quiet.small.note", each.note)]],
          ["Aliases", (each) => h("div.row", aliasPills(each), untrainedPill(each.trained))],
          ["Origin", ({ network, origin }) => `${network}, ${origin}`, "quiet.wide-only"],
          ["Top-1", accuracyCell, "number"],
          ["Made", ({ created }) => time(created), "number.quiet.wide-only"],
        ],
        FIRST_VERSIONS,
      ),
    ),
    historyCard(history),
  ];
}
