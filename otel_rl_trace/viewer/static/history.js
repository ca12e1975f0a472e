// The Timeline view: steps, engines, GPUs and learning on one time axis, with what happened marked across all.

import { canShow } from "viewer/api.js";
import { lineColour } from "viewer/colours.js";
import { tickGap } from "viewer/columns.js";
import { diagnoses } from "viewer/diagnoses.js";
import { h, update } from "viewer/dom.js";
import { bytes, clock, figure, percent, seconds, whole } from "viewer/format.js";
import { card, empty, SEVERITY_TONES, swatch } from "viewer/parts.js";
import { href, route } from "viewer/route.js";

const FORMATS = { number: figure, share: percent, bytes };
const MARKS = { death: "a process died", restart: "the job was launched again", refit: "a refit" };
const CLOCK_GAPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400];
const LACKING = {
  Engines: "No engine's /metrics was sampled.",
  GPUs: "No GPU was sampled; that needs otel-rl-trace[gpu] on each node.",
  Learning: "No span has a reward or a step's figures.",
};
const MOST_DOTS = 60;

let shown; // the history that the pointer reads from

export default function history(view) {
  const { charts, marks, steps, start_s, end_s } = (shown = view.history);
  if (!steps.length && !charts.length) return empty("No spans in this scope", "Choose another scope above.");
  const moment = Number.parseFloat(route().argument);
  // A finding that began before the scope stands at its edge.
  const dated = view.diagnoses.filter(({ since_s }) => since_s != null && since_s <= end_s);
  const groups = [...new Set(charts.map((chart) => chart.group))];
  const lacking = Object.keys(LACKING).filter((group) => !groups.includes(group));
  const kinds = Object.keys(MARKS).filter((kind) => marks.some((mark) => mark.kind === kind));
  const across = marks.filter((mark) => mark.kind !== "refit");
  const plot = h("div.history", { "data-key": "history" },
    row("", h("div.clock", null, clockTicks().map((at) => h("span", { style: { left: share(at) } }, clock(at, end_s - start_s))))),
    steps.length > 0 && row("steps", h("div.strip", { "data-arrows": "" }, steps.map(stepBox))),
    marks.length > 0 && row("events", h("div.strip", null, marks.map(markBox))),
    dated.map((finding) => row(`finding ${view.diagnoses.indexOf(finding) + 1}`, findingBox(finding, moment))),
    groups.map((group) => [h("h3", null, group), charts.filter((chart) => chart.group === group).map(chartRow)]),
    h("div.across", null,
      clockTicks().map((at) => h("i.grid", { style: { left: share(at) } })),
      across.map((mark) => h("i", { class: mark.kind, style: { left: share(mark.at_s) } })),
      Number.isFinite(moment) && h("i.moment", { style: { left: share(moment) } }),
      h("i.pointer", null, h("span"))));
  const legend = h("div.legend", null,
    kinds.map((kind) => h("span.stage", null, h("i.mark", { class: kind }), MARKS[kind])),
    Number.isFinite(moment) && h("span.stage", null, h("i.mark.moment"), `the finding's moment, ${clock(moment)}`),
    charts.some((chart) => chart.not_finite_s.length) && h("span.stage", null, h("b.bad.cross", null, "×"), "NaN or infinite"));
  const made = card("The run over time", `${seconds(end_s - start_s)} from ${clock(start_s, 0, true)}, in your time zone. Point at a chart for its values. To zoom in, choose a step as the scope.`,
    legend, plot, lacking.length > 0 && h("p.muted", null, lacking.map((group) => LACKING[group]).join(" ")));
  return [made, diagnoses(view, { numbered: true })];
}

const fraction = (at) => Math.min(Math.max((at - shown.start_s) / (shown.end_s - shown.start_s), 0), 1);
const share = (at) => `${100 * fraction(at)}%`;
const stretch = (from, to) => ({ left: share(from), width: `${100 * (fraction(to) - fraction(from))}%` });
const row = (label, body, key = label) => h("div.row", { "data-key": key }, h("div.label", null, label), body);

function clockTicks() {
  const length = shown.end_s - shown.start_s;
  const gap = length < 5 ? tickGap(length, 6) : (CLOCK_GAPS.find((each) => each >= length / 8) ?? 86_400 * tickGap(length / 86_400, 8));
  const zone = new Date(shown.start_s * 1000).getTimezoneOffset() * 60;
  const first = Math.ceil((shown.start_s - zone) / gap) * gap + zone;
  return Array.from({ length: Math.max(Math.ceil((shown.end_s - length / 40 - first) / gap), 0) }, (_, number) => first + number * gap);
}

