import { h } from "viewer/dom.js";
import { badge, bar, card, diagnoses, findings, rolloutLink, SEVERITY_TONES, stage, table, tiles } from "viewer/parts.js";
import { processName, seconds, times, whole } from "viewer/format.js";

const TONES = { failed: "bad", lost: "bad", aborted: "warn", cancelled: "warn" };

export default function now(view) {
  const { totals, counts, open } = view;
  const isWell = view.diagnoses.every(({ severity }) => severity === "info");
  const calm = counts.open ? "Nothing is overdue." : "Nothing is open.";
  const scope = view.step == null ? "" : ` in step ${view.step}`;
  const states = ["running", "completed", "failed", "aborted", "cancelled", "lost"];
  return [
    diagnoses(view.diagnoses),
    counts.overdue === 0 && findings([calm], isWell ? "good" : "plain"),
    findings(view.notes, "warn"),
    tiles(states.map((state) => [state + scope, whole(totals[state]), totals[state] ? TONES[state] : null])),
    view.stages.length > 0 && card("Where they are", "the innermost open stage of each", stages(view.stages)),
    open.length > 0 && card("Open the longest", `${open.length} of ${whole(counts.open)}, in any step; those that hold others up first`, oldest(open)),
    view.trials?.length > 0 && card("Tune trials", null, jobs("trials", view.trials, ["results", "checkpoints", "pauses", "retries"])),
    view.train_attempts?.length > 0 && card("Train attempts", null, jobs("attempts", view.train_attempts, ["attempt", "workers"])),
  ];
}

const jobs = (key, rows, counts) => table(key, [
  ["name", (row) => row.name],
  ["status", (row) => badge(row.status, row.error ? "bad" : "plain")],
  ["took", (row) => seconds(row.duration_s), "number"],
  ...counts.map((count) => [count, (row) => whole(row[count]), "number"]),
  ["error", (row) => row.error ?? ""],
], rows);

function stages(rows) {
  const most = Math.max(...rows.map((row) => row.count));
  const share = (row) => Object.assign(bar(row.stage, 0, row.count, most), { title: "" });
  return table("stages", [
    ["stage", (row) => stage(row.stage)],
    ["open", (row) => whole(row.count), "number"],
    ["", (row) => h("div.track", null, share(row)), "wide"],
    ["oldest", (row) => seconds(row.oldest_s), "number"],
    ["usual", (row) => seconds(row.usual_s), "number"],
  ], rows);
}

const frame = ({ function: name, file, line }) => `${name} (${file}:${line})`;

function oldest(rows) {
  const tone = (row) => SEVERITY_TONES[row.severity] ?? (row.blamed ? "good" : "plain");
  return table("open", [
    ["what", (row) => (row.rollout ? rolloutLink(row.rollout) : row.what)],
    ["stage", (row) => stage(row.stage)],
    ["age", (row) => seconds(row.age_s), "number"],
    ["× usual", (row) => times(row.times_usual), "number"],
    ["verdict", (row) => h("span", { title: row.evidence }, badge(row.verdict, tone(row)))],
    ["where", processName],
    ["line", (row) => h("span", { title: row.stack.map(frame).join("\n") }, row.at ?? "–")],
  ], rows);
}
