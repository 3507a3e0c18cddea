// Asks for the server's token.

import * as api from "../api.js";
import { h } from "../dom.js";
import { emptyState, field, problem } from "../parts.js";

export function signInScreen(error, retry) {
  if (error.message.includes("certificate")) {
    return emptyState(
      "This server needs a client certificate",
      h("p.quiet", "Add yours to the browser, and open the page again."),
    );
  }
  const token = h("input", {
    type: "password",
    required: true,
    autofocus: true,
    pattern: "\\s*[!-~]+\\s*",
    title: "ASCII, without spaces",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    api.setToken(token.value.trim());
    retry();
  };
  return emptyState(
    "This server needs its token",
    h("p.quiet", "It is in the file that the server was given with --token-file. It is kept until you close this tab."),
    api.hasToken() && problem(new Error("The server refused that token.")),
    h("form.fields", { onsubmit }, field("Token", token), h("button.primary", "Continue")),
  );
}
