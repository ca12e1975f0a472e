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
export const percent = orDash((share) => `${(share * 100).toFixed(0)}%`);
export const rate = orDash((value) => value.toFixed(2));

export function processName({ actor, host, pid, process_rank: rank }) {
  const who = [rank != null && `rank ${rank}`, actor].filter(Boolean).join(", ");
  const where = [host, pid != null && `pid ${pid}`].filter(Boolean).join(", ");
  return (who && where ? `${who} (${where})` : who || where) || "–";
}
