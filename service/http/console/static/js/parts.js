// The pieces that screens are made of.

import { fill, h } from "./dom.js";
import { ago, count } from "./format.js";

const PAGE_ITEMS = 50;

export function heading(title, about, ...actions) {
  return h("header.row.spread", h("div.heading", h("h1", title), about && h("div.quiet", about)), actions);
}

export function card(title, ...content) {
  return h("section.card", title && h("h2", title), content);
}

export function pill(text, tone = "") {
  return h(`span.pill.${tone}`, text);
}

export function time(when) {
  return h("time", { datetime: when, title: new Date(when).toLocaleString() }, ago(when));
}

/** Large figures, from [name, figure, remark]. */
export function tiles(...items) {
  const tile = ([name, figure, remark]) => h("div.tile", h("dt", name), h("dd.figure", figure), h("dd.small", remark));
  return h("dl.tiles", items.map(tile));
}

/** Names and values. Those without a value are left out. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    known.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

/** Draws items into `list` a page at a time, which keeps long ones quick. Returns the button for more. */
export function paged(list, items, draw, size = PAGE_ITEMS) {
  const button = h("button", { onclick: showMore });
  function showMore() {
    const shown = list.childElementCount;
    list.append(...items.slice(shown, shown + (shown ? PAGE_ITEMS : size)).map(draw));
    button.hidden = list.childElementCount === items.length;
    fill(button, `Show more (${count(items.length - list.childElementCount)} left)`);
  }
  showMore();
  return button;
}

/** Each column is [title, cell for an item, classes such as "number.wide-only"]. */
export function table(items, columns, pageSize) {
  const body = h("tbody");
  const row = (item) =>
    h(
      "tr",
      columns.map(([, cell, classes = ""]) => h(`td.${classes}`, cell(item))),
    );
  const titles = columns.map(([title, , classes = ""]) => h(`th.${classes}`, { scope: "col" }, title));
  return [h("div.scrolls", h("table", h("thead", h("tr", titles)), body)), paged(body, items, row, pageSize)];
}

/** A search box, and a place that shows the items whose text has all of its words. */
export function searchable(label, items, textOf, draw) {
  const results = h("div.stack");
  const texts = items.map((item) => textOf(item).toLowerCase());
  const box = h("input", { type: "search", placeholder: label, "aria-label": label, oninput: search });
  function search() {
    const words = box.value.toLowerCase().split(/\s+/);
    const found = items.filter((_, place) => words.every((word) => texts[place].includes(word)));
    fill(results, found.length ? draw(found) : h("p.quiet", { role: "status" }, `Nothing matches “${box.value}”.`));
  }
  search();
  return [box, results];
}

export function field(label, control) {
  return h("label.field", h("span", label), control);
}

/** Radio buttons in a row. */
export function choices(label, options, chosen, onChoose) {
  const choice = (option) =>
    h(
      "label",
      h("input", { type: "radio", name: label, checked: option === chosen, onchange: () => onChoose(option) }),
      option,
    );
  return h("fieldset.field", h("legend", label), h("div.choices", options.map(choice)));
}

/** Text to copy. Where the browser keeps the clipboard from us, it is selected instead. */
export function command(text) {
  const code = h("pre", { tabindex: 0 }, text);
  const button = h("button", { onclick: copy, onblur: () => fill(button, "Copy"), "aria-live": "polite" }, "Copy");
  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      fill(button, "Copied");
    } catch {
      getSelection().selectAllChildren(code);
      fill(button, "Selected");
    }
  }
  return h("div.command", code, button);
}

/** Why there is nothing to show, and the command that changes that. */
export function hint(text, next) {
  return [h("p.quiet", text), next && command(next)];
}

export function emptyState(title, ...content) {
  return h("section.card.state", h("h2", title), content);
}

export function loading(text = "Loading…") {
  return h("p.loading", { role: "status" }, text);
}

export function problem(error) {
  return h("p.problem", { role: "alert" }, error.message);
}

const latest = new WeakMap();

/** Fill an element with what `make` resolves to, or with its error. A later call on the element wins. */
export async function load(element, make, waiting = loading(), onError = problem) {
  latest.set(element, make);
  fill(element, waiting);
  const content = await make().catch(onError);
  if (latest.get(element) === make) fill(element, content);
}