function stepBox({ step, launch, start_s, end_s, open }) {
  const isLast = shown.steps.findLast((each) => each.step === step).launch === launch;
  const to = ["steps", isLast ? "" : (launch ?? ""), `${step}`];
  const title = `Step ${step}: ${seconds(end_s - start_s)}${open ? ", open" : ""}`;
  const isWide = (fraction(end_s) - fraction(start_s)) * innerWidth > 14 + 9 * `${step}`.length;
  return h("a.step", { class: open && "open", href: canShow(to[0], to[2], to[1]) && href(...to), title, "aria-label": title, style: stretch(start_s, end_s) }, isWide && `${step}`);
}

const markBox = ({ kind, at_s, end_s, text }) =>
  h("i.mark", { class: kind, title: `${clock(at_s)} ${text}${end_s > at_s ? `: ${seconds(end_s - at_s)}` : ""}`, style: stretch(at_s, end_s) });

function findingBox({ since_s, until_s, severity, text }, moment) {
  const isChosen = Math.abs(since_s - moment) < 1e-3;
  const isLate = fraction(since_s) > 0.5;
  const room = isLate ? { right: `${100 - 100 * fraction(since_s)}%`, maxWidth: share(since_s) } : { left: share(since_s), right: 0 };
  return h("div.strip.finding", { class: `${SEVERITY_TONES[severity]}${isChosen ? " chosen" : ""}`, title: text },
    h("i", { style: stretch(since_s, until_s ?? shown.end_s) }), h("span", { style: room }, text));
}

function chartRow(chart) {
  const format = FORMATS[chart.unit];
  const values = chart.series.flatMap(({ points }) => points.map(([, value]) => value).filter((value) => value != null));
  const [least, most] = [Math.min(0, ...values), Math.max(chart.unit === "share" ? 1 : 0, ...values)];
  const gap = tickGap(most - least || 1, 4);
  const [low, high] = [Math.floor(least / gap) * gap, Math.ceil(most / gap - 1e-9) * gap || (least ? 0 : 1)];
  const y = (value) => (100 * (high - value)) / (high - low);
  const line = ({ points }, number) => {
    const place = ([at, value]) => `${(1000 * fraction(at)).toFixed(1)} ${y(value).toFixed(1)}`;
    const runs = unbroken(points);
    const dots = (points.length <= MOST_DOTS ? runs : runs.filter((run) => run.length === 1)).flat();
    const stroke = lineColour(number);
    return [
      h("svg:path", { stroke, d: runs.map((run) => `M${run.map(place).join("L")}`).join("") }),
      h("svg:path", { stroke, class: "dots", d: dots.map((point) => `M${place(point)}h0`).join("") }),
    ];
  };
  const names = chart.series.map(({ name }, number) => h("div.series", null, swatch(name || "mean", lineColour(number)), h("output")));
  const tick = (value) => h("div.tick", { style: { bottom: `${100 - y(value)}%` } }, h("span", null, format(value)));
  return row([h("b", null, chart.title), names],
    h("div.lines", { role: "img", "aria-label": `${chart.title}: from ${format(least)} to ${format(Math.max(least, ...values))}` },
      [...new Set([low, 0, high])].filter((value) => value === low || value === high || Math.abs(y(value) - 50) < 25).map(tick),
      h("svg:svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none" }, chart.series.map(line)),
      chart.not_finite_s.map((at) => h("b.bad.cross", { style: { left: share(at) } }, "×"))),
    chart.title);
}

// A line is not drawn over a restart, or over a time with no value.
function unbroken(points) {
  const restarts = shown.marks.filter((mark) => mark.kind === "restart").map((mark) => mark.at_s);
  const runs = [[]];
  for (const point of points) {
    const before = runs.at(-1).at(-1)?.[0];
    if (point[1] == null || restarts.some((at) => before < at && at <= point[0])) runs.push([]);
    if (point[1] != null) runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

let pointed = null; // a share of the axis

// Beside each line, its value at the pointer, or else its last. Also after each render.
export function showValues() {
  const plot = document.querySelector(".history");
  if (!plot) return;
  const at = shown.start_s + (pointed ?? 1) * (shown.end_s - shown.start_s);
  const pointer = plot.querySelector(".pointer");
  Object.assign(pointer.style, { left: share(at), display: pointed == null ? "none" : "block" });
  const step = shown.steps.findLast((each) => each.start_s <= at && at <= each.end_s);
  update(pointer.firstChild, `${clock(at)}${step ? `, step ${whole(step.step)}` : ""}`);
  const outputs = [...plot.querySelectorAll("output")];
  for (const chart of shown.charts) {
    for (const { points } of chart.series) {
      const [, value] = points.reduce((best, point) => (Math.abs(point[0] - at) < Math.abs(best[0] - at) ? point : best));
      update(outputs.shift(), FORMATS[chart.unit](value));
    }
  }
}

addEventListener("pointermove", ({ clientX, target }) => {
  const box = target.closest?.(".history")?.querySelector(".across").getBoundingClientRect();
  const before = pointed;
  pointed = box && clientX >= box.left && clientX <= box.right ? (clientX - box.left) / box.width : null;
  if (pointed !== before) showValues();
});
