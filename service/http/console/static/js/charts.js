// Bars, histograms and line plots.

import { h } from "./dom.js";
import { count, percent } from "./format.js";

/** Labelled shares, from [label, share]. */
export function bars(items) {
  const bar = ([label, share]) =>
    h("li", h("span", label), h("span.number", percent(share)), h("span.track", { "--share": share }));
  return h("ol.bars", items.map(bar));
}

/** Columns, from [label, count]. */
export function histogram(items) {
  const most = Math.max(1, ...items.map(([, number]) => number));
  const column = ([label, number]) =>
    h(
      "li",
      { title: count(number) },
      h("span.column", { "--share": number / most }),
      label,
      h("span.unseen", `: ${number}`),
    );
  return h("ol.histogram", items.map(column));
}

/**
 * Lines from zero up. `series` maps each name to its values, evenly spaced, with null for a gap.
 * `ends` labels the first and the last.
 */
export function plot(series, { format, ends, top }) {
  const lines = Object.entries(series);
  top ??= roundUp(Math.max(...lines.flatMap(([, values]) => values)) || 1);
  const summary = lines.map(([name, values]) => `${name}: ${format(values.at(-1))} at the end`).join("; ");
  return h(
    "figure.plot",
    h(
      "figcaption.row",
      lines.map(([name], place) => h(`span.key.series-${place}`, name)),
    ),
    h(
      "div.y",
      [top, top / 2, 0].map((tick) => h("span", format(tick))),
    ),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": summary },
      h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
      lines.map(([, values], place) => h(`path.series-${place}`, { d: outline(values, top) })).reverse(),
    ),
    h(
      "div.x",
      ends.map((end) => h("span", end)),
    ),
  );
}

function outline(values, top) {
  const step = 100 / Math.max(1, values.length - 1);
  const piece = (value, place) => {
    const point = `${place * step} ${100 - (100 * value) / top}`;
    return (values[place - 1] ?? null) === null ? `M${point}h0` : `L${point}`; // h0 draws a lone value as a dot
  };
  return values.map((value, place) => (value === null ? "" : piece(value, place))).join("");
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}
