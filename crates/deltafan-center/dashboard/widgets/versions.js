/** A channel's past versions, and rolling back to one. */
/** @import { ChannelInfo, VersionInfo } from "../api-types.js" */
/** @import { Context } from "../live.js" */
import { h } from "../dom.js";
import { count } from "../format.js";
import { href } from "../route.js";
import { rateBar, tally } from "./bar.js";
import { ago, badge } from "./basics.js";
import { confirm } from "./confirm.js";
import { isUnderWay } from "./rollout.js";
import { table } from "./table.js";

const CAUSES = {
  publish: "",
  rollback: "rollback",
  message: "message sent",
  expiry: "messages expired",
  cancellation: "cancelled",
  recovery: "recovery",
  deletion: "channel deleted",
};

/** @param {Context} context @param {ChannelInfo} info @param {VersionInfo[]} versions */
export function versionTable(context, info, versions) {
  const { channel } = info;
  const mayRollBack =
    context.canWrite && info.kind === "state" && !info.diverged && !isUnderWay(info.rollout);
  /** @param {VersionInfo} row */
  const actions = ({ version, digest }) => {
    const diff = href(["channels", channel, "diff"], { to: version });
    return h(
      "span",
      { class: "actions" },
      mayRollBack && digest !== info.digest && rollbackButton(context, info, version),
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
      ["Message", describe, "wide"],
      ["Changes", (row) => count(row.changes), "number"],
      ["Failed", failures, "number"],
      ["Ack rate", (row) => rateBar(row.counts), "gauge"],
      ["Actions", actions, "number"],
    ],
  });
}

/** @param {VersionInfo} version */
function failures({ counts, reasons: [commonest] }) {
  return h("span", { title: commonest?.reason }, tally(counts.failed, "bad"));
}

/** @param {VersionInfo} version */
function describe({ cause, restored, rolled_back, message }) {
  const what = restored === null ? CAUSES[cause] : `restores v${restored}`;
  return h(
    "span",
    { class: "inline" },
    rolled_back && badge("rolled_back"),
    what && badge(cause, what),
    message && h("span", { class: "said" }, message),
  );
}

/** @param {Context} context @param {ChannelInfo} info @param {number} to */
function rollbackButton({ api, refresh }, { channel, version }, to) {
  const onclick = () =>
    confirm({
      title: `Roll ${channel} back to version ${to}?`,
      consequence: `Its content replaces that of version ${version}, as a new version. Every edge gets it at once, whatever the rollout policy.`,
      verb: "Roll back",
      danger: true,
      withNote: true,
      act: (message) =>
        api.command(channel, "rollback", { to, if_version: version, message }).then(refresh),
    });
  const label = `Roll back to version ${to}`;
  return h("button", { type: "button", class: "link", "aria-label": label, onclick }, "Roll back");
}
