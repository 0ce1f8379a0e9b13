/** A channel's past versions, and rolling back to one. */
/** @import { Api } from "../api.js" */
/** @import { ChannelInfo, VersionInfo } from "../api-types.js" */
/** @import { Context } from "../live.js" */
import { nullIf } from "../api.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { href } from "../route.js";
import { countLink, rateBar } from "./bar.js";
import { ago, badge, notice } from "./basics.js";
import { confirm } from "./confirm.js";
import { onDemand } from "./loading.js";
import { reasonList } from "./reasons.js";
import { isUnderWay } from "./rollout.js";
import { table } from "./table.js";

const LISTED_UNDONE = 10;
const CAUSES = {
  publish: "",
  rollback: "rollback",
  message: "message sent",
  expiry: "messages expired",
  cancellation: "cancelled",
  recovery: "recovery",
  deletion: "channel deleted",
  erasure: "history erased",
};

/** @param {Context} context @param {ChannelInfo} info @param {VersionInfo[]} versions */
export function versionTable(context, info, versions) {
  const { channel } = info;
  const isState = info.kind === "state";
  const mayRollBack = context.canWrite && isState && !info.diverged && !isUnderWay(info.rollout);
  /** @param {VersionInfo} row */
  const actions = (row) => {
    const { version, digest, number } = row;
    if (!isState) {
      const results = href(["channels", channel, "messages", String(number)]);
      return (
        number !== null &&
        h("a", { href: results, "aria-label": `Results of message ${number}` }, "Results")
      );
    }
    const keys = href(["channels", channel, "keys"], { version });
    const diff = href(["channels", channel, "diff"], { to: version });
    return h(
      "span",
      { class: "actions" },
      mayRollBack && digest !== info.digest && rollbackButton(context, info, row),
      context.canWrite &&
        h("a", { href: keys, "aria-label": `Keys of version ${version}` }, "Keys"),
      h("a", { href: diff, "aria-label": `Diff of version ${version}` }, "Diff"),
    );
  };
  return table(versions, {
    key: ({ version }) => version,
    whenEmpty: "No versions are on record.",
    columns: [
      [
        "Version",
        ({ version }) =>
          h("a", { class: "name", href: href(["channels", channel], { version }) }, `v${version}`),
      ],
      ["When", (row) => ago(row.published_at)],
      ["Who", (row) => h("span", { class: "author", title: row.author }, row.author)],
      ["Note", describe, "wide"],
      isState && ["Changes", (row) => count(row.changes), "number"],
      ["Failed", (row) => failures(channel, row), "number"],
      ["Ack rate", (row) => rateBar(row.counts), "gauge"],
      ["Actions", actions, "number"],
    ],
  });
}

/** @param {string} channel @param {VersionInfo} version */
function failures(channel, { version, counts, reasons: [commonest] }) {
  const list = href(["channels", channel, "edges"], { state: "failed", version });
  return h("span", { title: commonest?.reason }, countLink(counts.failed, "bad", list));
}

/** @param {VersionInfo} version */
function describe({ cause, restored, rolled_back, skipped_policy, message, number }) {
  const sent = number === null ? CAUSES[cause] : `message ${number} sent`;
  const what = restored === null ? sent : `restores v${restored}`;
  return h(
    "span",
    { class: "inline" },
    rolled_back && badge("rolled_back"),
    skipped_policy && badge("skipped_policy", "skipped the policy"),
    what && badge(cause, what),
    message && h("span", { class: "said" }, message),
  );
}

/** @param {Context} context @param {ChannelInfo} info @param {VersionInfo} target */
function rollbackButton({ api, refresh }, { channel, version, keys }, target) {
  const { version: to, empty, rolled_back, counts, reasons } = target;
  const onclick = () =>
    confirm({
      title: `Roll ${channel} back to version ${to}?`,
      consequence: `Its content replaces that of version ${version}, as a new version. Every edge gets it at once, whatever the rollout policy.`,
      details: [
        onDemand({
          why: "It undoes every version since.",
          verb: "List them",
          atOnce: true,
          load: () => undoneList(api, channel, to, version),
        }),
        empty &&
          notice(
            "bad",
            `Version ${to} is empty, so every edge would lose ${keys === 1 ? "its one key" : `all ${plural(keys, "key")}`}.`,
          ),
        rolled_back && notice("warn", `Version ${to} was itself rolled back.`),
        counts.failed > 0 &&
          notice("bad", `${plural(counts.failed, "edge")} rejected version ${to}.`),
        reasons.length > 0 && reasonList(reasons.slice(0, 1)),
      ],
      verb: "Roll back",
      danger: true,
      field: { label: "Note for the history" },
      async act(note, idempotencyKey) {
        const request = { to, if_version: version, message: note || undefined };
        const done = await api
          .command(channel, "rollback", request, idempotencyKey)
          .catch(nullIf("version_conflict"));
        refresh();
        if (!done)
          throw new Error(
            `Someone has published since version ${version}, so nothing was rolled back.`,
          );
      },
    });
  const label = `Roll back to version ${to}`;
  return h("button", { type: "button", class: "link", "aria-label": label, onclick }, "Roll back");
}

/** @param {Api} api @param {string} channel @param {number} restored @param {number} newest */
async function undoneList(api, channel, restored, newest) {
  const query = { before: newest + 1, limit: LISTED_UNDONE + 1 };
  const { versions } = await api.channel(channel, "/versions", query);
  const undone = versions.filter(({ version }) => version > restored);
  const items = undone.slice(0, LISTED_UNDONE).map(({ version, author, message }) => {
    const note = message === null ? "" : `: “${message}”`;
    return h("li", { class: "said" }, `Version ${version} by ${author}${note}`);
  });
  return h(
    "div",
    {},
    h("p", {}, "This undoes:"),
    h(
      "ul",
      { class: "forecast" },
      items,
      undone.length > items.length && h("li", {}, `And all others after version ${restored}`),
    ),
  );
}
