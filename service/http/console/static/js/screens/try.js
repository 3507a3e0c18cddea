// Classifies the user's own photos, with one model or two.

import * as api from "../api.js";
import { bars } from "../charts.js";
import { fill, h } from "../dom.js";
import { plural } from "../format.js";
import { OVERLAYS } from "../overlays.js";
import { card, choices, field, heading, load, loading, pill, problem } from "../parts.js";
import { exact, noModels, picker, remember, untrainedPill, versionLink } from "../references.js";

const MAX_PHOTOS = 24;

let photos = []; // {file, url, answers}, newest first; they stay while other screens are visited

export async function tryScreen({ query, signal }) {
  const models = await api.models();
  if (!models.length) return [heading("Try it"), noModels()];
  const usual = (models.find((each) => each.usual.trained) ?? models[0]).usual;
  const chosen = {
    model: query.model ?? exact(usual),
    other: query.other ?? "",
    tta: query.tta ?? "",
    show: query.show ?? "",
  };
  const results = h("div.stack");
  const notice = h("div", { hidden: true });
  const protocol = h("select", { onchange: () => choose("tta", protocol.value) });
  const draw = () =>
    fill(
      results,
      photos.map((photo) => photoCard(photo, { ...chosen }, () => keep(photos.filter((each) => each !== photo)))),
    );

  async function choose(name, value) {
    chosen[name] = value;
    if (name === "model") await offerProtocols(protocol, chosen);
    if (signal.aborted) return;
    remember("try", chosen);
    draw();
  }

  function keep(kept) {
    for (const { url } of photos.filter((photo) => !kept.includes(photo))) URL.revokeObjectURL(url);
    photos = kept;
    draw();
  }

  function add(files) {
    const added = [...files]
      .slice(0, MAX_PHOTOS)
      .map((file) => ({ file, url: URL.createObjectURL(file), answers: new Map() }));
    notice.hidden = files.length + photos.length <= MAX_PHOTOS;
    keep([...added, ...photos].slice(0, MAX_PHOTOS));
  }

  for (const { answers } of photos) answers.clear(); // an alias may have moved
  await offerProtocols(protocol, chosen);
  draw();
  return [
    heading("Try it", "Photos go to this server only, and it doesn't keep them."),
    card(
      null,
      h(
        "div.fields",
        picker("Model", models, chosen.model, (value) => choose("model", value)),
        picker("Second model", models, chosen.other, (value) => choose("other", value), "optional"),
        field("Protocol", protocol),
        choices("Show", Object.keys(OVERLAYS), chosen.show || "Photo", (value) => choose("show", value)),
      ),
    ),
    fill(
      notice,
      h(
        "p.quiet",
        { role: "status" },
        `This page keeps ${MAX_PHOTOS} photos. For more, use cnnreg classify or cnnreg score.`,
      ),
    ),
    dropzone(add, signal),
    results,
  ];
}

/** List the protocols that suit the model. A wrong name is reported with each photo. */
async function offerProtocols(select, chosen) {
  const { protocols } = await api.describe(chosen.model.split("+")[0] || "-").catch(() => ({ protocols: [] }));
  if (!protocols.includes(chosen.tta)) chosen.tta = "";
  const option = (name) => h("option", { selected: name === chosen.tta }, name);
  fill(select, h("option", { value: "" }, "The model's usual"), protocols.map(option));
}

/** The whole window takes dropped and pasted files. */
function dropzone(add, signal) {
  const input = h("input", { type: "file", multiple: true, hidden: true });
  const zone = h(
    "div.dropzone",
    h("span", "Drop or paste photos here, or"),
    h("button.primary", { onclick: () => input.click() }, "Choose photos"),
    input,
  );
  const listen = (type, listener) => addEventListener(type, listener, { signal });
  input.addEventListener("change", () => {
    add(input.files);
    input.value = ""; // so that the same file can be chosen again
  });
  listen("paste", ({ clipboardData: { files } }) => files.length && add(files));
  listen("dragleave", () => zone.classList.remove("over"));
  listen("dragover", (event) => {
    event.preventDefault();
    zone.classList.add("over");
  });
  listen("drop", (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    add(event.dataTransfer.files);
  });
  return zone;
}

function photoCard(photo, { model, other, tta, show }, remove) {
  const { name } = photo.file;
  const answers = [model, other].filter(Boolean).map((reference) => {
    const place = h("div.answer");
    load(
      place,
      () => answer(photo, reference, tta, show),
      loading(`Asking ${reference}… A model's first call also loads it.`),
    );
    return place;
  });
  const title = h(
    "div.row.spread",
    h("h2.note", name),
    h("button", { onclick: remove, "aria-label": `Remove ${name}` }, "Remove"),
  );
  return card(null, title, answers.length ? h("div.columns", answers) : h("p.quiet", "Choose a model."));
}

/** Ask once for each photo, so that drawing the screen again costs nothing. A failure is asked again. */
function once({ answers }, key, ask) {
  if (!answers.has(key))
    answers
      .set(key, ask())
      .get(key)
      .catch(() => answers.delete(key));
  return answers.get(key);
}

async function answer(photo, reference, tta, show) {
  const { file, url } = photo;
  const [record, views] = await once(photo, `${reference} ${tta}`, async () => {
    const record = await api.run("classify", reference, file, { tta });
    return [record, await api.views(record.model, file, record.tta)];
  });
  const unreadable = () => image.replaceWith(h("p", "The server read this format, but your browser can't show it."));
  const image = h("img", { src: url, alt: file.name, onerror: unreadable });
  const picture = h("div.photo", { "--aspect": views.width / views.height }, image);
  const caption = h("figcaption");
  load(
    caption,
    async () => {
      const overlay = await (Object.hasOwn(OVERLAYS, show) ? OVERLAYS[show] : OVERLAYS.Photo)(file, record, views);
      picture.append(...[overlay.marks ?? []].flat());
      return overlay.caption;
    },
    "Drawing…",
    problem,
  );
  const about = h(
    "div.row",
    record.model.split("+").map((member) => versionLink(member)),
    h("span.quiet.small", `${record.tta}, ${plural(record.views, "view")}`),
    untrainedPill(!record.untrained),
    record.unfamiliar && pill("unlike its training images", "warning"),
  );
  const top = bars(record.top.map(({ label, probability }) => [label, probability]));
  return h("div.parts", h("figure", picture, caption), h("div.stack", about, top));
}
