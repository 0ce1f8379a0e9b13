/** The fleet at a glance. */
/** @import { Fleet, RelayInfo } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { count, duration, percent, plural } from "../format.js";
import { href } from "../route.js";
import { expectedAway, legend, STATES, tally } from "../widgets/bar.js";
import { ago, badge, card, figures, muted, notice } from "../widgets/basics.js";
import { table } from "../widgets/table.js";
import { channelTable, laggingTable, WORST_FIRST } from "./channels.js";

const SHOWN_CHANNELS = 12;
/** Lag below this is a transfer in flight, and no cause for attention. */
const NOTABLE_LAG_SECONDS = 5;

/** @param {Context} context @returns {Promise<View>} */
export async function fleetPage({ api }) {
  const [fleet, status, { channels, next }, refused] = await Promise.all([
    api.get("fleet"),
    api.get("status", { ...WORST_FIRST, limit: SHOWN_CHANNELS }),
    api.get("channels", { limit: SHOWN_CHANNELS }),
    api.get("edges", { refused: "true", limit: 1 }),
  ]);
  const { center, relays } = fleet;
  const lost = relays.filter(({ connected }) => !connected).length;
  const regions = new Set(relays.map(({ region }) => region));
  /** @param {string} state @param {number} edges */
  const edgesIn = (state, edges) => tally(edges, "", href(["edges"], { state }));
  const body = [
    h(
      "header",
      { class: "title" },
      h("h1", {}, "Fleet"),
      muted(
        `Center ${center.release} on ${center.store} · became active `,
        ago(center.active_since),
      ),
    ),
    ...alerts(fleet),
    refused.edges.length > 0 &&
      notice(
        "bad",
        "Relays are turning edges away.",
        h("a", { href: href(["edges"], { refused: "true" }) }, "List refused edges"),
      ),
    figures([
      {
        label: "Edges online",
        value: count(fleet.edges_online),
        note: `in ${plural(regions.size, "region")}`,
        link: href(["edges"], { online: "true" }),
      },
      {
        label: "Edges offline",
        value: count(fleet.edges_offline),
        note: "known, and away",
        tone: fleet.edges_offline > 0 && expectedAway(status) > 0 ? "warn" : undefined,
        link: href(["edges"], { online: "false" }),
      },
      {
        label: "Relays connected",
        value: `${count(relays.length - lost)} of ${count(relays.length)}`,
        note: lost > 0 ? `${count(lost)} lost` : "none lost",
        tone: lost > 0 ? "bad" : undefined,
      },
      {
        label: "Channels",
        value: count(status.channels),
        note: h(
          "a",
          { href: href(["channels"], { show: "lagging" }) },
          `${count(status.converged)} converged`,
        ),
        link: href(["channels"]),
      },
      {
        label: "Ack rate",
        value: percent(status.ack_rate),
        note: [
          edgesIn("failed", status.failed),
          "\u00a0failed · ",
          edgesIn("pending", status.pending),
          "\u00a0pending · ",
          edgesIn("offline", expectedAway(status)),
          "\u00a0away",
        ],
      },
      {
        label: "Rollouts",
        value: count(fleet.rollouts_running),
        note: "under way",
        link: href(["channels"], { show: "rollouts" }),
      },
    ]),
    // Where every channel fits on the page, a second list of some of them would add nothing.
    next !== null &&
      status.lagging.length > 0 &&
      card(
        "Not converged",
        h("a", { href: href(["channels"], { show: "lagging" }) }, "List them all"),
        laggingTable(status.lagging),
      ),
    card(
      "Channels",
      [legend(STATES), h("a", { href: href(["channels"]) }, "All channels")],
      channelTable(channels),
    ),
    card("Relays", null, relayTable(relays)),
  ];
  return { title: "Fleet", body, refreshMs: 2000 };
}

/** @param {Fleet} fleet */
function alerts({ channels_diverged, duplicate_edges }) {
  return [
    channels_diverged > 0 &&
      notice(
        "bad",
        `${plural(channels_diverged, "channel")} diverged: the fleet holds versions that this center lacks. Publishes to them wait for`,
        h("code", {}, "deltafan recover"),
      ),
    duplicate_edges > 0 &&
      notice(
        "warn",
        `${plural(duplicate_edges, "edge id")} in use by more than one machine.`,
        h("a", { href: href(["edges"], { duplicate: "true" }) }, "List them"),
      ),
  ];
}

/**
 * Each relay after its parent. A lost relay's parent may have been forgotten.
 * @param {RelayInfo[]} relays
 */
function asTree(relays) {
  const sorted = relays.toSorted((left, right) => left.region.localeCompare(right.region));
  const children = Map.groupBy(sorted, ({ parent }) => parent);
  /** @param {string | null} parent @param {number} depth @returns {(RelayInfo & { depth: number })[]} */
  const below = (parent, depth) => {
    const own = children.get(parent) ?? [];
    children.delete(parent);
    return own.flatMap((relay) => [{ ...relay, depth }, ...below(relay.relay, depth + 1)]);
  };
  return [null, ...children.keys()].flatMap((parent) => below(parent, 0));
}

/** @param {RelayInfo[]} relays */
function relayTable(relays) {
  const rows = asTree(relays);
  const regions = Map.groupBy(rows, ({ region }) => region);
  /** @param {RelayInfo} relay @param {RelayInfo | undefined} above */
  const regionCell = (relay, above) => {
    const siblings = regions.get(relay.region) ?? [];
    const edges = siblings.reduce((sum, sibling) => sum + sibling.edges, 0);
    const total =
      siblings.length > 1 && siblings[0] === relay && muted(` ${plural(edges, "edge")}`);
    return above?.region !== relay.region && [h("strong", {}, relay.region), total];
  };
  const above = new Map(rows.map((relay, index) => [relay, rows[index - 1]]));
  /** @param {RelayInfo & { depth: number }} relay */
  const nameCell = ({ relay, depth }) => [
    depth > 0 && muted(`${"\u2003".repeat(depth - 1)}└ `),
    relay,
  ];
  /** @param {RelayInfo} relay */
  const lagCell = ({ lag_seconds }) =>
    lag_seconds === 0
      ? muted("none")
      : h(
          "span",
          { class: lag_seconds >= NOTABLE_LAG_SECONDS && "warn" },
          duration(lag_seconds * 1000),
        );
  return table(rows, {
    key: ({ relay }) => relay,
    whenEmpty: "No relay has joined yet.",
    columns: [
      ["Region", (relay) => regionCell(relay, above.get(relay))],
      ["Relay", nameCell],
      ["Link", ({ connected }) => (connected ? badge("online", "connected") : badge("lost"))],
      ["Over", ({ link }) => link?.toUpperCase()],
      ["Release", ({ release }) => release],
      ["Edges", ({ edges }) => count(edges), "number"],
      ["Lag", lagCell, "number"],
      ["Last contact", (relay) => ago(relay.last_contact), "number"],
    ],
  });
}
