import { h } from "viewer/dom.js";
import { bar, card, colour, columnChart, diagnoses, empty, legend, rolloutLink, stage, table } from "viewer/parts.js";
import { href } from "viewer/route.js";
import { Timeline } from "viewer/timeline.js";
import { seconds, whole } from "viewer/format.js";

// One for the page's whole life, so that a refresh keeps its zoom.
const timeline = new Timeline();

export default function steps(view) {
  const { step } = view;
  if (!view.steps.length) return empty("No span has a train step", "Wrap each step in trace_step(n), or pass train_step=n.");
  if (step) timeline.show(view.timeline, step);
  return [
    diagnoses(view.diagnoses),
    acrossTheRun(view.steps, step),
    !step && empty("This step is not in the files", "Choose one of the steps above."),
    step && card(`Step ${step.step}${step.open ? " (open)" : ""}`, `${seconds(step.duration_s)}, ${whole(step.rollouts)} rollouts in the order in which they finished`,
      timeline.element, legend([...Object.keys(step.path_totals).filter((name) => step.path_totals[name] > step.duration_s / 300), ...view.timeline.stages])),
    step?.budget && budget(step.budget),
    step && h("div.pair", null, costs(step), summary(step)),
  ];
}

function acrossTheRun(rows, chosen) {
  const sums = new Map();
  for (const row of rows) for (const [name, cost] of Object.entries(row.path_totals ?? {})) sums.set(name, (sums.get(name) ?? 0) + cost);
  const all = [...sums.values()].reduce((sum, cost) => sum + cost, 0);
  const order = [...sums.keys()].sort((a, b) => sums.get(b) - sums.get(a));
  const columns = rows.map(({ step, duration_s, path_totals, open }) => ({
    label: step,
    link: href("steps", "", `${step}`),
    title: `Step ${step}: ${seconds(duration_s)}${open ? ", open" : ""}`,
    chosen: step === chosen?.step,
    parts: path_totals ? order.filter((name) => Object.hasOwn(path_totals, name)).map((name) => [colour(name), path_totals[name]]) : [[null, duration_s]],
  }));
  const grey = rows.some((row) => !row.path_totals) ? "; grey ones are read when you choose them, or the scope All" : "";
  const hint = `by what was on the critical path; the longest took ${seconds(Math.max(...rows.map((row) => row.duration_s)))}${grey}`;
  return card("Time in each step", hint, columnChart(columns), legend(order.filter((name) => sums.get(name) > all / 200)));
}

const PART_NAMES = { tail: "the tail", checkpoint: "checkpoints", other_ranks: "waiting for other ranks", other: "other stages" };

function budget({ wall_s, parts, tokens_per_s, generator_idle_share, trainer_idle_share }) {
  const percent = (share) => `${Math.round(100 * share)}%`;
  const hint = [
    `of the ${seconds(wall_s)} that the step added to the run`,
    tokens_per_s != null && `${whole(tokens_per_s)} output tokens a second`,
    generator_idle_share != null && `generators idle ${percent(generator_idle_share)}`,
    trainer_idle_share != null && `trainers idle ${percent(trainer_idle_share)}`,
  ];
  const share = (cost) => h("i", { style: { left: 0, width: `${(100 * cost) / wall_s}%`, backgroundColor: colour("(untraced)") } });
  return card("Time budget", hint.filter(Boolean).join("; "), table("budget", [
    ["part", ([part]) => PART_NAMES[part] ?? part.replace("_", " ")],
    ["time", ([, cost]) => seconds(cost), "number"],
    ["share", ([, cost]) => percent(cost / wall_s), "number"],
    ["", ([, cost]) => h("div.track", null, share(cost)), "wide"],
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

function summary({ straggler, tail_s, queued_s, generating_s, overlap_s, outlived }) {
  const facts = [
    straggler && ["Straggler", rolloutLink(straggler.rollout)],
    straggler?.group != null && ["Its group", straggler.group],
    straggler?.stage && ["Its longest stage", [stage(straggler.stage), ` for ${seconds(straggler.stage_s)}`]],
    ["Wait for the slowest 5%", seconds(tail_s)],
    ["Mean time queued", seconds(queued_s)],
    ["Mean time generating", seconds(generating_s)],
    overlap_s > 0 && ["Under the step before", seconds(overlap_s)],
    outlived > 0 && ["Rollouts not waited for", whole(outlived)],
  ];
  return card("What it waited for", null, h("dl", null, facts.filter(Boolean).map(([term, value]) => [h("dt", null, term), h("dd", null, value)])));
}
