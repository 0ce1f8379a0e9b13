/** What all pages of a channel share: its name, its newest version and the tabs. */
/** @import { ChannelInfo } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { nullIf, Refusal } from "../api.js";
import { h } from "../dom.js";
import { Draft } from "../draft.js";
import { bytes, plural } from "../format.js";
import { href } from "../route.js";
import { rateBar } from "../widgets/bar.js";
import { ago, badge, card, muted, notice, shortDigest, switcher } from "../widgets/basics.js";
import { table } from "../widgets/table.js";
import { channelBadges } from "./channels.js";

/** @typedef {"Overview" | "Keys" | "Draft" | "Messages" | "Edges" | "History" | "Events"} Tab */

/**
 * @param {Context} context @param {string} channel
 * @param {(context: Context, info: ChannelInfo) => Promise<View>} page
 */
export async function withChannel(context, channel, page) {
  const info = await context.api.channel(channel, "").catch(nullIf("not_found"));
  return info ? page(context, info) : deletedView(context, channel);
}

/** @param {ChannelInfo} info */
export function draftOf({ channel, secret }) {
  return Draft.of(channel, secret);
}

/** @param {Context} context @param {ChannelInfo} info @param {Tab} tab @param {number} [shownVersion] */
export function channelHeader({ canWrite }, info, tab, shownVersion = info.version) {
  const { channel, version, digest } = info;
  const isState = info.kind === "state";
  const hasDraft = isState && canWrite && (tab === "Draft" || draftOf(info).changes.length > 0);
  const names = [
    "Overview",
    isState && canWrite && "Keys",
    hasDraft && "Draft",
    !isState && "Messages",
    "Edges",
    "History",
    "Events",
  ].filter((name) => name !== false);
  const tabs = names.map((text) => ({
    text,
    link: href(["channels", channel, ...(text === "Overview" ? [] : [text.toLowerCase()])]),
    current: text === tab,
  }));
  return [
    h(
      "header",
      { class: "title" },
      h("h1", {}, channel),
      channelBadges(info),
      muted(
        h("strong", {}, `v${version}`),
        " · published ",
        ago(info.published_at),
        isState && ` · ${plural(info.keys, "key")}`,
        isState && info.bytes !== null && ` · ${bytes(info.bytes)}`,
        isState && digest !== null && [" · ", shortDigest(digest)],
      ),
    ),
    switcher("This channel", "tabs", tabs),
    info.diverged &&
      notice(
        "bad",
        "The fleet holds a version that this center lacks, so publishes are refused. Choose whose content survives:",
        h("code", {}, `deltafan recover ${channel} --keep fleet|center`),
      ),
    shownVersion < version &&
      notice(
        "info",
        `These are the figures of version ${shownVersion}.`,
        h("a", { href: href(["channels", channel]) }, "Follow the newest"),
      ),
  ];
}

/** For a page that only the other kind of channel has. @param {Context} context @param {ChannelInfo} info @returns {View} */
export function wrongKindView(context, info) {
  const words =
    info.kind === "messages"
      ? "This channel carries messages, so it has no keys to show or compare."
      : "This channel holds keys, and carries no messages.";
  const body = [...channelHeader(context, info, "Overview"), notice("info", words)];
  return { title: info.channel, body, refreshMs: null };
}

/** A deleted channel still has a status, for its last version. @param {Context} context @param {string} channel @returns {Promise<View>} */
async function deletedView({ api }, channel) {
  const status = await api.channel(channel, "/status");
  if (await api.channel(channel, "").catch(nullIf("not_found"))) {
    throw new Refusal(503, "The channel was published as this page was read.");
  }
  const body = [
    h("header", { class: "title" }, h("h1", {}, channel), badge("deleted"), h("span")),
    notice(
      "info",
      `This channel was deleted, as version ${status.version}, and its values were erased. A publish would create it again.`,
    ),
    card(
      "Edges that have applied the deletion",
      null,
      table(status.regions, {
        key: ({ region }) => region,
        whenEmpty: "No edge follows this channel.",
        columns: [
          ["Region", ({ region }) => region],
          ["Edges", ({ total }) => plural(total, "edge"), "number"],
          ["Ack rate", rateBar, "wide"],
        ],
      }),
    ),
  ];
  return { title: channel, body, refreshMs: 2000 };
}
