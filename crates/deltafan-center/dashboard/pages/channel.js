/** One channel: how far a version has got, and what came before it. */
/** @import { ChannelInfo, Status } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { count, percent, plural } from "../format.js";
import { href } from "../route.js";
import { countLink, expectedAway, legend, rateBar, STATES } from "../widgets/bar.js";
import { badge, card, edgeLink, figures, muted, notice } from "../widgets/basics.js";
import { curveCard } from "../widgets/curve.js";
import { failuresCard } from "../widgets/reasons.js";
import { rolloutCard } from "../widgets/rollout.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";
import { versionTable } from "../widgets/versions.js";
import { channelHeader, erasedView } from "./channel-frame.js";
import { compareForm } from "./diff.js";
import { OUTCOMES } from "./messages.js";

const RECENT_VERSIONS = 5;

/** @param {Context} context @param {ChannelInfo} info @returns {Promise<View>} */
export async function channelPage(context, info) {
  const { api, route } = context;
  const { channel } = info;
  // Naming the version keeps the cards in step on a channel that changes between two calls.
  const version = route.query.version ?? info.version;
  const [status, convergence, history, rollout] = await Promise.all([
    api.channel(channel, "/status", { version }),
    api.channel(channel, "/convergence", { version }),
    !info.deleted && api.channel(channel, "/versions", { limit: RECENT_VERSIONS }),
    info.rollout && api.channel(channel, "/rollout"),
  ]);
  /** @param {string} [state] @param {string} [region] */
  const edgesIn = (state, region) =>
    href(["channels", channel, "edges"], { state, region, version: route.query.version });
  const body = [
    ...channelHeader(context, info, "Overview", status.version),
    statusFigures(status, edgesIn),
    expectedAway(status) > 0 && awayNotice(status, await absentEdges(context, channel, status)),
    messageCard(channel, status),
    rollout &&
      [rollout.version, rollout.rollback_version].includes(status.version) &&
      rolloutCard(context, rollout),
    // After a rollback the page shows the healthy version, but the reader most wants to know why
    // the other one failed.
    rollout?.rollback_version === status.version &&
      rollout.reasons.length > 0 &&
      failuresCard(`Failures of version ${rollout.version}`, rollout.reasons),
    h(
      "div",
      { class: "columns", "data-key": "charts" },
      curveCard(convergence, status.acked + status.failed),
      regionCard(status, edgesIn),
    ),
    status.reasons.length > 0 &&
      failuresCard(
        "Failures",
        status.reasons,
        h("a", { href: edgesIn("failed") }, "List failed edges"),
      ),
    history &&
      card(
        "Recent versions",
        h("a", { href: href(["channels", channel, "history"]) }, "Whole history"),
        versionTable(context, info, history.versions),
      ),
  ];
  return { title: channel, body, refreshMs: 1000 };
}

/** @param {Context} context @param {ChannelInfo} info @returns {Promise<View>} */
export async function historyPage(context, info) {
  if (info.deleted) return erasedView(context, info);
  const { api, route } = context;
  const { channel } = info;
  const query = { before: route.query.before, limit: PAGE_ROWS };
  const { versions, next } = await api.channel(channel, "/versions", query);
  const body = [
    ...channelHeader(context, info, "History"),
    info.kind === "state" && compareForm(channel),
    card("Versions", null, versionTable(context, info, versions), pager(route, "before", next)),
  ];
  return { title: `${channel} history`, body, refreshMs: 2000 };
}

/** @param {Status} status @param {(state: string) => string} edgesIn */
function statusFigures(status, edgesIn) {
  const applied = status.received ? `${count(status.received)} only received it` : "applied it";
  const notes = {
    acked: status.outcomes ? "ran the message" : applied,
    failed: status.outcomes ? "did not run it, or are stuck" : "rejected it or gave up",
    pending: status.rolled_back ? "did not answer" : "yet to answer",
    held: "not meant to have it",
    offline: `${count(expectedAway(status))} of them expected`,
  };
  return figures([
    {
      label: "Ack rate",
      value: percent(status.ack_rate),
      note: `of ${count(status.expected)} expected${status.rolled_back ? "; rolled back" : ""}`,
    },
    ...STATES.map((state) => ({
      label: state.charAt(0).toUpperCase() + state.slice(1),
      value: count(status[state]),
      note: notes[state],
      tone: state === "failed" && status.failed > 0 ? /** @type {const} */ ("bad") : undefined,
      link: status[state] > 0 ? edgesIn(state) : undefined,
    })),
    ...(status.left > 0
      ? [{ label: "Left", value: count(status.left), note: "are gone, and not counted" }]
      : []),
  ]);
}

/**
 * The API names the edges that are away only after a wait. So this asks for a wait that times out
 * at once.
 * @param {Context} context @param {string} channel @param {Status} status
 */
function absentEdges({ api }, channel, { version }) {
  return api.channel(channel, "/status", { version, wait: 100, timeout: 0 }).then(
    ({ absent }) => absent ?? [],
    // The center refuses if it has too many waits. The page must still show its figures then.
    () => [],
  );
}

/** @param {Status} status @param {string[]} absent */
function awayNotice(status, absent) {
  const away = expectedAway(status);
  return notice(
    "warn",
    `${plural(away, "expected edge")} ${away === 1 ? "is" : "are"} away:`,
    absent.map(edgeLink),
    away > absent.length && muted(`and ${count(away - absent.length)} more`),
    h("span", {}, "Start those that should run. For those that are gone for good:"),
    h("code", {}, "deltafan forget EDGE…"),
  );
}

/** @param {string} channel @param {Status} status */
function messageCard(channel, { number, outcomes }) {
  if (number === undefined || outcomes === undefined) return null;
  const shown = OUTCOMES.filter((outcome) => outcome === "ran" || outcomes[outcome] > 0);
  return card(
    `Message ${number}`,
    h("a", { href: href(["channels", channel, "messages", String(number)]) }, "Each edge's result"),
    h(
      "p",
      { class: "inline outcomes" },
      shown.map((outcome) => badge(outcome, `${count(outcomes[outcome])} ${outcome}`)),
    ),
  );
}

/** @param {Status} status @param {(state?: string, region?: string) => string} edgesIn */
function regionCard(status, edgesIn) {
  return card(
    "Regions",
    legend(STATES.filter((state) => status[state] > 0)),
    table(status.regions, {
      key: ({ region }) => region,
      whenEmpty: "No edges to count for this version.",
      columns: [
        ["Region", ({ region }) => region],
        [
          "Edges",
          ({ region, total }) => countLink(total, "", edgesIn(undefined, region)),
          "number",
        ],
        ["Ack rate", rateBar, "wide"],
      ],
    }),
  );
}
