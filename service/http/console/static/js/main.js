// Draws the screen that the address names. A screen is an async function that returns its elements.

import * as api from "./api.js";
import { fill, h } from "./dom.js";
import { emptyState, load, loading, problem } from "./parts.js";
import { compareScreen } from "./screens/compare.js";
import { liveScreen } from "./screens/live.js";
import { modelScreen } from "./screens/model.js";
import { modelsScreen } from "./screens/models.js";
import { signInScreen } from "./screens/sign-in.js";
import { tryScreen } from "./screens/try.js";
import { versionScreen } from "./screens/version.js";

const main = document.querySelector("main");
let leaving = new AbortController(); // stops a screen's timers and listeners

function choose([section, name, number]) {
  if (section === "models") return number ? versionScreen : name ? modelScreen : modelsScreen;
  return new Map([
    ["compare", compareScreen],
    ["try", tryScreen],
    ["live", liveScreen],
  ]).get(section);
}

async function show() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, name, number] = (path || "models").split("/");
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  const draw = async () => {
    const screen = choose([section, name, number]);
    if (!screen) throw new Error("The console has no such screen.");
    const server = await api.server();
    const serves = server.references.join(", ") || "the whole registry";
    fill(document.querySelector("#about"), `cnnreg ${server.version}, serving ${serves}`);
    return screen({ name, number, query: Object.fromEntries(new URLSearchParams(query)), server, signal });
  };
  await load(main, draw, loading(), failed);
  document.title = [main.querySelector("h1")?.textContent, "cnnreg"].filter(Boolean).join(" · ");
  main.querySelector("[autofocus]")?.focus();
}

function failed(error) {
  if (error.status === 401) return signInScreen(error, show);
  return emptyState("This can't be shown", problem(error), h("button", { onclick: show }, "Try again"));
}

addEventListener("hashchange", () => {
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
  show();
});
show();
