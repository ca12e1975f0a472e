import { diagnoses } from "viewer/diagnoses.js";
import { colour, partColour } from "viewer/colours.js";
import { columnChart } from "viewer/columns.js";
import { h, lasting } from "viewer/dom.js";
import { percent, processName, figure, seconds, timeTick, whole } from "viewer/format.js";
import { badge, bar, card, empty, findings, legend, link, rolloutLink, stage, swatch, table } from "viewer/parts.js";
import { config } from "viewer/route.js";
import { Timeline } from "viewer/timeline.js";

const partName = (part) => swatch(config.parts[part], partColour(part));

// One for the page's whole life, so that a refresh keeps its zoom.
const timeline = new Timeline();

export default function steps(view) {
  const { step } = view;
  if (!view.steps.length) return empty("No span has a train step", "Wrap each step in trace_step(n), or pass train_step=n.");
  if (step) timeline.show(view.timeline, step);
  const columns = columnsOf(view.steps, step);
  return [
    diagnoses(view),
    findings(view.notes, "plain"),
    runBudget(view.budget, view.steps),
    budgetOverSteps(view.steps, columns),
    !step && empty("This step is not in the files", "Choose one of the steps above."),
    step && card(`Step ${step.step}${step.open ? " (open)" : ""}`, `${seconds(step.duration_s)}, ${whole(step.rollouts)} rollouts in the order in which they finished`,
      otherLaunches(view.steps, step), legend([...Object.keys(step.path_totals), ...view.timeline.stages]),
      h("p.muted", null, "Each bar is a rollout. Among many, only its longest stage is coloured. The critical path is what the step waited for."), endings(view.timeline), lasting(timeline.element)),
    view.lanes?.lanes.length > 0 && lanes(view.lanes, step),
    view.refits.length > 0 && refits(view.refits),
    step?.budget && budget(step.budget),
    step && h("div.pair", null, costs(step), summary(step)),
    pathOverSteps(view.steps, columns),
  ];
}

// A launch is named by its place, and a Tune trial, which follows a slash, by its id.
function launchNames(rows) {
  const launches = [...new Set(rows.map((row) => row.launch).filter(Boolean))];
  return new Map(launches.map((launch, number) => [launch, launch.includes("/") ? `trial ${launch.split("/").at(-1)}` : `launch ${number + 1}`]));
}

function columnsOf(rows, chosen) {
  const names = launchNames(rows);
  const last = new Map(rows.map((row) => [row.step, row]));
  return rows.map((row) => ({
    label: row.step,
    to: ["steps", last.get(row.step) === row ? "" : (row.launch ?? ""), `${row.step}`],
    title: `Step ${row.step}${names.size > 1 && row.launch ? `, ${names.get(row.launch)}` : ""}: ${seconds(row.duration_s)}${row.open ? ", open" : ""}${row.between_s > row.duration_s / 100 ? `, and ${seconds(row.between_s)} between steps` : ""}`,
    chosen: row.step === chosen?.step && (row.path_totals == null || row.launch === chosen.launch),
  }));
}

function otherLaunches(rows, step) {
  const same = rows.filter((row) => row.step === step.step && row.launch);
  const names = launchNames(rows);
  const choice = (row) => h("span.lead", null,
    row.launch === step.launch ? h("b", null, names.get(row.launch)) : link(names.get(row.launch), "steps", row.launch, `${step.step}`));
  return same.length > 1 && h("p", { "data-key": "launches", "data-arrows": same.length > 12 && "" }, "This step ran in", same.map(choice));
}

function stacked(rows, columns, key, order, fill) {
  const parts = (row) => (row[key] ? order.filter((name) => Object.hasOwn(row[key], name)).map((name) => [fill(name), row[key][name]]) : [[null, row.duration_s]]);
  return columnChart(key, columns.map((column, number) => ({ ...column, parts: parts(rows[number]) })), timeTick);
}

function budgetOverSteps(rows, columns) {
  const order = Object.keys(config.parts).filter((part) => rows.some((row) => row.parts?.[part] > 0));
  const longest = columns[rows.reduce((best, row, number) => (row.duration_s > rows[best].duration_s ? number : best), 0)];
  const grey = rows.some((row) => !row.path_totals) && "; grey ones are read when you choose them, or the scope All";
  return card("Time in each step", [`${whole(rows.length)} steps, each with the time up to the next; the longest is `, link(longest.title, ...longest.to), grey],
    h("div.legend", null, order.map(partName)), stacked(rows, columns, "parts", order, partColour));
}

function pathOverSteps(rows, columns) {
  const sums = new Map();
  for (const row of rows) for (const [name, cost] of Object.entries(row.path_totals ?? {})) sums.set(name, (sums.get(name) ?? 0) + cost);
  const order = [...sums.keys()].sort((a, b) => sums.get(b) - sums.get(a));
  return card("The critical path of each step", "the stages that it waited for, one after another", legend(order), stacked(rows, columns, "path_totals", order, colour));
}

function endings({ endings: found, stride }) {
  const tones = { failed: "bad", lost: "bad", resumed: "plain" };
  const count = ([ending, rows]) =>
    [badge(`${stride > 1 ? "about " : ""}${whole(rows.length * stride)} ${ending === "resumed" ? "resumed after an abort" : ending}`, tones[ending] ?? "warn"), " "];
  const isCut = Object.keys(found).some((ending) => ending !== "resumed");
  return Object.keys(found).length > 0 && h("p", { "data-key": "endings" }, Object.entries(found).map(count), isCut && "A bar that was cut short is thin, with a mark at its end.");
}

