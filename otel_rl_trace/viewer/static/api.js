// Answers come from the server, or from the snapshot inside a static page.

import { config } from "viewer/route.js";

export class Refused extends Error {}

export async function ask(name, scope, argument = "") {
  if (config.snapshot) return { ...config.snapshot.heading, view: fromSnapshot(name, scope, argument) };
  const base = location.pathname.replace(/index\.html$/, "").replace(/\/?$/, "/");
  const query = new URLSearchParams({ name, scope, argument });
  const token = new URLSearchParams(location.search).get("token");
  if (token) query.set("token", token);
  const response = await fetch(`${location.origin}${base}api/view?${query}`);
  if (!response.ok) throw new Refused(await response.text());
  return response.json();
}

function fromSnapshot(name, scope, argument) {
  const { answers } = config.snapshot;
  if (name === "rollout" && argument) {
    const prefix = "rollout|all|";
    const ids = Object.keys(answers).filter((key) => key.startsWith(prefix) && key !== prefix);
    const exact = ids.filter((key) => key === prefix + argument || key.endsWith(`:${argument}`));
    const found = exact.length ? exact : ids.filter((key) => key.includes(`:${argument}`));
    if (found.length === 1) return answers[found[0]];
    return found.length ? { matches: found.map((key) => ({ rollout: key.slice(prefix.length) })) } : null;
  }
  return answers[`${name}|${argument && name === "refit" ? "all" : scope}|${argument}`] ?? null;
}
