// What a version's manifest says, in words.

import { bytes, count, decimal, percent } from "./format.js";

const ORIGINS = {
  published: "Published weights",
  file: "Weights from a file",
  untrained: "Random weights",
  trained: "Trained",
  imported: "Imported",
  quantized: "Quantized to 8 bits",
};
const FITS = { crop: "Scaled to cover", squash: "Stretched to", pad: "Padded to" };

export function inputSize({ crop, crop_width = crop }) {
  return `${crop_width} × ${crop}`;
}

export function originFacts({ origin, network, details, files }) {
  return {
    Origin: ORIGINS[origin.kind],
    Network: network,
    Source: origin.source,
    Licence: origin.licence,
    "Agrees with parent": details.quantization && `on ${percent(details.quantization.agreement)} of images`,
    "Size of files": bytes(Object.values(files).reduce((sum, { size }) => sum + size, 0)),
  };
}

/** A manifest leaves out the fields that have their usual values. */
export function preprocessingFacts({ preprocessing, default_protocol, scales, activation }) {
  const { resize, resize_width = resize, fit = "crop", interpolation = "bilinear", colours, mean, std } = preprocessing;
  return {
    Resize: `${FITS[fit]} ${resize_width} × ${resize}, ${interpolation}`,
    Crop: inputSize(preprocessing),
    Colours: colours === "stored" ? "As stored in the file" : "Converted to sRGB",
    Mean: mean.map(decimal).join(", "),
    Deviation: std.map(decimal).join(", "),
    Scores: activation === "sigmoid" ? "Independent (sigmoid)" : "Sum to 1 (softmax)",
    "Usual protocol": default_protocol,
    Scales: scales.join(", "),
  };
}

export function trainingFacts({ details: { training } }) {
  if (!training?.images) return {};
  return {
    Mode: training.mode,
    Images: `${count(training.images.train)} to learn from, ${count(training.images.held_out)} held out`,
    "Held-out accuracy": percent(training.accuracy),
    "Epoch kept": `${training.epoch} of ${training.curves.length}`,
  };
}
