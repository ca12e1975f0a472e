// The top of the page: how the run stands, and the switches for the run and the scope.

import { canShow } from "viewer/api.js";
import { learnStages } from "viewer/colours.js";
import { h, update } from "viewer/dom.js";
import { seconds } from "viewer/format.js";
import { badge } from "viewer/parts.js";
import { config, href, route } from "viewer/route.js";

const STATES = { live: ["Live", "good"], ended: ["Ended", "plain"], silent: ["No data", "bad"], unknown: ["No heartbeats", "plain"] };
const LAG_S = 5;
const QUIET_S = 30;
const EVERY_RUN = "*";
const [status, scopes, runs] = ["#status", "#scope", "#run"].map((selector) => document.querySelector(selector));

scopes.addEventListener("change", () => {
  const { name, argument } = route();
  location.hash = href(name, name === "rollout" ? argument : "", scopes.value);
});
runs.addEventListener("change", () => (location.hash = href(route().name, "", config.scope, runs.value)));

export const showTrouble = (word, advice) => update(status, [badge(word, "bad"), advice]);

export function showHeading(answer) {
  showRuns(answer);
  if (!answer.liveness) return update(status, []);
  const { liveness, run, run_list, usual_run, trouble, stage_order, first_step_at_hand } = answer;
  learnStages(stage_order);
  showScopes(answer);
  if (trouble) return showTrouble("No files", `This is the last that was read: ${trouble}.`);
  const [word, doubt] = (!config.snapshot && doubtOf(answer)) || [];
  const notes = [
    run && run !== EVERY_RUN && `Run ${run}.`,
    config.snapshot ? `When it was taken: ${liveness.description} ${config.snapshot.left_out}` : doubt ?? liveness.description,
    first_step_at_hand != null && route().scope === "latest" && `Diagnoses and totals are of steps ${first_step_at_hand} on; the scope All reads the older ones.`,
  ];
  const older = run_list.slice(run_list.findIndex((each) => each.run === usual_run) + 1);
  const isOld = !config.snapshot && older.some((each) => each.run === run && !each.is_imported && (!each.is_current || answer.no_driver_s != null));
  const newer = isOld && [" ", badge("A newer run has begun", "warn"), h("a", { href: href("now", "", config.scope, usual_run) }, usual_run)];
  update(status, [badge(...(config.snapshot ? ["Snapshot", "plain"] : (word ?? STATES[liveness.state]))), notes.filter(Boolean).join(" "), newer]);
}

// Why "Live" would say too much, as a badge and a sentence.
export function doubtOf({ liveness, age_s, no_driver_s, no_spans_s }) {
  if (liveness.state !== "live") return null;
  if (age_s > Math.max(LAG_S, 2 * config.refresh_s)) return [["Behind", "warn"], `This is the run as it was ${seconds(age_s)} ago. The viewer is working on a newer answer.`];
  if (no_driver_s != null) return [["No driver", "bad"], `The driver has been silent for ${seconds(no_driver_s)}. Only its workers are heard from.`];
  if (no_spans_s > QUIET_S) return [null, `Heartbeats still arrive, but no span has begun or ended for ${seconds(no_spans_s)}.`];
  return null;
}

function showRuns({ run, missing_run, run_list = [] }) {
  const options = new Map(run_list.map((each) => [each.run, each.is_imported ? `${each.run} (from logs)` : each.run]));
  runs.parentNode.hidden = config.snapshot != null || (options.size < 2 && !missing_run);
  options.set(EVERY_RUN, "All runs");
  const chosen = missing_run ?? run ?? EVERY_RUN;
  fill(runs, options.set(chosen, options.get(chosen) ?? chosen), chosen);
}

function showScopes({ latest_step, step_numbers }) {
  const options = new Map([["latest", `Latest batch${latest_step == null ? "" : ` (step ${latest_step})`}`], ["all", "All"]]);
  const { scope } = route();
  const steps = step_numbers.map(String).filter((number) => canShow("now", number)).reverse();
  for (const number of [...steps, scope]) if (!options.has(number)) options.set(number, `Step ${number}`);
  fill(scopes, options, scope);
}

function fill(select, options, chosen) {
  update(select, [...options].map(([value, label]) => h("option", { value, "data-key": value }, label)));
  if (select.value !== chosen) select.value = chosen;
}
