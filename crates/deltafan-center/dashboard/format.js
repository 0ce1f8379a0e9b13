/** Numbers and times, for people. */

const integers = new Intl.NumberFormat("en");
/** The `Date` header is exact to a second, so a smaller difference is no sign of a wrong clock. */
const SKEW_TOLERANCE_MS = 5000;
let skewMs = 0;

/** Keeps "3 s ago" right when this computer's clock is wrong. @param {string | null} date */
export function noteCenterTime(date) {
  const differenceMs = Date.parse(date ?? "") - Date.now();
  skewMs = Math.abs(differenceMs) > SKEW_TOLERANCE_MS ? differenceMs : 0;
}

/** The present by the center's clock, as RFC 3339. */
export function centerTime() {
  return new Date(Date.now() + skewMs).toISOString();
}

/** @param {number} number */
export function count(number) {
  return integers.format(number);
}

/** @param {number} number @param {string} noun */
export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** Rounds down, so that 100% means every edge. @param {number | null} rate */
export function percent(rate) {
  return rate === null ? "–" : `${Math.floor(rate * 10 + 1e-9) / 10}%`;
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${short(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power] ?? ""}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${short(ms)} ms`;
  if (ms < 120_000) return `${short(ms / 1000)} s`;
  if (ms < 7_200_000) return `${short(ms / 60_000)} min`;
  if (ms < 172_800_000) return `${short(ms / 3_600_000)} h`;
  return `${short(ms / 86_400_000)} d`;
}

/** @param {string} time RFC 3339. */
export function age(time) {
  const seconds = Math.floor((Date.now() + skewMs - Date.parse(time)) / 1000);
  if (seconds < 2) return "just now";
  if (seconds < 60) return `${seconds} s ago`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  if (seconds < 172_800) return `${Math.floor(seconds / 3600)} h ago`;
  return `${Math.floor(seconds / 86_400)} d ago`;
}

/** @param {number} number */
function short(number) {
  return String(number < 10 ? Math.round(number * 10) / 10 : Math.round(number));
}
