// Pieces that several views share.

import { canShow } from "viewer/api.js";
import { colour, inkOn } from "viewer/colours.js";
import { h } from "viewer/dom.js";
import { href, route } from "viewer/route.js";
import { rolloutName, seconds } from "viewer/format.js";

export const swatch = (name, background) => h("span.stage", null, h("i", { style: { background } }), h("span", { title: name }, name));
export const stage = (name) => (name == null ? "–" : swatch(name, colour(name)));
export const legend = (names) => h("div.legend", null, [...new Set(names)].map(stage));
// What the patterns on bars mean, for those that occur.
export function endingsLegend(outcomes) {
  const meanings = { open: "still open", lost: "lost with its process", error: "raised an error", failed: "failed", aborted: "aborted", cancelled: "cancelled" };
  const found = Object.keys(meanings).filter((outcome) => outcomes.includes(outcome));
  return found.length > 0 && h("div.legend", null, found.map((outcome) => h("span.stage", null, h("span.track.sample", null, h("i", { class: outcome })), meanings[outcome])));
}
export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const card = (title, hint, ...body) =>
  h("section", { "data-key": typeof title === "string" && title.replace(/[\d(].*/, "") }, h("h2", null, title, hint && h("small", null, hint)), body);
export const empty = (title, advice) => h("section.empty", null, h("h2", null, title), advice);
export const findings = (sentences, tone) =>
  sentences.length > 0 && h("ul.findings", { class: tone, "data-key": tone }, sentences.map((text) => h("li", null, text)));
export const SEVERITY_TONES = { critical: "bad", warning: "warn", info: "plain" };

// A link, or plain words where a static page has nothing to show.
export function link(words, name, argument = "", scope = route().scope) {
  if (!canShow(name, scope, argument)) return h("span", { title: "This is not in the snapshot" }, words);
  return h("a", { href: href(name, argument, scope) }, words);
}

export const rolloutLink = (id) => (id == null ? "–" : h("span.id", { title: id }, link(rolloutName(id), "rollout", id)));
export const traceLink = (url) =>
  url && h("a", { href: url, target: "_blank", rel: "noreferrer" }, "Open this trace in the backend ↗");
export const tiles = (items) =>
  h("div.tiles", null, items.map(([label, value, tone]) => h("section", { class: tone }, h("b", null, value), label)));

// A column is [title, cell(row), class]. With `rowKey`, a row's text stays selected while rows come and go.
export function table(key, columns, rows, { rowClass = () => null, rowKey = (row) => row.rollout } = {}) {
  const head = h("tr", null, columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title)));
  const line = (row) =>
    h("tr", { class: rowClass(row), "data-key": rowKey(row) }, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))));
  const isLong = rows.length > 12;
  return h("div.scroll", { "data-key": key, "data-arrows": isLong && "" },
    h("table", null, h("thead", null, head), h("tbody", null, rows.map(line))));
}

export function bar(name, start, length, scale, { outcome, lane = 0, label } = {}) {
  const share = (value) => `${(100 * value) / (scale || 1)}%`;
  const style = { left: share(start), width: share(length), top: `${lane * 16}px`, backgroundColor: colour(name), color: inkOn(name) };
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
  return [
    legend(rollouts.flatMap(({ spans }) => spans.map(([name]) => name))),
    endingsLegend(rollouts.flatMap(({ spans }) => spans.map((span) => span[4]))),
    table("slowest", [
      ["rollout", (row) => rolloutLink(row.rollout)],
      ["took", (row) => seconds(row.duration_s), "number"],
      ["spans", track],
    ], rollouts),
  ];
}
