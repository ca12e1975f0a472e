import { diagnoses } from "viewer/diagnoses.js";
import { colour } from "viewer/colours.js";
import { h } from "viewer/dom.js";
import { card, empty, nestedBars, rolloutLink, stage, table } from "viewer/parts.js";
import { percent, processName, seconds, times, whole } from "viewer/format.js";

export default function hotspots(view) {
  if (!view.stages.length) return empty("No spans in this scope", "Choose another scope above.");
  return [
    h("p.scope", null, scopeOf(view.step_range)),
    diagnoses(view),
    stages(view.stages, view.stages_left_out),
    view.waste.length > 0 && waste(view.waste),
    h("div.pair", null, view.workers.length > 0 && workers(view.workers), view.errors.length > 0 && errors(view.errors)),
    view.slowest.length > 0 && card("Slowest rollouts", "each on its own scale", nestedBars(view.slowest)),
  ];
}

function scopeOf([first, last]) {
  if (first == null) return "Everything here is of the whole run.";
  return first === last ? `Everything here is of step ${first}.` : `Everything here is of steps ${first} to ${last}. For one step's own figures, choose it as the scope.`;
}

function stages(rows, leftOut) {
  const bins = rows.flatMap((row) => row.bins.map(([bin]) => bin));
  const [low, high] = [Math.min(...bins), Math.max(...bins) + 1];
  const histogram = (row) => {
    const most = Math.max(...row.bins.map(([, count]) => count));
    const column = ([bin, count]) => h("i", {
      title: `${whole(count)} from ${seconds(2 ** (bin / 2))} to ${seconds(2 ** ((bin + 1) / 2))}`,
      style: { left: `${(100 * (bin - low)) / (high - low)}%`, width: `${90 / (high - low)}%`, height: `${(100 * count) / most}%`, background: colour(row.stage) },
    });
    return h("div.histogram", null, row.bins.map(column));
  };
  const time = (title, key) => [title, (row) => seconds(row[key]), "number"];
  const count = (key) => [key, (row) => whole(row[key]), "number"];
  const range = bins.length ? `how many took ${seconds(2 ** (low / 2))} to ${seconds(2 ** (high / 2))} (log scale)` : "";
  return card("Stages", `95% of spans took less than p95; self is the total less the spans inside${leftOut ? `; ${whole(leftOut)} smaller stages are only in \`report\`` : ""}`, table("stages", [
    ["stage", (row) => stage(row.stage)], count("count"), [range, histogram],
    time("median", "p50_s"), time("p95", "p95_s"), time("longest", "max_s"), time("total", "total_s"), time("self", "self_s"),
    count("errors"), count("open"),
  ], rows));
}

const waste = (rows) => card("Wasted tokens", "rollouts that taught the policy nothing", table("waste", [
  ["task", (row) => row.task ?? "–"],
  ["reason", (row) => row.reason.replace("_", " ")],
  ["rollouts", (row) => whole(row.rollouts), "number"],
  ["tokens", (row) => whole(row.tokens), "number"],
  ["of its task", (row) => percent(row.share_of_task), "number"],
  ["of the run", (row) => percent(row.share_of_run), "number"],
  ["step time", (row) => seconds(row.seconds), "number"],
], rows));

const workers = (rows) => card("Worker skew", "the slowest worker's median against the others'", table("workers", [
  ["stage", (row) => stage(row.stage)],
  ["slowest worker", (row) => processName({ ...row, process_rank: row.rank ?? row.process_rank }, "none stands out")],
  ["its median", (row) => seconds(row.p50_s), "number"],
  ["others", (row) => seconds(row.others_p50_s), "number"],
  ["ratio", (row) => times(row.ratio), "number"],
], rows));

const errors = (rows) => card("Errors", "where they arose", table("errors", [
  ["count", (row) => whole(row.count), "number"],
  ["stage", (row) => stage(row.stage)],
  ["message, and the first rollout", (row) => [h("div.id", null, row.message ?? ""), row.example && rolloutLink(row.example)]],
], rows));
