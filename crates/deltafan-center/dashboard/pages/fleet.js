/** The fleet at a glance. */
/** @import { Fleet } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { count, percent, plural } from "../format.js";
import { href } from "../route.js";
import { countLink, expectedAway, leftNote, legend, STATES } from "../widgets/bar.js";
import { ago, card, figures, muted, notice } from "../widgets/basics.js";
import { channelTable, laggingTable, WORST_FIRST } from "./channels.js";
import { relayTable } from "./relays.js";

const SHOWN_CHANNELS = 12;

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
  const edgesIn = (state, edges) => countLink(edges, "", href(["edges"], { state }));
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
        link: href(["relays"]),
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
          status.left > 0 && " · ",
          leftNote(status),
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
