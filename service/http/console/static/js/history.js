// A model's history as a timeline.

import { h } from "./dom.js";
import { card, paged, time } from "./parts.js";

const FIRST_EVENTS = 8;

const SENTENCES = {
  register: ({ to }) => `Registered version ${to}`,
  delete: ({ to }) => `Deleted version ${to}`,
  restore: ({ to }) => `Restored version ${to}`,
  note: ({ to, note }) => `${note ? "Wrote" : "Removed"} the note on version ${to}`,
  move: ({ alias, from, to }) =>
    from ? `Moved ${alias} from version ${from} to ${to}` : `Pointed ${alias} at version ${to}`,
  rollback: ({ alias, to }) => `Rolled ${alias} back to version ${to}`,
  remove: ({ alias }) => `Removed ${alias}`,
  canary: ({ alias, to, share }) => `Sent ${share}% of ${alias} to version ${to}, as a canary`,
  shadow: ({ alias, to, share }) => `Shadowed ${share}% of ${alias} with version ${to}`,
  "end canary": ({ alias }) => `Ended the canary of ${alias}`,
  "end shadow": ({ alias }) => `Ended the shadow of ${alias}`,
  "default tta": ({ alias, default_tta }) => `Set the protocol of ${alias} to ${default_tta ?? "the version's own"}`,
  "gate passed": ({ alias, to }) => `Version ${to} passed the gate for ${alias}`,
  "gate refused": ({ alias, to }) => `The gate for ${alias} refused version ${to}`,
};

export function historyCard(events) {
  const list = h("ol.timeline");
  return card(
    "History",
    events.length ? list : h("p.quiet", "Nothing to show."),
    paged(list, events.toReversed(), item, FIRST_EVENTS),
  );
}

function item(event) {
  return h(
    "li",
    h("p", SENTENCES[event.action]?.(event) ?? event.action),
    event.note && h("p.note.small", `“${event.note}”`),
    h("p.quiet.small", time(event.time), event.actor && ` by ${event.actor}`),
  );
}
