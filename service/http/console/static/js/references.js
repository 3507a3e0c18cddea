// Models' names on the page: links to their screens, their aliases, and the box in which to choose one.

import { fill, h } from "./dom.js";
import { emptyState, field, hint, pill } from "./parts.js";

const MAX_SUGGESTIONS = 50;

export const exact = ({ name, number }) => `${name}:${number}`;
export const link = (screen, query) => `#/${screen}?${new URLSearchParams(query)}`;

export function versionLink(reference, text = reference) {
  return h("a", { href: `#/models/${reference.replace(":", "/")}` }, text);
}

/** A version's aliases in each role. `numbered` says which version that is. */
export function aliasPills({ number, aliases, canaries, shadows }, numbered = false) {
  const target = numbered ? ` → ${number}` : "";
  const trials = (shares, role) =>
    Object.entries(shares).map(([alias, share]) => pill(`${alias} ${share}% ${role}${target}`, role));
  return [
    aliases.map((alias) => pill(alias + target, "stable")),
    trials(canaries, "canary"),
    trials(shadows, "shadow"),
  ];
}

export function untrainedPill(trained) {
  return !trained && pill("untrained");
}

/** A text box that suggests references, and takes any. */
export function picker(label, models, value, onChoose, placeholder = "name, name:3 or name@prod") {
  const references = models.flatMap(({ name, numbers, aliased }) =>
    [
      name,
      aliased.flatMap(({ aliases }) => aliases.map((alias) => `${name}@${alias}`)),
      numbers.map((number) => exact({ name, number })).reverse(),
    ].flat(),
  );
  const list = h("datalist", { id: `${label.replaceAll(" ", "-")}-suggestions` });
  const box = h("input", {
    value,
    placeholder,
    list: list.id,
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    oninput: () => suggest(box.value.trim().toLowerCase()),
    onchange: () => onChoose(box.value.trim()),
  });
  function suggest(text) {
    const found = references.filter((each) => each.toLowerCase().includes(text)).slice(0, MAX_SUGGESTIONS);
    fill(
      list,
      found.map((each) => h("option", { value: each })),
    );
  }
  suggest("");
  return field(label, [box, list]);
}

/** Put a screen's choices in its address, so that it can be shared, without drawing it anew. */
export function remember(screen, choices) {
  history.replaceState(
    null,
    "",
    link(
      screen,
      Object.entries(choices).filter(([, value]) => value),
    ),
  );
}

export function noModels() {
  return emptyState(
    "The registry is empty",
    hint("Export a published network, and reload this page.", "cnnreg export resnet50"),
    hint(
      "Then train on a folder of your own photos, with a subfolder for each class.",
      "cnnreg train resnet50 PHOTOS --from resnet50 --freeze --name NAME",
    ),
  );
}
