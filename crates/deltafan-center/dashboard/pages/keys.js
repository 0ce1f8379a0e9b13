/** A channel's keys, with what the draft does to them. */
/** @import { Context, View } from "../live.js" */
/** @import { ChannelInfo } from "../api-types.js" */
import { h } from "../dom.js";
import { Draft, kindOf, sizeOf } from "../draft.js";
import { bytes, plural } from "../format.js";
import { href, hrefWith } from "../route.js";
import { badge, button, card, filterBox, notice } from "../widgets/basics.js";
import { confirm } from "../widgets/confirm.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";
import { channelHeader, erasedView, wrongKindView } from "./channel-frame.js";
import { findKey, keyPage } from "./key.js";

/** @param {Context} context @param {ChannelInfo} info @returns {Promise<View>} */
export async function keysPage(context, info) {
  if (info.kind === "messages" && !info.deleted) return wrongKindView(context, info);
  const { api, route } = context;
  const { key, search, after } = route.query;
  if (key) return keyPage(context, info, key);
  if (info.deleted) return erasedView(context, info);

  const { channel } = info;
  const query = { version: route.query.version, search, after, limit: PAGE_ROWS };
  const { version, keys, next } = await api.channel(channel, "/keys", query);
  const changes = route.query.version ? [] : Draft.of(info).changes;
  // The keys that only the draft has are listed at the top of the first page.
  const added = changes
    .filter((change) => !after && !change.was && !keys.some((row) => row.key === change.key))
    .filter((change) => change.key.toLowerCase().includes(search?.toLowerCase() ?? ""))
    .map((change) => ({ key: change.key, bytes: sizeOf(change) ?? 0 }));
  /** @param {string} key */
  const address = (key) => hrefWith(route, { key, search: null, after: null });
  /** @param {{ key: string }} row */
  const keyCell = ({ key }) => {
    const change = changes.find((each) => each.key === key);
    const link = h("a", { class: "key", href: address(key) }, key);
    return h("span", { class: "inline" }, link, change && badge(kindOf(change)));
  };
  const add = () =>
    confirm({
      title: `Add a key to ${channel}`,
      field: { label: "Key", required: true },
      verb: "Continue",
      async act(key) {
        if (!/^\P{Cc}+$/u.test(key)) throw new Error("A key is text without control characters.");
        const draft = Draft.of(info);
        const was = await findKey(api, info, key, version);
        if (!was && !draft.changeOf(key)) draft.put({ key, base64: "", version, was });
        location.hash = address(key);
      },
    });
  const body = [
    ...channelHeader(context, info, "Keys"),
    olderNotice(context, version),
    changes.length > 0 &&
      notice(
        "warn",
        `Your draft has ${plural(changes.length, "change")}, not yet published.`,
        h("a", { href: href(["channels", channel, "draft"]) }, "Review and publish"),
      ),
    card(
      "Keys",
      [
        filterBox(route, "search", "Key contains"),
        !route.query.version && button("Add a key", add),
      ],
      table([...added, ...keys], {
        key: ({ key }) => key,
        whenEmpty: search ? "No key contains this." : "This version has no keys.",
        columns: [
          ["Key", keyCell, "wide"],
          ["Size", (row) => bytes(row.bytes), "number"],
        ],
      }),
      pager(route, "after", next),
    ),
  ];
  return { title: `${channel} keys`, body, refreshMs: null };
}

/** @param {Context} context @param {number} version */
function olderNotice({ route }, version) {
  const newest = h("a", { href: hrefWith(route, { version: null }) }, "Go to the newest to edit");
  return route.query.version ? notice("info", `This is version ${version}.`, newest) : null;
}
