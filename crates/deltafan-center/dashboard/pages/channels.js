/** Channels, with their ack rates. */
/** @import { ChannelInfo, PrefixStatus } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { bytes, count } from "../format.js";
import { href } from "../route.js";
import { rateBar, tally } from "../widgets/bar.js";
import { ago, badge, card, channelLink, filterBox, switcher } from "../widgets/basics.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";

/** @param {Context} context @returns {Promise<View>} */
export async function channelsPage({ api, route }) {
  const { prefix, after, show } = route.query;
  const query = { prefix, after, limit: PAGE_ROWS };
  const list = await (show === "lagging"
    ? api.get("status", { ...query, with_edges: "true" })
    : api.get("channels", query));
  const controls = [
    switcher("Which channels", "choices", [
      { text: "All", link: href(["channels"], { prefix }), current: show !== "lagging" },
      {
        text: "Not converged",
        link: href(["channels"], { prefix, show: "lagging" }),
        current: show === "lagging",
      },
    ]),
    filterBox(route, "prefix", "Name starts with"),
  ];
  const rows = "lagging" in list ? laggingTable(list.lagging) : channelTable(list.channels);
  const body = [
    h("h1", {}, "Channels"),
    card("By name", controls, rows, pager(route, "after", list.next)),
  ];
  return { title: "Channels", body, refreshMs: 2000 };
}

/** @param {ChannelInfo[]} channels */
export function channelTable(channels) {
  return table(channels, {
    key: ({ channel }) => channel,
    whenEmpty: [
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
      ["Size", (info) => bytes(info.bytes), "number"],
      ["Edges", ({ counts }) => count(counts.total), "number"],
      ["Failed", ({ counts }) => tally(counts.failed, "bad"), "number"],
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
      ["Pending", ({ pending }) => tally(pending, "warn"), "number"],
      ["Offline", ({ offline }) => tally(offline, ""), "number"],
      ["Failed", ({ failed }) => tally(failed, "bad"), "number"],
      ["Ack rate", rateBar, "gauge"],
    ],
  });
}

/** @param {ChannelInfo} info */
export function channelBadges({ kind, diverged, rollout, public: isPublic }) {
  return [
    diverged && badge("diverged"),
    rollout === "running" && badge(rollout, "rolling out"),
    rollout === "paused" && badge(rollout, "rollout paused"),
    kind === "messages" && badge(kind),
    isPublic && badge("public"),
  ];
}
