/** The convergence curve: the share of edges that had answered, against the time since the publish. */
/** @import { Convergence } from "../api-types.js" */
import { h, svg } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { card, empty } from "./basics.js";

/** The round durations from which a linear axis picks the distance between its ticks. */
const TICKS_MS = [
  0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 6e4, 12e4, 3e5, 6e5,
  18e5, 36e5, 72e5, 216e5, 864e5, 6048e5, 2592e6,
];
const LOG_TICKS_MS = [1, 10, 100, 1e3, 1e4, 12e4, 12e5, 144e5, 1728e5];
/** When stragglers take this many times longer than the first edges, time is drawn logarithmically. */
const LOG_SPREAD = 50;

/** @param {Convergence} convergence @param {number} answered How many edges have answered, by the status. */
export function curveCard({ points, expected }, answered) {
  const last = points.at(-1);
  const edges = Math.max(expected, ...points.map(({ acked, failed }) => acked + failed));
  if (!last || edges === 0) {
    const words =
      answered === 0
        ? "No edge has answered for this version."
        : `${plural(answered, "edge")} answered, but the center has no curve of when. It keeps those of its newest versions, until it restarts.`;
    return card("Convergence", null, empty(words));
  }
  const milestones = [50, 95, 100].map((share) => {
    const point = points.find(({ acked }) => acked * 100 >= share * edges);
    return h(
      "span",
      {},
      `${share}% in `,
      h("strong", {}, point ? duration(point.elapsed_ms) : "–"),
    );
  });
  const half = points.find(({ acked, failed }) => 2 * (acked + failed) >= last.acked + last.failed);
  const axis = timeAxis(half?.elapsed_ms ?? 0, last.elapsed_ms);

  /** @param {"acked" | "failed"} answer */
  const series = (answer) => {
    const steps = points.map(
      (point) => `H${axis.place(point.elapsed_ms)}V${100 - (100 * point[answer]) / edges}`,
    );
    const line = `M0 100${steps.join("")}H100`;
    return svg(
      "g",
      { class: answer },
      svg("path", { class: "area", d: `${line}V100z` }),
      svg("path", { class: "line", d: line }),
    );
  };
  const summary = `${count(last.acked)} of ${count(edges)} edges acked within ${duration(last.elapsed_ms)}`;
  const chart = svg(
    "svg",
    { class: "curve", role: "img", "aria-label": summary },
    [0, 25, 50, 75, 100].flatMap((share) => {
      const y = `${100 - share}%`;
      return [
        svg("line", { x2: "100%", y1: y, y2: y }),
        svg("text", { x: -8, y, dy: 4, "text-anchor": "end" }, `${share}%`),
      ];
    }),
    axis.ticksMs.map((ms) =>
      svg(
        "text",
        { x: `${axis.place(ms)}%`, y: "100%", dy: 20, "text-anchor": "middle" },
        duration(ms),
      ),
    ),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      series("acked"),
      points.some(({ failed }) => failed > 0) && series("failed"),
    ),
  );
  return card("Convergence", milestones, h("div", { class: "plot" }, chart));
}

/**
 * @param {number} typicalMs @param {number} lastMs
 * @returns {{ place: (ms: number) => number, ticksMs: number[] }} `place` gives a percentage of the width.
 */
function timeAxis(typicalMs, lastMs) {
  const endMs = Math.max(lastMs, 1) * 1.1;
  if (lastMs > LOG_SPREAD * Math.max(typicalMs, 1)) {
    const scale = 100 / Math.log1p(endMs * 1.3);
    return {
      place: (ms) => scale * Math.log1p(ms),
      ticksMs: LOG_TICKS_MS.filter((ms) => ms <= endMs),
    };
  }
  const stepMs = TICKS_MS.find((ms) => ms * 6 >= endMs) ?? endMs;
  return {
    place: (ms) => (100 * ms) / endMs,
    ticksMs: Array.from({ length: Math.floor(endMs / stepMs) + 1 }, (_, index) => index * stepMs),
  };
}
