import { h } from "viewer/dom.js";
import { badge, bar, card, empty, endingsLegend, findings, link, nestedBars, stage, table, traceLink } from "viewer/parts.js";
import { config, href, route } from "viewer/route.js";
import { processName, rolloutName, seconds, whole } from "viewer/format.js";
import { waits } from "viewer/waits.js";

const TONES = { ok: "good", completed: "good", running: "warn", point: "plain", closed: "plain", open: "warn", aborted: "warn", cancelled: "warn" };
const outcomeBadge = (outcome) => badge(outcome, TONES[outcome] ?? "bad");
const facts = (pairs) =>
  h("dl", null, pairs.filter(([, value]) => value != null).map(([term, value]) => [h("dt", null, term), h("dd.id", null, value)]));

function matches({ matches: rows, count, has_more, are_elsewhere }, runs) {
  const isRepeated = (row) => rows.filter((other) => other.rollout === row.rollout).length > 1;
  const wanted = route().argument;
  const place = config.snapshot ? "in the snapshot " : "";
  const title = !rows[0].exact ? `No rollout ${place}is ${wanted}, but these start so` : are_elsewhere ? `${wanted} is in another run` : "Several rollouts match";
  const hint = rows.length < count && `the latest ${rows.length} of ${has_more ? "over " : ""}${whole(count)}; type more of the uid to narrow them`;
  const name = (row) => {
    const id = row.id ?? ((isRepeated(row) && row.trace_id) || row.rollout);
    const run = are_elsewhere && runs.find((each) => `${row.run}/`.startsWith(`${each.run}/`));
    return run ? h("a", { href: href("rollout", id, "all", run.run) }, rolloutName(row.rollout)) : link(rolloutName(row.rollout), "rollout", id);
  };
  return card(title, hint, table("matches", [
    ["rollout", (row) => h("span.id", null, name(row))],
    ["run or trial", (row) => row.run ?? "–"],
    ["step", (row) => row.train_step ?? "–"],
  ], rows));
}

export default function rollout(view, { run_list }) {
  if (view.suggestions) return card("Find a rollout by its uid above, or choose one of the slowest", null, nestedBars(view.suggestions));
  if (view.matches?.length) return matches(view, run_list);
  if (view.matches) return empty(`No rollout matches ${route().argument}`, "Give a uid or its first digits, task:uid, or an OpenTelemetry trace id.");
  const found = view.rollout;
  const errors = new Map(found.spans.filter((span) => span.error).map((span) => [span.error, span.name]));
  return [
    !view.exact && findings([`No rollout is ${route().argument}. This is the only one that starts so.`], "warn"),
    card([rolloutName(found.rollout), " ", outcomeBadge(found.state)], seconds(found.duration_s),
      h("div.inline", null, facts([["uid", found.uid], ["task", found.task === "unknown" ? null : found.task], ["group", found.group], ["OpenTelemetry trace", found.trace_id],
        ["Tune trial", found.trial], ["Train attempt", found.train_attempt], ...found.profiles.map((path) => ["GPU profile", path])])), traceLink(view.link)),
    findings([...errors].map(([message, name]) => `${name}: ${message}`), "bad"),
    found.cut && findings([`${whole(found.left_out)} spans from the middle are left out; \`otel-rl-trace show\` lists more.`], "warn"),
    view.waits ? waits(view) : stuckIn(found.spans),
    h("div.beside", { class: found.transcript && "both" },
      h("div", null, found.attempts.map((attempt) => waterfall(attempt, found.spans.filter((span) => span.attempt === attempt.attempt)))),
      found.transcript && transcript(found.transcript)),
  ];
}

const KEPT = { failed: "it failed", truncated: "it was truncated", worst: "its reward was among the lowest", best: "its reward was among the highest",
  slowest: "it was among the slowest", random: "it was drawn at random", unfinished: "it had not finished" };

const transcript = ({ kept_as, messages }) => card("Transcript", `kept because ${KEPT[kept_as] ?? kept_as}`,
  h("dl.transcript", { tabindex: 0 }, messages.map(({ role, text }) => [h("dt", null, role), h("dd", null, text)])));

// It may be the last of hundreds of rows.
function stuckIn(spans) {
  const unended = spans.filter((span) => span.end_s == null);
  const innermost = unended.filter((span) => !unended.some((other) => other.parent === span.span));
  const sentence = (span) => `${span.outcome === "lost" ? "Lost" : "Open"} in ${span.name} after ${seconds(span.duration_s)}, on ${processName(span)}.`;
  return findings(innermost.slice(-3).map(sentence), "plain");
}

function waterfall(attempt, spans) {
  const details = (span) => {
    const own = [["role", span.role], ["status", span.status], ["train step", span.train_step], ["model step", span.model_step], ["worker rank", span.worker_rank], ["span id", span.span]];
    const attributes = Object.entries(span.attrs).map(([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)]);
    return h("details", { "data-key": `${span.span} ${span.start_s}`, style: { marginLeft: `${Math.min(span.depth, 12) * 16}px` } },
      h("summary", null, stage(span.name)), facts([...own, ...attributes]));
  };
  const track = (span) =>
    h("div.track", null, bar(span.name, span.start_s - attempt.start_s, span.duration_s, attempt.end_s - attempt.start_s, { outcome: span.ending }));
  const title = [`Attempt ${attempt.attempt}${attempt.train_step == null ? "" : `, step ${attempt.train_step}`} `, outcomeBadge(attempt.outcome)];
  return card(title, "open a span for its attributes", endingsLegend(spans.map((span) => span.ending)), table(`attempt ${attempt.attempt}`, [
    ["span", details],
    ["took", (span) => seconds(span.duration_s), "number"],
    [`0 to ${seconds(attempt.end_s - attempt.start_s)}`, track, "wide"],
    ["outcome", (span) => outcomeBadge(span.ending)],
    ["where", (span) => h("span.where", { title: processName(span) }, processName(span))],
  ], spans));
}
