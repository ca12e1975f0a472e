// Answers come from the server, or from the snapshot inside a static page.

import { config, route } from "viewer/route.js";

const PATIENCE_MS = 120_000; // after which we ask again, in case only that connection is dead

export class Refused extends Error {}

export async function ask(name, scope, argument = "") {
  const { run } = route();
  if (config.snapshot) {
    const { heading } = config.snapshot;
    if (run && run !== heading.run) return { empty: `this page has only run ${heading.run}`, missing_run: run, run_list: [{ run: heading.run }] };
    return { ...heading, view: fromSnapshot(name, scope, argument) };
  }
  const base = location.pathname.replace(/index\.html$/, "").replace(/\/?$/, "/");
  const query = new URLSearchParams({ name, scope, argument, run });
  const token = new URLSearchParams(location.search).get("token");
  if (token) query.set("token", token);
  const response = await fetch(`${location.origin}${base}api/view?${query}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Refused(await response.text());
  return response.json();
}

// Whether a link would lead anywhere.
export const canShow = (name, scope, argument = "") => !config.snapshot || stored(name, scope, argument) != null;

function stored(name, scope, argument) {
  const { answers } = config.snapshot;
  if (name === "timeline") return answers[`timeline|${scope}|`]; // its argument is only a moment to mark
  if (name === "rollout" && argument) return answers[`rollout|all|${argument}`];
  const ofAll = name === "refit" && argument && ["all", "latest"].includes(scope) && answers[`refit|all|${argument}`];
  return answers[`${name}|${scope}|${argument}`] ?? (ofAll || null);
}

function fromSnapshot(name, scope, argument) {
  const found = stored(name, scope, argument);
  if (found || name !== "rollout" || !argument) return found;
  const kept = Object.entries(config.snapshot.answers).filter(([key, answer]) => key.startsWith("rollout|all|") && answer.rollout);
  const wanted = argument.toLowerCase();
  const names = ({ uid, rollout, trace_id }) => [uid, rollout, trace_id].filter(Boolean).map((name) => name.toLowerCase());
  const exact = kept.filter(([, { rollout }]) => names(rollout).includes(wanted));
  if (exact.length === 1) return exact[0][1];
  // The very one may have been left out, so one that only starts alike is offered and not opened.
  const alike = exact.length ? exact : kept.filter(([, { rollout }]) => names(rollout).slice(0, 2).some((name) => name.startsWith(wanted)));
  const match = ([key, { rollout }]) => ({ rollout: rollout.rollout, run: rollout.run, id: key.slice("rollout|all|".length), exact: exact.length > 0 });
  return alike.length ? { matches: alike.map(match), count: alike.length } : null;
}
