/** How a set of edges stands with a version. */
/** @import { Counts, EdgeState } from "../api-types.js" */
import { h, svg } from "../dom.js";
import { count, percent } from "../format.js";

/** @type {EdgeState[]} */
export const STATES = ["acked", "failed", "pending", "held", "offline"];
/**
 * No segment is thinner than this share of the bar, so that one failure among 100,000 edges still
 * shows.
 */
const THINNEST_SHARE = 0.015;

/** @param {Partial<Record<EdgeState, number>>} counts */
export function bar(counts) {
  const present = STATES.map((state) => ({ state, edges: counts[state] ?? 0 })).filter(
    ({ edges }) => edges > 0,
  );
  const total = present.reduce((sum, { edges }) => sum + edges, 0);
  const label =
    present.map(({ state, edges }) => `${count(edges)} ${state}`).join(", ") || "no edges";
  let width = 0;
  const segments = [];
  for (const { state, edges } of present) {
    const x = width;
    width += Math.max(edges / total, THINNEST_SHARE);
    segments.push(svg("rect", { class: state, x, width: width - x, height: 1 }));
  }
  return svg(
    "svg",
    { class: "bar", viewBox: `0 0 ${width || 1} 1`, preserveAspectRatio: "none", role: "img" },
    svg("title", {}, label),
    segments,
  );
}

/** A bar with the ack rate beside it. @param {Counts} counts */
export function rateBar(counts) {
  const rate = h("span", {}, percent(counts.ack_rate));
  return h("span", { class: "rate" }, bar(counts), rate, leftNote(counts));
}

/**
 * Says how many edges have left the version's list. A bare "3 left" would read as "3 remaining".
 * @param {{ left: number }} counts
 */
export function leftNote({ left }) {
  return left > 0 && h("span", { class: "muted left" }, `${count(left)} left the list`);
}

/** The offline edges that count against the ack rate. @param {Counts} counts */
export function expectedAway({ expected, acked, failed, pending }) {
  return Math.max(0, expected - acked - failed - pending);
}

/** @param {EdgeState[]} states */
export function legend(states) {
  return h(
    "span",
    { class: "legend" },
    states.map((state) => h("span", { class: state }, state)),
  );
}

/**
 * A count of edges that links to their `list`. A zero is muted, and has no link.
 * @param {number} edges
 * @param {string} tone
 * @param {string} list
 */
export function countLink(edges, tone, list) {
  return edges > 0
    ? h("a", { class: `count ${tone}`, href: list }, count(edges))
    : h("span", { class: "muted" }, "0");
}
