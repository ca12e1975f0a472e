// Paints a timeline: rollouts in flight, the critical path, a bar for each rollout, and refits over all.

import { colour, inkOn, partColour } from "viewer/colours.js";
import { tickGap } from "viewer/columns.js";
import { seconds, whole } from "viewer/format.js";

export const LAYOUT = { left: 92, curve: 70, path: 80, rows: 108, axis: 22 };

export function draw(timeline, close) {
  const { canvas, data, step, time, rows, details, chosen } = timeline;
  const [width, height, ratio] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  [canvas.width, canvas.height] = [width * ratio, height * ratio];
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  // A canvas cannot read `light-dark()`, but an element resolves it.
  const themed = (name) => ((canvas.style.color = `var(--${name})`), getComputedStyle(canvas).color);
  const ink = Object.fromEntries(["muted", "line", "faint", "bad", "warn", "text"].map((name) => [name, themed(name)]));
  const bottom = height - LAYOUT.axis;
  const x = (at) => LAYOUT.left + ((at - time.from) / time.length) * (width - LAYOUT.left);
  const box = (fill, from, to, top, tall) => {
    const [left, right] = [Math.max(x(from), LAYOUT.left), Math.min(x(to), width)];
    if (right < left) return 0;
    pen.fillStyle = fill;
    pen.fillRect(left, top, Math.max(right - left, 1), tall);
    return right - left;
  };
  const text = (fill, words, left, top) => ((pen.fillStyle = fill), pen.fillText(words, left, top));
  const labelled = (name, from, to, top, tall, isNamed = true) => {
    if (box(colour(name), from, to, top, tall) > pen.measureText(name).width + 10 && tall >= 13 && isNamed) {
      text(inkOn(name), name, Math.max(x(from), LAYOUT.left) + 5, top + tall / 2);
    }
  };

  const gap = tickGap(time.length, 10);
  for (let tick = Math.ceil(time.from / gap); tick * gap < time.from + time.length * 0.97; tick++) {
    box(ink.line, tick * gap, tick * gap, 0, bottom + 4);
    text(ink.muted, `${+(tick * gap).toFixed(6)} s`, x(tick * gap) + 3, bottom + 13);
  }

  const peak = Math.max(1, ...data.in_flight.map(([, count]) => count));
  data.in_flight.forEach(([tick, count], number) => {
    const until = (data.in_flight[number + 1]?.[0] ?? Infinity) * data.tick_s;
    const tall = count && Math.max((count / peak) * LAYOUT.curve, 2);
    const [left, right] = [tick * data.tick_s, until].map((at) => Math.round(Math.min(Math.max(x(at), LAYOUT.left), width)));
    pen.fillStyle = ink.line;
    pen.fillRect(left, LAYOUT.curve - tall, right - left, tall);
    pen.fillStyle = ink.muted;
    pen.fillRect(left, LAYOUT.curve - tall, right - left, Math.min(tall, 2));
  });
  text(ink.muted, "in flight", 0, 26);
  text(ink.muted, `peak ${whole(peak)}`, 0, 42);
  text(ink.muted, "critical path", 0, LAYOUT.path + 10);
  text(ink.muted, "rollouts", 0, LAYOUT.rows + 8);
  for (const piece of step.critical_path) labelled(piece.stage, piece.start_s - data.start_s, piece.end_s - data.start_s, LAYOUT.path, 20);

  const pitch = (bottom - LAYOUT.rows) / rows.length;
  const tall = pitch > 4 ? Math.min(pitch - 1.5, 28) : Math.max(pitch, 1);
  const top = (row) => LAYOUT.rows + (row - rows.from) * pitch;
  const last = Math.min(Math.ceil(rows.from + rows.length), data.bars.length / 5) - 1;
  // Several rows share a pixel: draw the one that ends last, and every one that is open or was cut short.
  const every = Math.max(Math.floor(1 / pitch), 1);
  pen.save();
  pen.beginPath();
  pen.rect(0, LAYOUT.rows, width, bottom - LAYOUT.rows);
  pen.clip();
  for (let row = Math.floor(rows.from); row <= last; row++) {
    const [code, start, length, lead, trail] = data.bars.slice(row * 5, row * 5 + 5);
    const ending = timeline.endings.get(row) === "resumed" ? null : timeline.endings.get(row);
    if ((last - row) % every && code > 0 && !ending) continue;
    const [from, to] = [start * data.tick_s, (start + length) * data.tick_s];
    const y = Math.min(top(row), bottom - 1);
    const known = close && details.get(timeline.placeOf(row));
    const thinned = (share) => (tall < 4 ? [y, tall] : [y + (tall * (1 - share)) / 2, tall * share]);
    const band = thinned(ending ? 0.4 : 1);
    box(ink.faint, from, to, ...thinned(0.25));
    if (!known) box(colour(data.stages[Math.abs(code) - 1]), from + lead * data.tick_s, to - trail * data.tick_s, ...band);
    for (const [name, depth, offset, took] of known ? known.spans : []) {
      const began = known.start_s - data.start_s + offset;
      // What lies past the rollout's own end is only the wait for its group.
      const isCovered = known.spans.some(([, inner, at]) => inner > depth && at >= offset && at < offset + took);
      if (began <= to) labelled(name, began, Math.min(began + took, to), ...band, !isCovered);
    }
    const mark = ["aborted", "cancelled"].includes(ending) ? ink.warn : ink.bad;
    if (code < 0 || ending) box(mark, to - time.length / 150, to, y, Math.max(tall, 2));
  }
  if (chosen != null) {
    pen.strokeStyle = ink.text;
    pen.strokeRect(LAYOUT.left - 0.5, top(chosen) - 0.5, width - LAYOUT.left, tall + 1);
  }
  pen.restore();

  for (const refit of data.refits) {
    const [from, to] = [refit.start_s - data.start_s, refit.end_s - data.start_s];
    pen.globalAlpha = 0.22;
    const shown = box(partColour("weight_sync"), from, to, 0, bottom);
    pen.globalAlpha = 1;
    const label = `refit ${refit.version}, ${seconds(to - from)}`;
    if (shown > 1) text(ink.text, label, Math.min(Math.max(x(from), LAYOUT.left) + 4, width - pen.measureText(label).width - 4), 12);
  }
}
