/** What differs between two versions. */
/** @import { ChannelInfo, Diff } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { nullIf } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { href } from "../route.js";
import { card, empty, formValues, muted, notice } from "../widgets/basics.js";
import { keyDiff } from "../widgets/diff.js";
import { PAGE_ROWS, pager } from "../widgets/table.js";
import { channelHeader, erasedView, wrongKindView } from "./channel-frame.js";

/** @param {Context} context @param {ChannelInfo} info @returns {Promise<View>} */
export async function diffPage(context, info) {
  if (info.deleted) return erasedView(context, info);
  if (info.kind === "messages") return wrongKindView(context, info);
  const { api, route, canWrite } = context;
  const { channel, secret } = info;
  const { from, to = info.version, after } = route.query;
  /** @param {string | number} [from] */
  const compare = (from) => api.channel(channel, "/diff", { from, to, after, limit: PAGE_ROWS });
  const asked = await compare(from).catch(nullIf("version_gone", "not_found"));
  // If the history lacks the version before `to`, the page shows the whole content instead.
  const diff = asked ?? (from ? null : await compare(0).catch(nullIf("version_gone", "not_found")));
  const body = [
    ...channelHeader(context, info, "History"),
    compareForm(channel, diff?.from ?? from, to),
    !diff && notice("warn", "The history does not hold both of these versions."),
    diff &&
      !asked &&
      notice(
        "info",
        `Version ${to} is the oldest that the history holds, so there is none to compare it with. This is its whole content.`,
      ),
    diff &&
      card(
        diff.from === 0 ? `Version ${diff.to}` : `From version ${diff.from} to ${diff.to}`,
        muted(totals(diff)),
        diff.keys.length === 0 && empty("These versions hold the same content."),
        diff.keys.map((each) =>
          keyDiff(each, {
            isSecret: secret,
            read: canWrite
              ? (side) => api.value(channel, each.key, side === "old" ? diff.from : diff.to)
              : undefined,
          }),
        ),
        pager({ ...route, query: { ...route.query, to: String(to) } }, "after", diff.next),
      ),
  ];
  return { title: `${channel} diff`, body, refreshMs: null };
}

/** @param {Pick<Diff, "added" | "changed" | "deleted">} diff */
export function totals({ added, changed, deleted }) {
  return `${count(added)} added · ${count(changed)} changed · ${count(deleted)} deleted`;
}

/** @param {string} channel @param {string | number} [from] @param {string | number} [to] */
export function compareForm(channel, from, to) {
  /** @param {string} label @param {string} name @param {string | number} [value] */
  const box = (label, name, value) =>
    h("label", {}, label, h("input", { name, value, type: "number", min: 0, required: true }));
  /** @param {Event} event */
  const onsubmit = (event) => {
    location.hash = href(["channels", channel, "diff"], formValues(event));
  };
  return h(
    "form",
    { class: "compare", onsubmit },
    box("From version", "from", from),
    box("to version", "to", to),
    h("button", { type: "submit" }, "Compare"),
  );
}
