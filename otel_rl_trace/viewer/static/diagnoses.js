// What the server found, in its order. The page knows no diagnosis by name.

import { h } from "viewer/dom.js";
import { whole } from "viewer/format.js";
import { link, SEVERITY_TONES } from "viewer/parts.js";

const MOST_SHOWN = 12;
const MOST_FRAMES = 6;
const MOST_VICTIMS = 4;

export function diagnoses(view) {
  const items = view.diagnoses.map((finding, number) => item(finding, view.leads[number], number === 0));
  const more = items.slice(MOST_SHOWN);
  return items.length > 0 && h("div.diagnoses", { "data-key": "diagnoses" },
    h("ul.findings", null, items.slice(0, MOST_SHOWN)),
    more.length > 0 && h("details", null, h("summary", null, `${whole(more.length)} more`), h("ul.findings", null, more)));
}

function item({ code, severity, text, advice, evidence }, leads, isFirst) {
  const links = leads.map(({ label, view, scope, argument }) => h("span.lead", null, link(label, view, argument, scope ?? undefined)));
  const key = `${code} ${leads[0]?.label}`;
  if (severity === "info") return h("li.plain", { "data-key": key }, text, links);
  return h("li", { class: SEVERITY_TONES[severity], "data-key": key },
    text, h("small", null, advice), links.length > 0 && h("div", null, "See", links), victims(evidence), stack(evidence.stack, isFirst));
}

function victims({ victims: waiting, held_up }) {
  if (!held_up || !Array.isArray(waiting)) return null;
  const names = waiting.slice(-Math.min(held_up, waiting.length)).slice(0, MOST_VICTIMS);
  const more = held_up > names.length ? ` and ${whole(held_up - names.length)} more` : "";
  return h("small", null, "Waiting for it: ", h("span.id", null, names.join(", ")), more);
}

function stack(frames, isOpen) {
  if (!frames?.length) return null;
  const line = ({ function: name, file, line, user }) => h("div", { class: user ? null : "muted" }, `${name} (${file}:${line})`);
  const rest = frames.slice(MOST_FRAMES);
  return h("details.stack", { open: isOpen && "" }, h("summary", null, "Stack, innermost first"),
    h("div.id", null, frames.slice(0, MOST_FRAMES).map(line),
      rest.length > 0 && h("details", null, h("summary", null, `${rest.length} more frames`), rest.map(line))));
}
