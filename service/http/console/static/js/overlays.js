// What can be drawn over a photo. Each takes the file, its record and its views, and gives marks and a caption.

import * as api from "./api.js";
import { h } from "./dom.js";
import { percent, plural } from "./format.js";

const MAP_SCALE = 2; // times the version's crop: its map then has several cells each way, and is still quick
const MAX_SCALE = 1024; // the server's limit
const MAP_PIXELS = 128; // each way; the browser smooths them

export const OVERLAYS = { Photo: async () => ({}), Crops: crops, "Score map": scoreMap, Boxes: boxes };

function frame(kind, [x0, y0, x1, y1], label) {
  return h(`div.frame.${kind}`, { "--x0": x0, "--y0": y0, "--x1": x1, "--y1": y1 }, label && h("span", label));
}

async function crops(_file, record, { windows, in_order }) {
  const each = Math.round(record.views / record.model.split("+").length);
  const seen = in_order ? windows.slice(0, each) : windows;
  const places = new Map(seen.map((window) => [String(window), window]));
  const caption =
    each < seen.length
      ? `${record.tta} stopped after ${each} of these ${seen.length} views.`
      : `${record.tta} took ${plural(each, "view")} in ${plural(places.size, "place")}. The first is yellow.`;
  return { marks: [...places.values()].map((window) => frame("crop", window)), caption };
}

async function boxes(file, record, { width, height }) {
  const located = await api.run("locate", record.model, file);
  // Only a detector's boxes are several objects. Another's are guesses at one, and would hide each other.
  const found = located.tta === "detector" ? located.boxes : located.boxes.slice(0, 1);
  const box = ({ box, label, probability }) =>
    frame(
      "box",
      box.map((value, place) => value / (place % 2 ? height : width)),
      `${label} ${percent(probability, 0)}`,
    );
  return {
    marks: found.map(box).reverse(),
    caption: `${plural(found.length, "box", "boxes")}, by the ${located.tta} method.`,
  };
}

async function scoreMap(file, record) {
  const scale = Math.min(MAX_SCALE, MAP_SCALE * (await api.describe(record.model)).crop);
  const map = await api.run("score-map", record.model, file, { scale });
  const canvas = h("canvas", { width: MAP_PIXELS, height: MAP_PIXELS });
  const first = Math.max(0, map.classes.indexOf(record.top[0].index));
  const choice = h(
    "select",
    { "aria-label": "Class to map", onchange: () => paint(canvas, map, choice.selectedIndex) },
    map.labels.map((label, place) => h("option", { selected: place === first }, label)),
  );
  paint(canvas, map, first);
  return { marks: canvas, caption: ["Yellow is where it scores highest for ", choice] };
}

/** Shade the photo where the class scores low, and tint it where it scores high. */
function paint(canvas, map, place) {
  const logits = map.logits[place];
  const low = Math.min(...logits.map((row) => Math.min(...row)));
  const range = Math.max(...logits.map((row) => Math.max(...row))) - low || 1;
  const cell = (pixel, side) => (((pixel + 0.5) / MAP_PIXELS) * side - map.centre) / map.stride;
  const image = new ImageData(MAP_PIXELS, MAP_PIXELS);
  for (let y = 0; y < MAP_PIXELS; y++) {
    const row = logits[0].map((_, column) =>
      between((at) => logits[at][column], logits.length, cell(y, map.image_height)),
    );
    for (let x = 0; x < MAP_PIXELS; x++) {
      const heat = (between((at) => row[at], row.length, cell(x, map.image_width)) - low) / range;
      const colour = [20 + 235 * heat, 10 + 200 * heat ** 2, 70 - 40 * heat, 200 - 95 * heat];
      image.data.set(colour, 4 * (y * MAP_PIXELS + x));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** Linear interpolation, which holds the end values beyond the ends. */
function between(valueAt, length, position) {
  const at = Math.min(Math.max(position, 0), length - 1);
  return valueAt(Math.floor(at)) * (1 - (at % 1)) + valueAt(Math.ceil(at)) * (at % 1);
}
