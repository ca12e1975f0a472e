// Pieces that several views share.

import { h } from "viewer/dom.js";
import { href } from "viewer/route.js";
import { seconds } from "viewer/format.js";

const PALETTE = [
  "#64748b", "#0d9488", "#d97706", "#8b5cf6", "#2f6fed", "#db2777", "#65a30d", "#0891b2", "#b45309", "#4f46e5",
  "#7e6bb0", "#c026d3", "#ea580c", "#9f1239", "#0369a1", "#a16207", "#15803d", "#6d28d9", "#be5a6e", "#4d7c0f",
];
const colours = new Map([["(untraced)", "#aab2bf"]]);

// A stage keeps the colour that it was first given.
export function colour(name) {
  if (!colours.has(name)) colours.set(name, PALETTE[(colours.size - 1) % PALETTE.length]);
  return colours.get(name);
}

export const stage = (name) =>
  name == null ? "–" : h("span.stage", null, h("i", { style: { background: colour(name) } }), name);
export const legend = (names) => h("div.legend", null, [...new Set(names)].map(stage));
export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const card = (title, hint, ...body) =>
  h("section", null, h("h2", null, title, hint && h("small", null, hint)), body);
export const empty = (title, advice) => h("section.empty", null, h("h2", null, title), advice);
export const findings = (sentences, tone) =>
  sentences.length > 0 && h("ul.findings", { class: tone }, sentences.map((text) => h("li", null, text)));
export const SEVERITY_TONES = { critical: "bad", warning: "warn", info: "plain" };
// What the server found, in its order. The page knows no diagnosis by name.
export const diagnoses = (found) =>
  Object.entries(SEVERITY_TONES).map(([severity, tone]) => {
    const line = ({ text, advice }) => [text, severity !== "info" && h("small", null, advice)];
    return findings(found.filter((finding) => finding.severity === severity).map(line), tone);
  });
export const rolloutLink = (id) => (id == null ? "–" : h("a.id", { href: href("rollout", id) }, id));
export const traceLink = (url) =>
  url && h("a", { href: url, target: "_blank", rel: "noreferrer" }, "Open this trace in the backend ↗");
export const tiles = (items) =>
  h("div.tiles", null, items.map(([label, value, tone]) => h("section", { class: tone }, h("b", null, value), label)));

// A column is [title, cell(row), class].
export function table(key, columns, rows, rowClass = () => null) {
  const head = h("tr", null, columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title)));
  const line = (row) =>
    h("tr", { class: rowClass(row) }, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))));
  return h("div.scroll", { "data-key": key }, h("table", null, h("thead", null, head), h("tbody", null, rows.map(line))));
}

export function bar(name, start, length, scale, { outcome, lane = 0, label } = {}) {
  const share = (value) => `${(100 * value) / (scale || 1)}%`;
  const style = { left: share(start), width: share(length), top: `${lane * 16}px`, backgroundColor: colour(name) };
  return h("i", { class: outcome, style, title: `${name}: ${seconds(length)}` }, label);
}

// Each rollout on its own scale.
export function nestedBars(rollouts) {
  const track = ({ spans, duration_s }) => {
    const lanes = Math.max(...spans.map((span) => span[1])) + 1;
    const bars = spans.map(([name, lane, start, length, outcome]) =>
      bar(name, start, length, duration_s, { outcome, lane, label: length > duration_s / 8 && `${name} ${seconds(length)}` }));
    return h("div.track", { style: { height: `${lanes * 16}px`, minWidth: "50vw" } }, bars);
  };
  return table("slowest", [
    ["rollout", (row) => rolloutLink(row.rollout)],
    ["took", (row) => seconds(row.duration_s), "number"],
    ["spans", track],
  ], rollouts);
}

// A column is {label, link, title, chosen, parts: [[colour, value]]}.
export function columnChart(columns) {
  const total = ({ parts }) => parts.reduce((sum, [, value]) => sum + value, 0);
  const top = Math.max(...columns.map(total)) || 1;
  const every = Math.ceil(columns.length / 24);
  const column = ({ label, link, title, chosen, parts }, number) =>
    h("a", { href: link, title, "aria-label": title, class: chosen && "chosen" },
      parts.map(([background, value]) => h("i", { style: { background, height: `${(100 * value) / top}%` } })),
      (number % every === 0 || (chosen && every === 1)) && h("span", null, label));
  return h("div.columns", null, columns.map(column));
}
