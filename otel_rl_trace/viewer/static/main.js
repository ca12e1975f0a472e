// Keeps the page in step with the URL and with the run.

import { ask, Refused } from "viewer/api.js";
import { h, update } from "viewer/dom.js";
import { oneStopEach, remember, returnTo } from "viewer/focus.js";
import { seconds } from "viewer/format.js";
import { doubtOf, showHeading, showTrouble } from "viewer/heading.js";
import timeline, { showValues } from "viewer/history.js";
import hotspots from "viewer/hotspots.js";
import now from "viewer/now.js";
import { empty } from "viewer/parts.js";
import refit from "viewer/refit.js";
import rollout from "viewer/rollout.js";
import { config, href, route } from "viewer/route.js";
import steps from "viewer/steps.js";

const VIEWS = new Map(Object.entries({ now, steps, hotspots, rollout, refit, timeline }));
const SILENCE_MS = 4000;
const [main, nav, search] = ["main", "nav", "#search"].map((selector) => document.querySelector(selector));
const capital = (word) => word[0].toUpperCase() + word.slice(1);

let turn = 0;
let timer;
let shown = {}; // the fragment and the answer that are on the page
let lastTookMs = 0;
// The run in the URL, if the page chose it and the reader did not. It outlasts a reload, and a copied link lacks it.
let adopted = stored(() => sessionStorage.getItem("adopted"));

// A browser may refuse storage, as to a page in a sandbox.
function stored(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

function adopt(run) {
  adopted = run;
  stored(() => sessionStorage.setItem("adopted", run));
  return run;
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  const began = performance.now();
  const { name, scope, argument } = route();
  // What is on the page says nothing of a run that we no longer hear of.
  const watchdog = setInterval(() => {
    const waitedMs = performance.now() - began;
    if (mine !== turn || waitedMs < Math.max(SILENCE_MS, Math.min(3 * lastTookMs, 15_000))) return;
    outOfDate("No answer", `The viewer has not answered for ${seconds(waitedMs / 1000)}, so anything below is out of date. It may be reading a large run.`);
  }, 500);
  try {
    const answer = VIEWS.has(name) ? await ask(name, scope, name === "timeline" ? "" : argument) : { missing: true };
    if (mine !== turn) return;
    lastTookMs = performance.now() - began;
    if (hasMovedOn(answer)) return setRun("", refresh);
    if (answer.run && !route().run) setRun(adopt(answer.run));
    show(name, answer);
  } catch (error) {
    if (mine !== turn) return;
    if (error instanceof Refused) return outOfDate("Not up to date", error.message);
    outOfDate("Disconnected", "The viewer does not answer, so this is the last that it showed. If its job has ended, run `otel-rl-trace view` on the trace folder.");
    if (!(error.name === "TimeoutError" || (error.name === "TypeError" && /fetch|network|load/i.test(error.message)))) throw error;
  } finally {
    clearInterval(watchdog);
    // A slow answer buys a longer rest, so that the viewer never keeps a core busy.
    const rest = Math.max(config.refresh_s * 1000, Math.min(2 * (performance.now() - began), 10_000));
    if (mine === turn && !config.snapshot) timer = setTimeout(() => document.hidden || refresh(), rest);
  }
}

function outOfDate(word, advice) {
  main.classList.add("stale");
  showTrouble(word, advice);
}

// A page that was opened on a folder goes on to the job's next run. A link stays with the run that it names.
function hasMovedOn({ missing_run, usual_run }) {
  const { run, argument } = route();
  if (!run || run !== adopted || config.snapshot) return false;
  if (missing_run != null) return true;
  return !argument && usual_run != null && usual_run !== run;
}

function setRun(run, then) {
  const { name, argument, scope } = route();
  history.replaceState(null, "", run ? href(name, argument, scope, run) : href(name, "", config.scope, ""));
  showTabs();
  then?.();
}

function show(name, answer) {
  main.classList.toggle("stale", answer.trouble != null);
  showHeading(answer);
  const text = JSON.stringify([answer.view ?? answer, answer.liveness?.state, answer.trouble, answer.liveness && doubtOf(answer)?.[0]]);
  const hasMoved = shown.fragment !== location.hash;
  if (!hasMoved && text === shown.text) return;
  const isOtherView = main.dataset.view !== name;
  const isFirst = shown.fragment == null;
  shown = { fragment: location.hash, text };
  if (isOtherView) main.replaceChildren();
  update(main, content(name, answer));
  main.dataset.view = name;
  if (hasMoved) arrive(isFirst, isOtherView);
  oneStopEach(main);
  showValues();
}

// Put before the reader what the link was about.
function arrive(isFirst, isOtherView) {
  if (returnTo(location.hash, main)) return;
  const subject = route().argument && main.querySelector("[data-subject]");
  if (subject) {
    subject.focus({ preventScroll: true });
    return subject.scrollIntoView({ block: "start" });
  }
  if (isOtherView) scrollTo(0, 0);
  if (!isFirst && document.activeElement === document.body) main.focus({ preventScroll: true });
}

function content(name, answer) {
  if (answer.missing) return empty("There is no such view", "Choose one above.");
  if (answer.missing_run != null) {
    const link = ({ run }) => h("p", null, h("a", { href: href("now", "", config.scope, run) }, `Run ${run}`));
    return empty(`Run ${answer.missing_run} is not here`, [h("p", null, `${capital(answer.empty)}.`), answer.run_list.slice(0, 20).map(link)]);
  }
  if (answer.empty) {
    const advice = "Start the job with OTEL_RL_TRACE_ENABLED=1 and OTEL_RL_TRACE_OUTPUT_DIR set to this folder. This page fills in by itself.";
    return empty("Nothing has been traced yet", [h("p", null, answer.empty), h("p", null, advice)]);
  }
  return answer.view ? VIEWS.get(name)(answer.view, answer) : empty("This is not in the snapshot", config.snapshot.left_out);
}

function showTabs() {
  const { name } = route();
  const link = (view, number) =>
    h("a", { href: href(view), "aria-current": view === name && "page", title: `Key ${number + 1}` }, capital(view));
  update(nav, [...VIEWS.keys()].map(link));
  document.title = `${VIEWS.has(name) ? capital(name) : ""} · otel-rl-trace`;
}

function navigate() {
  if (shown.fragment != null) remember(shown.fragment, main);
  showTabs();
  main.classList.add("stale");
  refresh();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", navigate);
document.getElementById("run").addEventListener("change", () => adopt(""));
document.addEventListener("visibilitychange", () => document.hidden || (main.classList.add("stale"), refresh()));
search.form.addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = href("rollout", search.value.trim());
});

const theme = stored(() => localStorage.getItem("theme"));
if (theme) document.documentElement.dataset.theme = theme;
document.getElementById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  stored(() => localStorage.setItem("theme", dataset.theme));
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
