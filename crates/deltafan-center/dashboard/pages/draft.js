/** Reviewing a draft, and publishing it. */
/** @import { Change } from "../draft.js" */
/** @import { Context, View } from "../live.js" */
/** @import { ChannelInfo } from "../api-types.js" */
import { nullIf } from "../api.js";
import { h } from "../dom.js";
import { Draft, kindOf, sizeOf } from "../draft.js";
import { plural } from "../format.js";
import { href } from "../route.js";
import { fromBase64 } from "../text/bytes.js";
import { ago, button, card, empty, muted, notice } from "../widgets/basics.js";
import { confirm } from "../widgets/confirm.js";
import { keyDiff } from "../widgets/diff.js";
import { publishCard } from "../widgets/publish.js";
import { channelHeader, wrongKindView } from "./channel-frame.js";
import { totals } from "./diff.js";
import { findKey } from "./key.js";

const LARGEST_READ_UNASKED_BYTES = 1 << 20;
/** A deletion clears the channel's policy. */
const NO_POLICY = { rollout_policy: null, enforce_policy: false };

/** @param {Context} context @param {ChannelInfo} info @returns {Promise<View>} */
export async function draftPage(context, info) {
  const { channel } = info;
  const draft = Draft.of(info);
  const changes = context.canWrite ? draft.changes : [];
  // The channel may have been deleted, and then made again for messages, since the draft began.
  const takesKeys = info.kind === "state" || info.deleted === true;
  if (!takesKeys && changes.length === 0) return wrongKindView(context, info);
  const title = `${channel} draft`;
  const header = channelHeader(context, info, "Draft");
  if (changes.length === 0) {
    const keys = h("a", { href: href(["channels", channel, "keys"]) }, "keys");
    const body = [...header, card("Changes", null, empty("None yet. Start at the ", keys, "."))];
    return { title, body, refreshMs: null };
  }

  const discard = () =>
    confirm({
      title: `Discard the draft of ${channel}?`,
      consequence: `Its ${plural(changes.length, "change")} cannot be brought back.`,
      verb: "Discard",
      danger: true,
      act() {
        draft.clear();
        context.refresh();
      },
    });
  /** @param {string} kind */
  const counted = (kind) => changes.filter((change) => kindOf(change) === kind).length;
  const counts = {
    added: counted("added"),
    changed: counted("changed"),
    deleted: counted("deleted"),
  };
  const settings = await context.api.channel(channel, "/settings").catch(nullIf("not_found"));
  const isStale = draft.base !== info.version;
  const body = [
    ...header,
    !takesKeys &&
      notice("warn", "This channel now carries messages, so the draft cannot be published here."),
    takesKeys && isStale && (await staleCard(context, info)),
    !draft.outlastsReload &&
      notice(
        "info",
        info.secret
          ? "The draft of a secret channel is never stored, so a reload loses it."
          : "This draft is too large for the browser to store, so a reload loses it.",
      ),
    card(
      "Changes",
      [muted(totals(counts)), button("Discard the draft", discard)],
      changes.map((change) => changeDiff(context, info, change)),
    ),
    takesKeys && publishCard(context, { ...NO_POLICY, ...info, ...settings }, draft, { isStale }),
  ];
  return { title, body, refreshMs: null };
}

/** @param {Context} context @param {ChannelInfo} info @param {Change} change */
function changeDiff({ api, refresh }, info, change) {
  const { key, base64, version, was } = change;
  const { channel, secret } = info;
  const isOldErased = info.deleted === true || info.kind === "messages";
  const old_bytes = was && !isOldErased ? was.bytes : null;
  const new_bytes = sizeOf(change);
  const undo = () => {
    Draft.of(info).drop(key);
    refresh();
  };
  return keyDiff(
    { key, change: kindOf(change), old_bytes, new_bytes, text: null },
    {
      isSecret: secret,
      readsAtOnce:
        !secret && Math.max(old_bytes ?? 0, new_bytes ?? 0) <= LARGEST_READ_UNASKED_BYTES,
      read: async (side) =>
        side === "old" ? api.value(channel, key, version) : fromBase64(base64 ?? ""),
      actions: [
        h("a", { href: href(["channels", channel, "keys"], { key }) }, "Edit"),
        button("Undo", undo, "link"),
      ],
    },
  );
}

/**
 * Shows what was published since the draft began, and which keys both have changed.
 * @param {Context} context
 * @param {ChannelInfo} info
 */
async function staleCard({ api, refresh }, info) {
  const { channel, version } = info;
  const draft = Draft.of(info);
  const moved = await Promise.all(
    draft.changes.map(async (change) => ({
      ...change,
      version,
      was: await findKey(api, info, change.key, version),
    })),
  );
  const move = () => {
    for (const change of moved) draft.put(change);
    refresh();
  };
  const moveButton = button(`Move the draft onto version ${version}`, move, "primary");
  const kept = `Your draft began at version ${draft.base}, and is kept.`;
  if (info.deleted) {
    return card(
      "The channel was deleted meanwhile",
      null,
      notice("warn", `${kept} Publishing it would create the channel again, with only its keys.`),
      h("footer", {}, moveButton),
    );
  }

  const { versions } = await api.channel(channel, "/versions", { before: version + 1, limit: 1 });
  const clashes = moved.filter(({ key, was }) => was?.sha256 !== draft.changeOf(key)?.was?.sha256);
  const theirs = href(["channels", channel, "diff"], { from: draft.base, to: version });
  return card(
    "Someone has published meanwhile",
    h("a", { href: theirs }, "See what they changed"),
    notice(
      "warn",
      kept,
      h(
        "span",
        { class: "said" },
        versions.flatMap((newest) => [
          `Version ${version} is by ${newest.author}, `,
          ago(newest.published_at),
          newest.message === null ? "." : `: “${newest.message}”`,
        ]),
      ),
    ),
    clashes.length > 0 &&
      notice(
        "bad",
        "These keys have changed on both sides, and your values would replace theirs:",
        clashes.map(({ key }) => h("code", { class: "said" }, key)),
      ),
    h(
      "footer",
      {},
      clashes.length === 0 && muted("None of your keys has changed since."),
      moveButton,
    ),
  );
}
