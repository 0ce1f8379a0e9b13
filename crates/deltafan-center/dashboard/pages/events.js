/** The events of the whole center, or of one channel: who did what, and what the center decided. */
/** @import { CenterEvent, ChannelInfo } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { count } from "../format.js";
import { href, hrefWith } from "../route.js";
import { ago, badge, card, channelLink, muted, switcher } from "../widgets/basics.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";
import { channelHeader } from "./channel-frame.js";

const TROUBLE = [
  "rollout.paused",
  "rollout.rolled_back",
  "channel.diverged",
  "audit.drifted",
  "edges.unresponsive",
  "relay.lost",
];
const OF_CHANNELS = {
  All: undefined,
  Trouble: TROUBLE.join(),
  Versions: "version.*,message.*",
  Rollouts: "rollout.*",
};
const OF_THE_CENTER = { ...OF_CHANNELS, Relays: "relay.*,center.*" };

/** @param {Context} context @returns {Promise<View>} */
export async function eventsPage(context) {
  const body = [h("h1", {}, "Events"), await eventsCard(context, context.route.query.channel)];
  return { title: "Events", body, refreshMs: 3000 };
}

/** @param {Context} context @param {ChannelInfo} info @returns {Promise<View>} */
export async function channelEventsPage(context, info) {
  const body = [...channelHeader(context, info, "Events"), await eventsCard(context, info.channel)];
  return { title: `${info.channel} events`, body, refreshMs: 3000 };
}

/** @param {Context} context @param {string | undefined} channel */
async function eventsCard({ api, route, role }, channel) {
  const { type, before } = route.query;
  const query = { channel, type, before, newest_first: "true", limit: PAGE_ROWS };
  const { events, next, more } = await api.get("events", query);
  const sets = channel
    ? OF_CHANNELS
    : { ...OF_THE_CENTER, ...(role === "admin" && { Tokens: "token.*" }) };
  const choices = Object.entries(sets).map(([text, types]) => ({
    text,
    link: hrefWith(route, { type: types, before: null }),
    current: types === type,
  }));
  const rows = table(events, {
    key: ({ cursor }) => cursor,
    whenEmpty: more
      ? "None in this stretch. The next page looks further back."
      : "The center holds no such events.",
    columns: [
      ["When", ({ at }) => ago(at)],
      ["Type", (event) => badge(TROUBLE.includes(event.type) ? "failed" : "", event.type)],
      [
        "What",
        (event) => [
          h("span", { class: "said" }, event.text),
          event.count > 1 && muted(` (${count(event.count)} times)`),
        ],
        "wide",
      ],
      [channel ? "Version" : "Channel", (event) => subject(event, { withChannel: !channel })],
    ],
  });
  return card(
    "Newest first",
    switcher("Which events", "choices", choices),
    rows,
    pager(route, "before", more ? next : null),
  );
}

/** @param {CenterEvent} event @param {{ withChannel: boolean }} options */
function subject({ channel, version }, { withChannel }) {
  if (channel === null) return null;
  const link =
    version !== null && h("a", { href: href(["channels", channel], { version }) }, `v${version}`);
  return [withChannel && channelLink(channel), " ", link];
}
