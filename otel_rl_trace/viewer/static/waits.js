// Why a rollout is still open: the finding about it, its chain of waits, and its own stack.

import { diagnoses, frameText, stack } from "viewer/diagnoses.js";
import { h } from "viewer/dom.js";
import { seconds, whole } from "viewer/format.js";
import { card, link, SEVERITY_TONES, stage } from "viewer/parts.js";

export function waits({ waits: { item, links, findings }, leads }) {
  const isInFinding = findings.some(({ evidence }) => JSON.stringify(evidence.stack) === JSON.stringify(item.stack));
  const isSaid = findings.length > 0 && !item.held_up_by;
  return [
    diagnoses({ diagnoses: findings, leads }),
    (links.length > 1 || !isSaid) && card(links.length > 1 ? "What it waits for" : "Where it is", !isSaid && item.evidence,
      h("ol.chain", null, links.map((each, number) => box(each, number === links.length - 1 && SEVERITY_TONES[findings[0]?.severity]))),
      !isInFinding && stack(item.stack, true, "This rollout's stack")),
  ];
}

function box({ what, rollout, stage: name, where, at, stood_s, others, closes_circle, wait, is_likely }, tone) {
  return [
    h("li", { class: tone && `cause ${tone}` },
      h("b", { title: what }, rollout ? link(what, "rollout", rollout) : what, others > 0 && ` and ${whole(others)} more`),
      closes_circle ? h("div", null, "again, so this is a circle") : [
        name && h("div", null, stage(name), stood_s != null && ` for ${seconds(stood_s)}`),
        where && h("div.muted", null, where),
        at && h("div.id", { title: frameText(at) }, frameText({ ...at, file: at.file.split("/").at(-1) })),
      ]),
    wait && h("li.arrow", { class: is_likely && "likely" }, is_likely ? "probably waits for" : "waits for", h("span"), `(${wait})`),
  ];
}
