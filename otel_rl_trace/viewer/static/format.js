// Numbers as people read them.

const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const seconds = orDash((value) => {
  const size = Math.abs(value);
  if (size < 0.001) return size ? `${(value * 1e6).toFixed(0)} µs` : "0";
  if (size < 0.9995) return `${(value * 1e3).toFixed(size < 0.00995 ? 1 : 0)} ms`;
  if (size < 120) return `${value.toFixed(size < 9.995 ? 2 : 1)} s`;
  return size < 7200 ? `${(value / 60).toFixed(1)} min` : `${(value / 3600).toFixed(1)} h`;
});
export const whole = orDash((value) => Math.round(value).toLocaleString("en"));
export const times = orDash((ratio) => `${ratio < 100 ? ratio.toFixed(1) : whole(ratio)}×`);
export const percent = orDash((share) => (share > 0 && share < 0.005 ? "<1%" : `${(share * 100).toFixed(0)}%`));
export const rate = orDash((value) => value.toFixed(2));

export const figure = orDash((value) => {
  const size = Math.abs(value);
  if (size >= 1e6 || (size < 1e-3 && size > 0)) return value.toExponential(1);
  return size >= 100 ? whole(value) : `${+value.toPrecision(3)}`;
});
export const bytes = orDash((value) => (value && value < 1e9 ? `${figure(value / 1e6)} MB` : `${figure(value / 1e9)} GB`));

// The ticks of one axis share a unit, which its `top` decides.
const timeUnit = (top) => [[7200, 3600, "h"], [300, 60, "min"], [1, 1, "s"], [0, 1e-3, "ms"]].find(([from]) => top >= from);
export const timeTick = (value, top) => (value ? `${figure(value / timeUnit(top)[1])} ${timeUnit(top)[2]}` : "0");
timeTick.unitFor = (top) => timeUnit(top)[1];

// A moment in the reader's time zone. On an axis of `length_s`, only as fine as that needs; elsewhere with its day, if that is not today.
export function clock(at_s, length_s = 0, withDay = length_s ? length_s > 86_400 : new Date(at_s * 1000).toDateString() !== new Date().toDateString()) {
  return new Date(at_s * 1000).toLocaleString("en-GB", {
    ...(withDay && { day: "numeric", month: "short" }), hour: "2-digit", minute: "2-digit",
    ...(length_s < 480 && { second: "2-digit" }), ...(length_s > 0 && length_s < 5 && { fractionalSecondDigits: 3 }),
  });
}

// One that has no task goes by its uid.
export const rolloutName = (id) => id.replace(/^unknown:(?=.)/, "");

export function processName({ actor, host, pid, process_rank: rank }, unknown = "–") {
  const who = [rank != null && `rank ${rank}`, actor].filter(Boolean).join(", ");
  const where = [host, pid != null && `pid ${pid}`].filter(Boolean).join(", ");
  return (who && where ? `${who} (${where})` : who || where) || unknown;
}
