import { h } from "viewer/dom.js";
import { badge, bar, card, empty, findings, nestedBars, rolloutLink, stage, table, traceLink } from "viewer/parts.js";
import { route } from "viewer/route.js";
import { processName, seconds } from "viewer/format.js";

const TONES = { ok: "good", point: "plain", closed: "plain", open: "warn", aborted: "warn", cancelled: "warn" };
const outcomeBadge = (outcome) => badge(outcome, TONES[outcome] ?? "bad");
const facts = (pairs) =>
  h("dl", null, pairs.filter(([, value]) => value != null).map(([term, value]) => [h("dt", null, term), h("dd.id", null, value)]));

export default function rollout(view, { skips_history }) {
  if (view.suggestions) return card("Find a rollout by its uid above, or choose one of the slowest", null, nestedBars(view.suggestions));
  if (view.matches?.length) {
    return card("Several rollouts match", null, table("matches", [["rollout", (row) => rolloutLink(row.rollout)], ["step", (row) => row.train_step ?? "–"]], view.matches));
  }
  if (view.matches) {
    const older = skips_history && route().scope !== "all" ? " Choose the scope All to search older steps too." : "";
    return empty(`No rollout matches ${route().argument}`, `Give a uid or its first digits, task:uid, or an OpenTelemetry trace id.${older}`);
  }
  const found = view.rollout;
  const errors = new Map(found.spans.filter((span) => span.error).map((span) => [span.error, span.name]));
  return [
    card(found.rollout, seconds(found.duration_s),
      facts([["uid", found.uid], ["task", found.task], ["group", found.group], ["OpenTelemetry trace", found.trace_id],
        ["Tune trial", found.trial], ["Train attempt", found.train_attempt], ...found.profiles.map((path) => ["GPU profile", path])]), traceLink(view.link)),
    findings([...errors].map(([message, name]) => `${name}: ${message}`), "bad"),
    found.attempts.map((attempt) => waterfall(attempt, found.spans.filter((span) => span.attempt === attempt.attempt))),
    found.cut && findings(["Later spans are left out here; `otel-rl-trace show` lists more."], "warn"),
  ];
}

function waterfall(attempt, spans) {
  const details = (span) => {
    const own = [["role", span.role], ["status", span.status], ["train step", span.train_step], ["model step", span.model_step], ["worker rank", span.worker_rank], ["span id", span.span]];
    const attributes = Object.entries(span.attrs).map(([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)]);
    return h("details", { "data-key": `${span.span} ${span.start_s}`, style: { marginLeft: `${Math.min(span.depth, 12) * 16}px` } },
      h("summary", null, stage(span.name)), facts([...own, ...attributes]));
  };
  const track = (span) =>
    h("div.track", null, bar(span.name, span.start_s - attempt.start_s, span.duration_s, attempt.end_s - attempt.start_s, { outcome: span.outcome }));
  const title = [`Attempt ${attempt.attempt}${attempt.train_step == null ? "" : `, step ${attempt.train_step}`} `, outcomeBadge(attempt.outcome)];
  return card(title, "open a span for its attributes", table(`attempt ${attempt.attempt}`, [
    ["span", details],
    ["took", (span) => seconds(span.duration_s), "number"],
    [`0 to ${seconds(attempt.end_s - attempt.start_s)}`, track, "wide"],
    ["outcome", (span) => outcomeBadge(span.ending)],
    ["where", processName],
  ], spans));
}