function lanes({ lanes: rows, workers }, step) {
  const track = (row) => h("div.track.lane", null, row.busy.map(([name, start, length]) => bar(name, start, length, step.duration_s, { label: length > step.duration_s / 6 && `${name} ${seconds(length)}` })));
  const some = workers > rows.length ? `; the busiest and idlest ${rows.length} of ${whole(workers)}` : "";
  return card("Workers and ranks", `during this step; a gap is idle time${some}`, legend(rows.flatMap((row) => row.busy.map(([name]) => name))), table("lanes", [
    ["who", (row) => processName({ ...row, process_rank: row.rank })],
    ["idle", (row) => percent(row.idle_share), "number"],
    [`0 to ${seconds(step.duration_s)}`, track, "wider"],
  ], rows));
}

const refits = (rows) => card("Rollouts that met a refit", "newest first", table("refits", [
  ["version", (row) => row.version ?? "–"],
  ["step", (row) => (row.step == null ? "–" : link(`${row.step}`, "steps", "", `${row.step}`))],
  ["took", (row) => seconds(row.duration_s), "number"],
  ["in flight", (row) => whole(row.in_flight), "number"],
  ["aborted", (row) => (row.aborted ? badge(whole(row.aborted), "warn") : "0"), "number"],
  ["resumed", (row) => whole(row.resumed), "number"],
  ["tokens aborted", (row) => whole(row.aborted_tokens), "number"],
], rows.toReversed()));

const rates = ({ tokens_per_s, generator_idle_share, trainer_idle_share }) => [
  tokens_per_s != null && `${whole(tokens_per_s)} output tokens a second`,
  generator_idle_share != null && `generators idle ${percent(generator_idle_share)}`,
  trainer_idle_share != null && `trainers idle ${percent(trainer_idle_share)}`,
];

function runBudget(found, rows) {
  const { wall_s, gpu_hours } = found;
  const parts = Object.entries(found.parts).filter(([, cost]) => cost > wall_s / 500);
  const read = rows.filter((row) => row.path_totals).length;
  const hint = [`${seconds(wall_s)}${read < rows.length ? ` of the last ${whole(read)} steps` : ""}`, gpu_hours != null && `${figure(gpu_hours)} GPU-hours`, ...rates(found)];
  const piece = ([part, cost]) => h("i", { title: `${config.parts[part]}: ${seconds(cost)}`, style: { flexGrow: cost / wall_s, backgroundColor: partColour(part) } });
  const entry = ([part, cost]) => h("div", null, partName(part), h("div", null, h("b", null, percent(cost / wall_s)), ` ${seconds(cost)}`));
  return wall_s > 0 && card("Where the run's time went", hint.filter(Boolean).join("; "), h("div.whole", null, parts.map(piece)), h("div.shares", null, parts.map(entry)),
    found.parts.tail > wall_s / 500 && h("p.muted", null, "The tail is the wait for a step's last few rollouts."));
}

function budget(found) {
  const { wall_s, parts } = found;
  const hint = [`of the ${seconds(wall_s)} that it added to the run`, ...rates(found)];
  const share = (part, cost) => h("i", { style: { left: 0, width: `${(100 * cost) / wall_s}%`, backgroundColor: partColour(part) } });
  return card("This step's time budget", hint.filter(Boolean).join("; "), table("budget", [
    ["part", ([part]) => partName(part)],
    ["time", ([, cost]) => seconds(cost), "number"],
    ["share", ([, cost]) => percent(cost / wall_s), "number"],
    ["", ([part, cost]) => h("div.track", null, share(part, cost)), "wide"],
  ], Object.entries(parts).filter(([, cost]) => cost > wall_s / 500)));
}

function costs({ exposed, path_totals, duration_s }) {
  const rows = Object.entries(exposed).filter(([name, cost]) => Math.max(cost, path_totals[name] ?? 0) > duration_s / 500);
  return card("Exposed time", "how much sooner the step would end without each stage", table("costs", [
    ["stage", ([name]) => stage(name)],
    ["exposed", ([, cost]) => seconds(cost), "number"],
    ["", ([name, cost]) => h("div.track", null, bar(name, 0, cost, duration_s)), "wide"],
  ], rows));
}

function summary({ straggler, tail_s, queued_s, generating_s, overlap_s, outlived, open }) {
  const facts = [
    straggler && [open ? "Latest so far" : "Last to finish", straggler.rollout == null ? `one call for ${whole(straggler.tied)} rollouts` : rolloutLink(straggler.rollout)],
    straggler?.group != null && ["Its group", straggler.group],
    straggler?.stage && ["Its longest stage", [stage(straggler.stage), ` for ${seconds(straggler.stage_s)}`]],
    ["Wait for the slowest 5%", seconds(tail_s)],
    ["Mean time in queue spans", seconds(queued_s)],
    ["Mean time in generation spans", seconds(generating_s)],
    overlap_s > 0 && ["Overlap with the step before", seconds(overlap_s)],
    outlived > 0 && ["Rollouts not waited for", whole(outlived)],
  ];
  return card("What it waited for", null, h("dl", null, facts.filter(Boolean).map(([term, value]) => [h("dt", null, term), h("dd", null, value)])));
}
