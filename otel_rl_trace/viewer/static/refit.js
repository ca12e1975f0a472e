import { diagnoses } from "viewer/diagnoses.js";
import { colour } from "viewer/colours.js";
import { columnChart } from "viewer/columns.js";
import { h } from "viewer/dom.js";
import { badge, bar, card, empty, endingsLegend, findings, legend, link, stage, table, traceLink } from "viewer/parts.js";
import { figure, percent, processName, rate, seconds, whole } from "viewer/format.js";

const spanName = (name) => (name == null || name === "(untraced)" ? name : `refit.${name}`);

export default function refit(view) {
  const { versions, chosen } = view;
  if (!chosen) {
    return empty("No refits in this scope", "Time weight updates with otel_rl_trace.refit, or add a ModelExpress log with `otel-rl-trace import`.");
  }
  return [
    diagnoses(view),
    view.missing != null && findings([`Version ${view.missing} is not in this scope, so this is the latest. The scope All has every version.`], "warn"),
    findings(view.notes),
    ranks(view),
    h("div.pair", null, bandwidth(versions, chosen), coldAndWarm(view.stages.filter((row) => row.backend === chosen.backend), chosen.backend)),
    card("Versions", "newest first; a cold refit is a first one, which also sets up connections; measured is the share of the time that is in named stages", table("versions", [
      ["version", (row) => link(row.version ?? "–", "refit", row.key)],
      ["backend", (row) => row.backend ?? "–"],
      ["start", (row) => (row.cold_warm === "unknown" ? "–" : row.cold_warm)],
      ["ranks", (row) => [["failed", "dropped", "open"].map((key) => row[key] > 0 && [badge(`${row[key]} ${key}`, "bad"), " "]), whole(row.ranks)], "number"],
      ["slowest", (row) => seconds(row.slowest_s), "number"],
      ["slowest rank", (row) => processName({ process_rank: row.slowest_rank, host: row.slowest_host, pid: row.slowest_pid }, "none stands out")],
      ["slow in", (row) => stage(spanName(row.slowest_stage))],
      ["GB/s", (row) => rate(row.wire_gb_per_s), "number"],
      ["measured", (row) => percent(row.attributed_share), "number"],
    ], versions.toReversed(), { rowClass: (row) => row.key === chosen.key && "chosen", rowKey: (row) => row.key })),
  ];
}

function ranks({ ranks: rows, chosen, stages, link: url }) {
  const order = [...new Set(stages.map((row) => row.stage))].filter((name) => rows.some((row) => row.stages?.[name] != null));
  const sum = (row) => order.reduce((total, name) => total + (row.stages?.[name] ?? 0), 0);
  const scale = Math.max(...rows.map((row) => Math.max(row.duration_s ?? 0, sum(row))));
  const stack = (row) => {
    let at = 0;
    const outcome = row.outcome === "open" ? "open" : null;
    const piece = (name) => {
      const took = row.stages[name];
      at += took;
      return bar(spanName(name), at - took, took, scale, { outcome, label: took > scale / 14 && seconds(took) });
    };
    const pieces = order.filter((name) => row.stages?.[name] != null).map(piece);
    const rest = outcome ? row.duration_s - at : row.unattributed_s;
    return h("div.track", { style: { minWidth: "45vw" } }, pieces, rest > row.duration_s / 1000 && bar("(untraced)", at, rest, scale, { outcome, label: rest > scale / 14 && seconds(rest) }));
  };
  const phases = Object.entries(chosen.phases).map(([name, took]) => `${name} ${seconds(took)}`);
  const shown = rows.length < chosen.cycles ? `the slowest ${rows.length} of ${chosen.cycles}` : "slowest first";
  const made = card(`Version ${chosen.version}, rank by stage`, [chosen.backend, chosen.cold_warm !== "unknown" && chosen.cold_warm, ...phases, shown].filter(Boolean).join(" · "),
    legend([...order.map(spanName), "(untraced)"]), endingsLegend(rows.map((row) => row.outcome).filter((outcome) => outcome === "open")),
    table("ranks", [
      ["rank", (row) => [row.rank ?? "–", row.outcome !== "ok" && [" ", badge(row.outcome, "bad")]]],
      ["where", processName],
      ["took", (row) => seconds(row.duration_s), "number"],
      ["GB/s", (row) => rate(row.wire_gb_per_s), "number"],
      ["each stage's total, and then the rest", stack],
    ], rows),
    traceLink(url));
  made.dataset.subject = ""; // choosing a version brings it into view
  made.tabIndex = -1;
  return made;
}

function bandwidth(versions, chosen) {
  const measured = versions.filter((row) => row.backend === chosen.backend && row.wire_gb_per_s != null);
  if (!measured.length) return card("GB/s over time", null, h("p.muted", null, "No cycle has both bytes and a wire_transfer time."));
  const columns = measured.map((row) => ({
    label: (row.version ?? "").slice(-8),
    to: ["refit", row.key],
    title: `Version ${row.version}: ${rate(row.wire_gb_per_s)} GB/s`,
    chosen: row.key === chosen.key,
    parts: [[colour("refit.wire_transfer"), row.wire_gb_per_s]],
  }));
  return card("GB/s over time", `the median rank of each version; the best is ${rate(measured.reduce((best, row) => Math.max(best, row.wire_gb_per_s), 0))}`, columnChart("bandwidth", columns, figure, Math.min(innerWidth, 1480) / 2 - 140));
}

function coldAndWarm(rows, backend) {
  const kinds = [...new Set(rows.map((row) => row.cold_warm))];
  const cell = (kind, key) => (name) => seconds(rows.find((row) => row.stage === name && row.cold_warm === kind)?.[key]);
  const columns = kinds.flatMap((kind) => [["p50", "median"], ["max", "longest"]].map(([key, word]) => [`${kind === "unknown" ? "" : `${kind} `}${word}`, cell(kind, `${key}_s`), "number"]));
  return card("Cold against warm", `${backend ?? ""}, over the cycles that measured each stage`,
    table("cold", [["stage", (name) => stage(spanName(name))], ...columns], [...new Set(rows.map((row) => row.stage))]));
}
