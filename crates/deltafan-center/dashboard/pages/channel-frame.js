/** What all pages of a channel share: its name, its newest version and the tabs. */
/** @import { Api } from "../api.js" */
/** @import { ChannelInfo } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { nullIf, Refusal } from "../api.js";
import { h } from "../dom.js";
import { Draft } from "../draft.js";
import { bytes, plural } from "../format.js";
import { href } from "../route.js";
import { ago, card, empty, muted, notice, shortDigest, switcher } from "../widgets/basics.js";
import { channelBadges } from "./channels.js";

/** @typedef {"Overview" | "Keys" | "Draft" | "Messages" | "Edges" | "History" | "Events"} Tab */

/**
 * @param {Context} context @param {string} channel
 * @param {(context: Context, info: ChannelInfo) => Promise<View>} page
 */
export async function withChannel(context, channel, page) {
  const info = await context.api.channel(channel, "").catch(nullIf("not_found"));
  return page(context, info ?? (await deletedInfo(context.api, channel)));
}

/** @param {Context} context @param {ChannelInfo} info @param {Tab} tab @param {number} [shownVersion] */
export function channelHeader({ canWrite }, info, tab, shownVersion = info.version) {
  const { channel, version, deleted } = info;
  const isState = info.kind === "state";
  const hasDraft = canWrite && (tab === "Draft" || Draft.of(info).changes.length > 0);
  const names = [
    "Overview",
    isState && canWrite && !deleted && "Keys",
    hasDraft && "Draft",
    !isState && "Messages",
    "Edges",
    !deleted && "History",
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
      muted(h("strong", {}, `v${version}`), ...(deleted ? [] : facts(info))),
    ),
    switcher("This channel", "tabs", tabs),
    deleted &&
      notice(
        "info",
        `This channel was deleted, as version ${version}, and its values were erased. A publish would create it again.`,
      ),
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

/** @param {ChannelInfo} info */
function facts(info) {
  const isState = info.kind === "state";
  return [
    " · published ",
    ago(info.published_at),
    isState && ` · ${plural(info.keys, "key")}`,
    isState && info.bytes !== null && ` · ${bytes(info.bytes)}`,
    isState && info.digest !== null && [" · ", shortDigest(info.digest)],
  ];
}

/**
 * The view in place of a page that only the other kind of channel has.
 * @param {Context} context
 * @param {ChannelInfo} info
 * @returns {View}
 */
export function wrongKindView(context, info) {
  const words =
    info.kind === "messages"
      ? "This channel carries messages, so it has no keys to show or compare."
      : "This channel holds keys, and carries no messages.";
  const body = [...channelHeader(context, info, "Overview"), notice("info", words)];
  return { title: info.channel, body, refreshMs: null };
}

/**
 * The view in place of a page about content that the channel's deletion erased.
 * @param {Context} context
 * @param {ChannelInfo} info
 * @returns {View}
 */
export function erasedView(context, info) {
  const overview = h("a", { href: href(["channels", info.channel]) }, "how its edges stand");
  const body = [
    ...channelHeader(context, info, "History"),
    card("Keys and history", null, empty("These were erased. See ", overview, ".")),
  ];
  return { title: info.channel, body, refreshMs: 2000 };
}

/**
 * A deleted channel has no record, but still has a status, edges, events and results. This stands
 * in for the record, so that the ordinary pages show those.
 * @param {Api} api @param {string} channel @returns {Promise<ChannelInfo>}
 */
async function deletedInfo(api, channel) {
  const status = await api.channel(channel, "/status");
  const [settings, hadMessages] = await Promise.all([
    api.channel(channel, "/settings").catch(nullIf("not_found")),
    hasResults(api, channel),
  ]);
  const createdMeanwhile = await api.channel(channel, "").catch(nullIf("not_found"));
  return (
    createdMeanwhile ?? {
      channel,
      deleted: true,
      version: status.version,
      kind: hadMessages ? "messages" : "state",
      secret: settings?.secret ?? false,
      counts: status,
      digest: null,
      keys: 0,
      bytes: null,
      published_at: "",
      public: false,
      diverged: false,
      locked: false,
      rollout: null,
    }
  );
}

/** Whether a deleted channel carried messages. @param {Api} api @param {string} channel */
async function hasResults(api, channel) {
  try {
    await api.results(channel, 1, { limit: 1 });
    return true;
  } catch (thrown) {
    if (!(thrown instanceof Refusal) || thrown.isOutage) throw thrown;
    // The first message may be too old to have results, while later ones have them.
    return thrown.code === "version_gone";
  }
}
