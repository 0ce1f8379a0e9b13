/** What became of one message on each edge. */
/** @import { ChannelInfo, MessageOutcome } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { nullIf } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { href, hrefWith } from "../route.js";
import { toText } from "../text/bytes.js";
import { leftNote } from "../widgets/bar.js";
import { badge, button, card, edgeLink, formValues, muted, switcher } from "../widgets/basics.js";
import { confirm } from "../widgets/confirm.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";
import { channelHeader, wrongKindView } from "./channel-frame.js";

/** @type {MessageOutcome[]} */
export const OUTCOMES = ["ran", "failed", "expired", "cancelled", "unknown", "pending"];
/** A message is stored under a key that is its number, padded with zeros to this length. */
const KEY_DIGITS = 16;
const SHOWN_CHARACTERS = 10_000;

/** @param {Context} context @param {ChannelInfo} info @returns {Promise<View>} */
export async function messagesPage(context, info) {
  if (info.kind === "state") return wrongKindView(context, info);
  const { api, route, canWrite } = context;
  const { channel } = info;
  const { outcome, after } = route.query;
  const newest = (await newestNumber(context, info)) ?? 1;
  // The path is channels/CHANNEL/messages/NUMBER.
  const number = Number(route.path[3] ?? newest);
  const results = await api.results(channel, number, { outcome, after, limit: PAGE_ROWS });

  /** @param {number | string | undefined} number */
  const pathOf = (number) => ["channels", channel, "messages", String(number)];
  // Links name the message, so that a newer one does not take its place.
  const here = { ...route, path: pathOf(number) };
  const total = OUTCOMES.reduce((sum, each) => sum + results[each], 0);
  const choices = [undefined, ...OUTCOMES]
    .filter((choice) => !choice || choice === outcome || results[choice] > 0)
    .map((choice) => ({
      text: `${choice ?? "all"} ${count(choice ? results[choice] : total)}`,
      link: hrefWith(here, { outcome: choice, after: null }),
      current: choice === outcome,
    }));
  const picker = h(
    "form",
    {
      class: "compare",
      onsubmit: (event) => void (location.hash = href(pathOf(formValues(event).number))),
    },
    h(
      "label",
      {},
      "Message",
      h("input", {
        name: "number",
        type: "number",
        min: 1,
        max: info.deleted ? undefined : newest,
        value: number,
        required: true,
      }),
    ),
    h("button", { type: "submit" }, "Go"),
    number > 1 && h("a", { href: href(pathOf(number - 1)), "data-key": "older" }, "Older"),
    number < newest && h("a", { href: href(pathOf(number + 1)), "data-key": "newer" }, "Newer"),
  );
  const mayAct = canWrite && !info.deleted;
  const aside = [
    leftNote(results),
    results.partial && muted("Edges that are gone are not counted"),
    switcher("Outcome", "choices", choices),
    mayAct && button("Show the message", () => showBody(context, info, number)),
    mayAct &&
      results.pending + results.failed > 0 &&
      button("Cancel the message", () => cancel(context, channel, number)),
  ];
  const rows = table(results.edges, {
    key: ({ edge }) => edge,
    whenEmpty: outcome ? "No edge has this outcome." : "This message was meant for no edge.",
    columns: [
      ["Edge", ({ edge }) => edgeLink(edge)],
      ["Outcome", (row) => badge(row.outcome)],
      ["Output", ({ output }) => output !== null && h("pre", {}, output), "wide"],
    ],
  });
  const body = [
    ...channelHeader(context, info, "Messages"),
    picker,
    card(`Message ${number}`, aside, rows, pager(here, "after", results.next)),
  ];
  return { title: `${channel} message ${number}`, body, refreshMs: 2000 };
}

/** @param {Context} context @param {ChannelInfo} info */
async function newestNumber({ api }, { channel, version, deleted }) {
  if (!deleted) return (await api.channel(channel, "/status", { version })).number;
  // The version that deleted the channel sent no message, so only the events give the newest
  // number.
  const query = { channel, type: "message.sent", newest_first: "true", limit: 1 };
  return (await api.get("events", query)).events[0]?.details.number;
}

/** @param {Context} context @param {ChannelInfo} info @param {number} number */
async function showBody({ api }, { channel, version }, number) {
  const key = String(number).padStart(KEY_DIGITS, "0");
  const body = await api.value(channel, key, version).catch(nullIf("not_found"));
  const text = body && toText(body);
  const missing = body ? "It is binary." : "It has expired or was cancelled, so its text is gone.";
  confirm({
    title: `Message ${number} of ${channel}`,
    consequence: text === null ? missing : text.length > SHOWN_CHARACTERS && "It begins:",
    details: text !== null && h("pre", {}, text.slice(0, SHOWN_CHARACTERS)),
  });
}

/** @param {Context} context @param {string} channel @param {number} number */
function cancel({ api, refresh }, channel, number) {
  confirm({
    title: `Cancel message ${number} of ${channel}?`,
    consequence: "Edges that have not begun it, or are stuck on it, pass over it.",
    verb: "Cancel the message",
    danger: true,
    act: (_, idempotencyKey) =>
      api.command(channel, `messages/${number}/cancel`, undefined, idempotencyKey).then(refresh),
  });
}
