/** Channels, with their ack rates. */
/** @import { ChannelInfo, PrefixStatus } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { bytes } from "../format.js";
import { href } from "../route.js";
import { countLink, rateBar } from "../widgets/bar.js";
import {
  ago,
  badge,
  card,
  channelLink,
  filterBox,
  narrowingNotice,
  switcher,
} from "../widgets/basics.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";

export const WORST_FIRST = { with_edges: "true", worst_first: "true" };

/** @param {Context} context @returns {Promise<View>} */
export async function channelsPage({ api, route }) {
  const { prefix, search, after, show } = route.query;
  // The worst-first order keeps changing, so the API cannot continue after a given channel. A later
  // page therefore asks for the pages before it too.
  const page = Math.max(1, Math.floor(Number(route.query.page)) || 1);
  const list = await (show === "lagging"
    ? api.get("status", { prefix, search, ...WORST_FIRST, limit: page * PAGE_ROWS })
    : api.get("channels", {
        prefix,
        search,
        after,
        rolling_out: show === "rollouts" ? "true" : null,
        limit: PAGE_ROWS,
      }));
  const choices = Object.entries({
    All: undefined,
    "Not converged": "lagging",
    "Rolling out": "rollouts",
  });
  const controls = [
    switcher(
      "Which channels",
      "choices",
      choices.map(([text, choice]) => ({
        text,
        link: href(["channels"], { prefix, search, show: choice }),
        current: choice === show,
      })),
    ),
    filterBox(route, "search", "Name contains"),
  ];
  const whenEmpty = (search ?? prefix ?? show) ? "No channel matches." : undefined;
  const body = [
    h("h1", {}, "Channels"),
    narrowingNotice(route, ["prefix"]),
    "lagging" in list
      ? card(
          "Worst first",
          controls,
          laggingTable(list.lagging.slice((page - 1) * PAGE_ROWS)),
          pager(route, "page", list.next === null ? null : page + 1),
        )
      : card(
          "By name",
          controls,
          channelTable(list.channels, whenEmpty),
          pager(route, "after", list.next),
        ),
  ];
  return { title: "Channels", body, refreshMs: 2000 };
}

/** @param {string} channel @param {string} [state] */
function edgesOf(channel, state) {
  return href(["channels", channel, "edges"], { state });
}

/** @param {ChannelInfo[]} channels @param {string} [whenEmpty] */
export function channelTable(channels, whenEmpty) {
  return table(channels, {
    key: ({ channel }) => channel,
    whenEmpty: whenEmpty ?? [
      "No channels here. A first publish makes one: ",
      h("code", {}, "deltafan put CHANNEL KEY VALUE"),
    ],
    columns: [
      [
        "Channel",
        (info) => h("span", { class: "inline" }, channelLink(info.channel), channelBadges(info)),
        "wide",
      ],
      ["Version", ({ version }) => `v${version}`, "number"],
      ["Published", (info) => ago(info.published_at), "number"],
      channels.some((info) => info.bytes !== null) && [
        "Size",
        (info) => bytes(info.bytes ?? 0),
        "number",
      ],
      ["Edges", ({ channel, counts }) => countLink(counts.total, "", edgesOf(channel)), "number"],
      [
        "Offline",
        ({ channel, counts }) => countLink(counts.offline, "", edgesOf(channel, "offline")),
        "number",
      ],
      [
        "Failed",
        ({ channel, counts }) => countLink(counts.failed, "bad", edgesOf(channel, "failed")),
        "number",
      ],
      ["Ack rate", ({ counts }) => rateBar(counts), "gauge"],
    ],
  });
}

/** @param {PrefixStatus["lagging"]} channels */
export function laggingTable(channels) {
  return table(channels, {
    key: ({ channel }) => channel,
    whenEmpty: "No channel here is waiting for an edge.",
    columns: [
      ["Channel", ({ channel }) => channelLink(channel), "wide"],
      ["Version", ({ version }) => `v${version}`, "number"],
      [
        "Pending",
        (row) => countLink(row.pending, "warn", edgesOf(row.channel, "pending")),
        "number",
      ],
      ["Offline", (row) => countLink(row.offline, "", edgesOf(row.channel, "offline")), "number"],
      ["Failed", (row) => countLink(row.failed, "bad", edgesOf(row.channel, "failed")), "number"],
      ["Ack rate", rateBar, "gauge"],
    ],
  });
}

/** @param {ChannelInfo} info */
export function channelBadges(info) {
  const { kind, deleted, diverged, locked, rollout, secret, public: isPublic } = info;
  return [
    deleted && badge("deleted"),
    diverged && badge("diverged"),
    locked && badge("locked"),
    rollout === "running" && badge(rollout, "rolling out"),
    rollout === "paused" && badge(rollout, "rollout paused"),
    kind === "messages" && badge(kind),
    isPublic && badge("public"),
    secret && badge("secret"),
  ];
}
