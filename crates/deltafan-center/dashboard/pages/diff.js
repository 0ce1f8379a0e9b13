/** What one version changed. */
/** @import { KeyDiff } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { bytes, count, plural } from "../format.js";
import { badge, card, empty, muted } from "../widgets/basics.js";
import { PAGE_ROWS, pager } from "../widgets/table.js";
import { channelHeader } from "./channel.js";

const SHOWN_LINES = 400;
/** @type {Record<string, string>} */
const LINE_TAGS = { "+": "ins", "-": "del" };

/** @param {Context} context @param {string} channel @returns {Promise<View>} */
export async function diffPage({ api, route, canWrite }, channel) {
  const { from, to, after } = route.query;
  const [info, diff] = await Promise.all([
    api.channel(channel, ""),
    api.channel(channel, "/diff", { from, to, after, limit: PAGE_ROWS }),
  ]);
  const totals = `${count(diff.added)} added · ${count(diff.changed)} changed · ${count(diff.deleted)} deleted`;
  const withoutText = canWrite
    ? "Binary or too large to compare."
    : "A viewer's token does not show values.";
  const body = [
    ...channelHeader(info, "History"),
    card(
      diff.from === 0 ? `Version ${diff.to}` : `From version ${diff.from} to ${diff.to}`,
      muted(totals),
      diff.keys.length === 0 && empty("These versions hold the same content."),
      diff.keys.map((key) => keyDiff(key, withoutText)),
      pager(route, "after", diff.next),
    ),
  ];
  return { title: `${channel} diff`, body, refreshMs: null };
}

/** @param {KeyDiff} diff @param {string} withoutText */
function keyDiff({ key, change, old_bytes, new_bytes, text }, withoutText) {
  const sizes = [old_bytes, new_bytes].filter((size) => size !== null).map(bytes);
  const lines = text ? text.replace(/\n$/, "").split("\n") : [];
  const shown = lines.slice(0, SHOWN_LINES).map((line) => {
    const tag = LINE_TAGS[line.charAt(0)];
    return h(tag ?? "span", { class: /^[@\\]/.test(line) && "muted" }, line);
  });
  const hidden = lines.length - shown.length;
  return h(
    "article",
    { class: "diff", "data-key": key },
    h("header", {}, h("h3", {}, key), badge(change), muted(sizes.join(" → "))),
    text === null ? h("p", { class: "muted" }, withoutText) : h("pre", {}, shown),
    hidden > 0 &&
      h(
        "p",
        { class: "muted" },
        `${plural(hidden, "more line")}: see `,
        h("code", {}, "deltafan diff"),
      ),
  );
}
