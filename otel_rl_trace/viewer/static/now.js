import { diagnoses, frameText, isOver } from "viewer/diagnoses.js";
import { h } from "viewer/dom.js";
import { doubtOf } from "viewer/heading.js";
import { badge, bar, card, findings, rolloutLink, SEVERITY_TONES, stage, table, tiles } from "viewer/parts.js";
import { processName, rolloutName, seconds, times, whole } from "viewer/format.js";

const TONES = { failed: "bad", lost: "bad", aborted: "warn", cancelled: "warn" };

export default function now(view, answer) {
  const { liveness, trouble } = answer;
  const { counts, open } = view;
  // Once a run has ended, all is equally past.
  const isPast = (finding) => isOver(finding) && liveness.state !== "ended";
  const isSerious = (finding) => finding.severity !== "info" && !isPast(finding);
  const isNote = (finding) => finding.severity === "info" && !isPast(finding) && !finding.evidence.first && counts.open > 0;
  const [totals, earlier] = byLaunch(view);
  // Green says that we can see the run, and that all is well with it.
  const isSeen = ["live", "ended"].includes(liveness.state) && !trouble && view.notes.length === 0 && !doubtOf(answer)?.[0];
  const isInDoubt = view.diagnoses.some(({ evidence }) => evidence.first?.blamed);
  const isCalm = counts.overdue === 0 && liveness.state !== "silent" && !view.diagnoses.some(isSerious);
  const scope = view.step == null ? "" : ` in step ${view.step}`;
  const tile = (state) => {
    const elsewhere = TONES[state] && view.totals_at_hand[state] > view.totals[state];
    const label = [
      state + scope,
      earlier[state] > 0 && h("div", null, `${whole(earlier[state])} more before the restart`),
      elsewhere && h("div", null, `${whole(view.totals_at_hand[state])} with other steps`),
    ];
    return [label, whole(totals[state]), (totals[state] || elsewhere) ? TONES[state] : null];
  };
  return [
    isCalm && findings([counts.open ? "Nothing is overdue." : "Nothing is open."], isSeen && !isInDoubt ? "good" : "plain"),
    diagnoses(view, { only: (finding) => !isPast(finding) && !isNote(finding) }),
    findings(view.notes, "warn"),
    tiles(["running", "completed", "failed", "aborted", "cancelled", "lost"].map(tile)),
    view.stages.length > 0 && card("Where open work is", "by its innermost open stage; usual is the median of that stage's ended spans", stages(view.stages)),
    open.length > 0 && card("Open the longest", `${open.length} of ${whole(counts.open)}, in any step; those that hold others up first`, oldest(open)),
    view.diagnoses.some(isNote) && card("Worth knowing", "none of these is an alarm", diagnoses(view, { only: isNote })),
    view.diagnoses.some(isPast) && card("Earlier in this run", "these are over", diagnoses(view, { only: isPast, faded: true })),
    view.trials?.length > 0 && card("Tune trials", null, jobs("trials", view.trials, ["results", "checkpoints", "pauses", "retries"])),
    view.train_attempts?.length > 0 && card("Train attempts", null, jobs("attempts", view.train_attempts, ["attempt", "workers"])),
  ];
}

// The latest launch's totals and the earlier ones', unless the scope has only those.
function byLaunch({ totals, earlier_totals: earlier }) {
  const latest = Object.fromEntries(Object.entries(totals).map(([state, count]) => [state, count - (earlier[state] ?? 0)]));
  return Object.values(latest).some(Boolean) ? [latest, earlier] : [totals, {}];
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

function oldest(rows) {
  const tone = (row) => SEVERITY_TONES[row.severity] ?? "plain";
  return table("open", [
    ["what", (row) => (row.rollout ? rolloutLink(row.rollout) : row.what)],
    ["stage", (row) => stage(row.stage)],
    ["age", (row) => seconds(row.lasted_s), "number"],
    ["× usual", (row) => times(row.usual_s ? row.lasted_s / row.usual_s : null), "number"],
    ["verdict", (row) => h("span", { title: row.evidence }, badge(row.verdict, tone(row)))],
    ["waits for", (row) => h("span.id", { title: row.held_up_by ?? row.waits_for }, row.held_up_by ?? rolloutName(row.waits_for ?? "–"))],
    ["where", processName],
    ["line", (row) => h("span", { title: row.stack.map(frameText).join("\n") }, row.at?.replace(/\(.*\//, "(") ?? "–")],
  ], rows, { rowKey: (row) => row.rollout ?? row.span_id });
}
