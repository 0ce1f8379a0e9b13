/** The edges of one channel, and what those that lag have in common. */
/** @import { ChannelInfo, LagGroup, Why } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
/** @import { Route } from "../route.js" */
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { hrefWith } from "../route.js";
import { countLink, leftNote, STATES } from "../widgets/bar.js";
import {
  ago,
  badge,
  card,
  edgeCell,
  edgeLink,
  labelList,
  muted,
  narrowingNotice,
  stateName,
  switcher,
} from "../widgets/basics.js";
import { failuresCard } from "../widgets/reasons.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";
import { channelHeader } from "./channel-frame.js";

const SHOWN_GROUPS = 6;

/** @param {Context} context @param {ChannelInfo} info @returns {Promise<View>} */
export async function channelEdgesPage(context, info) {
  const { api, route } = context;
  const { state, region, label, after } = route.query;
  const { channel } = info;
  // Naming the version keeps the counts and the list in step on a channel that changes.
  const version = route.query.version ?? info.version;
  const [status, why, { edges, next }] = await Promise.all([
    api.channel(channel, "/status", { version, label }),
    api.channel(channel, "/why", { version, label }),
    api.channel(channel, "/edges", { state, region, label, version, after, limit: PAGE_ROWS }),
  ]);
  const counts = region ? status.regions.find((each) => each.region === region) : status;
  const choices = [undefined, ...STATES].map((choice) => ({
    text: `${choice ?? "all"} ${count(counts?.[choice ?? "total"] ?? 0)}`,
    link: hrefWith(route, { state: choice, after: null }),
    current: choice === state,
  }));
  // A version's failures stay on record after the edges themselves are forgotten.
  const isWholeList = !after && !region && next === null;
  const forgotten = state === "failed" && isWholeList ? status.failed - edges.length : 0;
  const rows = table(edges, {
    key: ({ edge }) => edge,
    whenEmpty: state
      ? `No edge that the center remembers is ${state}.`
      : "No edge follows this channel.",
    columns: [
      ["Edge", edgeCell],
      ["State", (row) => badge(row.state, stateName(row, row.state))],
      ["Applied", (row) => (row.applied_version > 0 ? `v${row.applied_version}` : muted("none"))],
      ["Region", (row) => row.region],
      ["Labels", (row) => labelList(row.labels)],
      ["Reason or result", (row) => h("span", { class: "said" }, row.reason ?? row.result), "wide"],
      ["Last ack", (row) => ago(row.acked_at), "number"],
    ],
  });
  const body = [
    ...channelHeader(context, info, "Edges", status.version),
    narrowingNotice(route, ["region", "label"]),
    forgotten > 0 &&
      status.version < info.version &&
      failuresCard(
        "Failures",
        status.reasons,
        muted(`The center has since forgotten ${plural(forgotten, "edge")} of these`),
      ),
    why.lagging > 0 && whyCard(route, why),
    card(
      "Edges",
      [counts && leftNote(counts), switcher("State", "choices", choices)],
      rows,
      pager(route, "after", next),
    ),
  ];
  return { title: `${channel} edges`, body, refreshMs: 3000 };
}

/** @param {Route} route @param {Why} why */
function whyCard(route, why) {
  /** @param {LagGroup} group */
  const nameCell = ({ name, count: edges, examples }) => [
    h("div", { class: "said" }, name),
    h(
      "span",
      { class: "inline examples" },
      examples.map(edgeLink),
      edges > examples.length && muted(`and ${count(edges - examples.length)} more`),
    ),
  ];
  /** @param {string} title @param {LagGroup[]} groups @param {string} [parameter] The query parameter that narrows the list to one group. */
  const groupTable = (title, groups, parameter) =>
    table(groups.slice(0, SHOWN_GROUPS), {
      key: ({ name, state }) => `${state} ${name}`,
      whenEmpty: `They have no ${title.toLowerCase()}.`,
      columns: [
        [title, nameCell, "wide"],
        ["State", ({ state }) => badge(state)],
        [
          "Edges",
          ({ name, state, count: edges }) =>
            countLink(
              edges,
              "",
              hrefWith(route, { state, after: null, ...(parameter && { [parameter]: name }) }),
            ),
          "number",
        ],
      ],
    });
  return card(
    "Why edges lag",
    muted(`${plural(why.lagging, "edge")} without this version; largest groups first`),
    h(
      "div",
      { class: "groups" },
      groupTable("Reason", why.by_reason),
      groupTable("Relay", why.by_relay),
      groupTable("Label", why.by_label, "label"),
    ),
  );
}
