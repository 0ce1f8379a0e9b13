/** One edge: what it holds, and why it lags. */
/** @import { EdgeChannel, EdgeDetail } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import {
  ago,
  badge,
  card,
  channelLink,
  labelList,
  muted,
  notice,
  shortDigest,
  stateName,
} from "../widgets/basics.js";
import { table } from "../widgets/table.js";

const WHILE_AWAY = {
  steady: "It counts against waits and the ack rate until it returns or is forgotten.",
  intermittent: "It counts only against the versions that it was awake for.",
  ephemeral: "It counts only against the versions that it was online for.",
};

/** @param {Context} context @param {string} id @returns {Promise<View>} */
export async function edgePage({ api }, id) {
  const edge = await api.edge(id);
  const labelsDiffer = edge.channels.some(
    ({ labels }) => JSON.stringify(labels) !== JSON.stringify(edge.labels),
  );
  const rows = table(edge.channels, {
    key: ({ channel }) => channel,
    whenEmpty: "It follows no channel that this token can see.",
    columns: [
      ["Channel", ({ channel, state }) => (state === "idle" ? channel : channelLink(channel))],
      ["State", ({ state }) => badge(state, stateName(edge, state))],
      [edge.only_receives ? "Received" : "Applied", applied],
      ["Newest", ({ version }) => (version > 0 ? `v${version}` : muted("none"))],
      labelsDiffer && ["Labels", ({ labels }) => labelList(labels)],
      ["Why it lags, or its result", (channel) => explain(edge, channel), "wide"],
      ["Last ack", (channel) => ago(channel.acked_at), "number"],
    ],
  });
  const body = [
    h(
      "header",
      { class: "title" },
      h("h1", {}, edge.edge),
      badge(edge.online ? "online" : "offline"),
      badge(edge.presence),
      labelList(edge.labels),
      edge.release !== null && muted(edge.release),
      muted(`Region ${edge.region} · relay ${edge.relay} · last contact `, ago(edge.last_contact)),
    ),
    edge.refusal &&
      notice(
        "bad",
        h("strong", {}, "Turned away ", ago(edge.refusal.at), ":"),
        h("span", { class: "said" }, edge.refusal.reason),
        h("span", {}, "Its token is ", h("code", {}, edge.refusal.token), "."),
      ),
    edge.duplicate &&
      notice(
        "warn",
        "More than one machine seems to use this id, so their answers are mixed. Give each its own.",
      ),
    card("Channels", null, rows),
  ];
  return { title: id, body, refreshMs: 2000 };
}

/** @param {EdgeChannel} channel */
function applied({ applied_version, applied_digest }) {
  if (applied_version === 0) return muted("none");
  return [`v${applied_version} `, applied_digest !== null && shortDigest(applied_digest)];
}

/** @param {EdgeDetail} edge @param {EdgeChannel} channel */
function explain({ online, presence, relay, last_contact }, { state, reason, result }) {
  switch (state) {
    case "acked":
      return result === null ? muted("Up to date.") : h("pre", {}, result);
    case "failed":
      return h("pre", {}, reason ?? "It gave no reason.");
    case "held":
      return "A rollout has not reached its wave, or it missed a message from before it came.";
    case "idle":
      return muted("Nothing is published on this channel.");
    case "offline":
      return ["Last seen ", ago(last_contact), `. ${WHILE_AWAY[presence]}`];
    case "pending":
      return online
        ? "It is online, and has not answered yet."
        : `The center has lost its relay, ${relay}.`;
  }
}
