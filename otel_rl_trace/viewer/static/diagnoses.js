// What the server found, in its order. The page knows no diagnosis by name.

import { h } from "viewer/dom.js";
import { clock, rolloutName, seconds, whole } from "viewer/format.js";
import { link, SEVERITY_TONES } from "viewer/parts.js";
import { route } from "viewer/route.js";

const MOST_SHOWN = 12;
const MOST_FRAMES = 6;
const MOST_VICTIMS = 4;
const WORDS = { critical: "Critical", warning: "Warning", info: "Note" };

export const isOver = (finding) => finding.until_s != null;

// `only` chooses among them. With `faded`, none has the colour of an alarm.
export function diagnoses(view, { only = () => true, faded = false, numbered = false } = {}) {
  const items = view.diagnoses
    .map((finding, number) => only(finding) && item(finding, view.leads[number], { isFirst: number === 0, faded, number: numbered && number + 1 }))
    .filter(Boolean);
  const more = items.slice(MOST_SHOWN);
  return items.length > 0 && h("div.diagnoses", { "data-key": "diagnoses" },
    h("ul.findings", null, items.slice(0, MOST_SHOWN)),
    more.length > 0 && h("details", null, h("summary", null, `${whole(more.length)} more`), h("ul.findings", null, more)));
}

function item(finding, leads, { isFirst, faded, number }) {
  const { code, severity, text, advice, evidence } = finding;
  const isElsewhere = ({ view, scope, argument }) => view !== route().name || scope != null || (argument !== "" && argument !== route().argument);
  const links = leads.filter(isElsewhere).map(({ label, view, scope, argument }) => h("span.lead", null, link(label, view, argument, scope ?? undefined)));
  const cut = text.search(/[.:] (?=[A-Z0-9])|$/);
  const tags = [when(finding), links.length > 0 && ["See", links]].filter(Boolean).map((tag) => h("span", null, tag));
  return h("li.finding", { class: faded ? "plain" : SEVERITY_TONES[severity], "data-key": `${code} ${leads[0]?.label}` },
    h("span.kind", null, number && `${number}. `, isOver(finding) && (faded || severity !== "info") ? "Over" : WORDS[severity]),
    h("div", null,
      h("p", null, h("strong", null, prose(text.slice(0, cut))), prose(text.slice(cut))), h("p.advice", null, prose(advice), " ", h("span.tags", null, tags)),
      victims(evidence), stack(evidence.stack, isFirst && !faded)),
    cost(finding));
}

// What holds a run up says in its sentence for how long it has.
const cost = ({ seconds: lost, impact }) => lost > 0 && impact !== "run" && h("span.cost", null, "costs ", h("b", null, seconds(lost)));

const prose = (text) => text.split(/`([^`]+)`/).map((piece, number) => (number % 2 ? h("code", null, piece) : piece));

function when({ since_s, until_s }) {
  if (until_s != null) return since_s == null ? `Ended at ${clock(until_s)}` : `From ${clock(since_s)} to ${clock(until_s)}`;
  return since_s != null && `Since ${clock(since_s)}`;
}

function victims({ victims: waiting, held_up }) {
  if (!held_up || !Array.isArray(waiting)) return null;
  const names = waiting.slice(-Math.min(held_up, waiting.length)).slice(0, MOST_VICTIMS).map(rolloutName);
  const more = held_up > names.length ? ` and ${whole(held_up - names.length)} more` : "";
  return h("p.tags", null, "Waiting for it: ", h("span.id", null, names.join(", ")), more);
}

export const frameText = ({ function: name, file, line }) => `${name} (${file}:${line})`;

// The user's own frames are never folded away.
export function stack(frames, isOpen, title = "Stack") {
  if (!frames?.length) return null;
  const parts = [];
  frames.forEach((frame, number) => {
    const line = h("div", { class: frame.user ? null : "muted" }, frameText(frame));
    if (frame.user || number < MOST_FRAMES) parts.push(line);
    else if (Array.isArray(parts.at(-1))) parts.at(-1).push(line);
    else parts.push([line]);
  });
  const folded = (lines) => (lines.length < 3 ? lines : h("details", null, h("summary.muted", null, `${lines.length} frames of libraries`), lines));
  return h("details.stack", { open: isOpen && "" }, h("summary", null, `${title}, innermost first; libraries are grey`),
    h("div.id", null, parts.map((part) => (Array.isArray(part) ? folded(part) : part))));
}
