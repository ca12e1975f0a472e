// A chart with a column for each step or version. All of them fit, however many there are.

import { canShow } from "viewer/api.js";
import { h } from "viewer/dom.js";
import { href, route } from "viewer/route.js";

const LETTER_PX = 7.5;

// A round distance between ticks, for about `count` of them.
export function tickGap(length, count) {
  const unit = 10 ** Math.floor(Math.log10(length / count));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor >= length / count);
}

// A column is {label, to: [view, argument, scope], title, chosen, parts: [[colour, value]]}.
export function columnChart(key, columns, format, widthPx = Math.min(innerWidth, 1480) - 160) {
  const total = ({ parts }) => parts.reduce((sum, [, value]) => sum + value, 0);
  const tallest = columns.reduce((most, column) => Math.max(most, total(column)), 0) || 1;
  const unit = format.unitFor?.(tallest) ?? 1;
  const gap = unit * tickGap(tallest / unit, 4);
  const ticks = Array.from({ length: Math.ceil(tallest / gap - 1e-9) + 1 }, (_, number) => number * gap);
  const top = ticks.at(-1);
  const letters = columns.reduce((most, { label }) => Math.max(most, `${label}`.length), 0);
  const every = Math.ceil(tickGap(((letters + 1) * LETTER_PX * columns.length) / widthPx, 1));
  const column = ({ label, to: [name, argument, scope = route().scope], title, chosen, parts }, number) => {
    let reached = 0;
    const bands = parts.map(([fill, value]) => `${fill ?? "var(--faint)"} ${reached}% ${(reached += (100 * value) / top)}%`);
    const style = { backgroundImage: `linear-gradient(to top, ${[...bands, `transparent ${reached}% 100%`]})` };
    const address = canShow(name, scope, argument) && href(name, argument, scope);
    return h("a", { href: address, title, "aria-label": title, class: chosen && "chosen", style }, number % every === 0 && h("span", null, label));
  };
  const tick = (value) => h("div.tick", { style: { bottom: `${(100 * value) / top}%` } }, h("span", null, format(value, top)));
  return h("div.plot", { "data-key": key },
    ticks.map(tick),
    h("div.columns", { class: widthPx / columns.length > 6 && "apart", "data-arrows": "", role: "group", "aria-label": "The arrow keys move along the columns" }, columns.map(column)));
}
