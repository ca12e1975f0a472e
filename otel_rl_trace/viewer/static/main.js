// Keeps the page in step with the URL and with the run.

import { ask, Refused } from "viewer/api.js";
import { h, replace } from "viewer/dom.js";
import hotspots from "viewer/hotspots.js";
import now from "viewer/now.js";
import { badge, colour, empty } from "viewer/parts.js";
import refit from "viewer/refit.js";
import rollout from "viewer/rollout.js";
import { config, href, route } from "viewer/route.js";
import steps from "viewer/steps.js";

const VIEWS = new Map(Object.entries({ now, steps, hotspots, rollout, refit }));
const STATES = { live: ["Live", "good"], ended: ["Ended", "plain"], silent: ["No data", "bad"], unknown: ["No heartbeats", "plain"] };
const [main, nav, status, scopes, search] = ["main", "nav", "#status", "#scope", "#search"].map((s) => document.querySelector(s));
const capital = (word) => word[0].toUpperCase() + word.slice(1);

let turn = 0;
let timer;
let shown;
let pressed = false;

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  const began = performance.now();
  const { name, scope, argument } = route();
  try {
    const answer = VIEWS.has(name) ? await ask(name, scope, argument) : { missing: true };
    if (mine !== turn) return;
    show(name, answer);
  } catch (error) {
    if (mine !== turn) return;
    if (!(error instanceof Refused || error.name === "TypeError" && /fetch|network|load/i.test(error.message))) throw error;
    main.classList.add("stale");
    const advice = error instanceof Refused ? error.message
      : "The viewer does not answer, so this is the last that it showed. If its job has ended, run `otel-rl-trace view` on the trace folder.";
    status.replaceChildren(badge("Disconnected", "bad"), advice);
  } finally {
    // A slow answer buys a longer rest, so that the viewer never keeps a core busy.
    const rest = Math.max(config.refresh_s * 1000, 2 * (performance.now() - began));
    if (mine === turn && !config.snapshot) timer = setTimeout(() => document.hidden || refresh(), rest);
  }
}

function show(name, answer) {
  main.classList.remove("stale");
  if (answer.liveness) showHeading(answer);
  else status.replaceChildren();
  const signature = location.hash + JSON.stringify(answer.view ?? answer);
  const moved = !shown?.startsWith(location.hash);
  const selecting = !getSelection().isCollapsed && main.contains(getSelection().anchorNode);
  if (signature === shown || (!moved && (selecting || pressed))) return;
  shown = signature;
  replace(main, () => content(name, answer));
  main.dataset.view = name;
}

function content(name, answer) {
  if (answer.missing) return empty("There is no such view", "Choose one above.");
  if (answer.empty) {
    const advice = "Start the job with OTEL_RL_TRACE_ENABLED=1 and OTEL_RL_TRACE_OUTPUT_DIR set to this folder. This page fills in by itself.";
    return empty("Nothing has been traced yet", [h("p", null, answer.empty), h("p", null, advice)]);
  }
  return answer.view ? VIEWS.get(name)(answer.view, answer) : empty("This is not in the snapshot", config.snapshot.left_out);
}

function showHeading({ liveness, run, runs, stage_order, latest_step, step_range, skips_history }) {
  stage_order.forEach(colour);
  const { scope } = route();
  const notes = [
    run && `Run ${run}${runs > 1 ? ` (one of ${runs} in this folder; --run chooses)` : ""}.`,
    config.snapshot ? `When it was taken: ${liveness.description} ${config.snapshot.left_out}` : liveness.description,
    skips_history && scope === "latest" && "Older steps are read when you choose them.",
  ];
  const state = config.snapshot ? ["Snapshot", "plain"] : STATES[liveness.state];
  status.replaceChildren(badge(...state), notes.filter(Boolean).join(" "));

  const [first, last] = step_range;
  const numbers = last == null ? [] : Array.from({ length: Math.min(last - first + 1, 500) }, (_, back) => `${last - back}`);
  const options = new Map([["latest", `Latest batch${latest_step == null ? "" : ` (step ${latest_step})`}`], ["all", "All"]]);
  for (const number of [...numbers, scope]) if (!options.has(number)) options.set(number, `Step ${number}`);
  if (document.activeElement !== scopes || scopes.value !== scope) {
    scopes.replaceChildren(...[...options].map(([value, label]) => h("option", { value }, label)));
    scopes.value = scope;
  }
}

function navigate() {
  const { name } = route();
  const link = (view, number) =>
    h("a", { href: href(view), "aria-current": view === name && "page", title: `Key ${number + 1}` }, capital(view));
  replace(nav, () => [...VIEWS.keys()].map(link));
  document.title = `${VIEWS.has(name) ? capital(name) : ""} · otel-rl-trace`;
  if (main.dataset.view !== name) window.scrollTo(0, 0);
  main.classList.add("stale");
  refresh();
}

addEventListener("hashchange", navigate);
addEventListener("pointerdown", () => (pressed = true));
for (const event of ["pointerup", "pointercancel"]) addEventListener(event, () => (pressed = false));
document.addEventListener("visibilitychange", () => document.hidden || refresh());
scopes.addEventListener("change", () => (location.hash = href(route().name, route().argument, scopes.value)));
search.form.addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = href("rollout", search.value.trim());
});
document.getElementById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  dispatchEvent(new Event("resize")); // the canvas draws itself again
});
addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const view = [...VIEWS.keys()][event.key - 1];
  if (view) location.hash = href(view);
  if (event.key === "/") {
    event.preventDefault();
    search.focus();
  }
});
navigate();
