/** Numbers and times, for people. */

const SECOND_MS = 1000;
const MINUTE_MS = 60 * SECOND_MS;
const HOUR_MS = 60 * MINUTE_MS;
const DAY_MS = 24 * HOUR_MS;
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB"];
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
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${short(size / 1024 ** power)} ${BYTE_UNITS[power] ?? ""}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < SECOND_MS) return `${short(ms)} ms`;
  if (ms < 2 * MINUTE_MS) return `${short(ms / SECOND_MS)} s`;
  if (ms < 2 * HOUR_MS) return `${short(ms / MINUTE_MS)} min`;
  if (ms < 2 * DAY_MS) return `${short(ms / HOUR_MS)} h`;
  return `${short(ms / DAY_MS)} d`;
}

/** @param {string} time RFC 3339. */
export function age(time) {
  const ms = Date.now() + skewMs - Date.parse(time);
  if (ms < 2 * SECOND_MS) return "just now";
  if (ms < MINUTE_MS) return `${Math.floor(ms / SECOND_MS)} s ago`;
  if (ms < HOUR_MS) return `${Math.floor(ms / MINUTE_MS)} min ago`;
  if (ms < 2 * DAY_MS) return `${Math.floor(ms / HOUR_MS)} h ago`;
  return `${Math.floor(ms / DAY_MS)} d ago`;
}

/** Keeps one decimal below 10, and none above. @param {number} number */
function short(number) {
  return String(number < 10 ? Math.round(number * 10) / 10 : Math.round(number));
}
