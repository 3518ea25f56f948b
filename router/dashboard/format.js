// Numbers and times as the page writes them.

export const whole = (number) => Math.round(number).toLocaleString("en");
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function size(bytes) {
  return bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds / 60)} min`;
}

// The time of day, after the date unless that is today's.
export function moment(time) {
  const date = new Date(time);
  const day = date.toLocaleDateString([], { month: "short", day: "numeric" });
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : `${day}, ${date.toLocaleTimeString()}`;
}

// The router's causes and verdicts are clauses, with no capital and no full stop.
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");
