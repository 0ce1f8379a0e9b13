/** The tree of relays below the center. */
/** @import { RelayInfo } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { href } from "../route.js";
import { countLink } from "../widgets/bar.js";
import { ago, badge, card, figures, muted } from "../widgets/basics.js";
import { table } from "../widgets/table.js";

/** @typedef {RelayInfo & { depth: number, edgesBelow: number, isCutOff: boolean }} Branch */

/** Lag below this is a transfer in flight, and no cause for attention. */
const NOTABLE_LAG_SECONDS = 5;

/** @param {Context} context @returns {Promise<View>} */
export async function relaysPage({ api }) {
  const { center, relays } = await api.get("fleet");
  /** @param {(relay: RelayInfo) => boolean} is */
  const counted = (is) => relays.filter(is).length;
  const lost = counted(({ connected }) => !connected);
  const lagging = counted((it) => it.connected && it.lag_seconds >= NOTABLE_LAG_SECONDS);
  const others = counted(({ release }) => release !== null && release !== center.release);
  const body = [
    h("h1", {}, "Relays"),
    figures([
      {
        label: "Connected",
        value: count(relays.length - lost),
        note: `${count(counted(({ link }) => link === "tcp"))} over TCP`,
      },
      {
        label: "Lost",
        value: count(lost),
        note: "out of the center's reach",
        tone: lost > 0 ? "bad" : undefined,
      },
      {
        label: "Lagging",
        value: count(lagging),
        note: `by ${NOTABLE_LAG_SECONDS} s or more`,
        tone: lagging > 0 ? "warn" : undefined,
      },
      {
        label: "On another release",
        value: count(others),
        note: `the center runs ${center.release}`,
      },
    ]),
    card("Tree", muted("Each relay is below the one that it follows"), relayTable(relays)),
  ];
  return { title: "Relays", body, refreshMs: 2000 };
}

/**
 * Orders the relays so that each comes after its parent. A lost relay's parent may have been
 * forgotten, or have moved below it, so whatever the center does not reach is listed at the end.
 * @param {RelayInfo[]} relays
 */
function asTree(relays) {
  const sorted = relays.toSorted((left, right) => left.region.localeCompare(right.region));
  const children = Map.groupBy(sorted, ({ parent }) => parent);
  /**
   * @param {string | null} parent
   * @param {{ depth: number, isCutOff: boolean }} place `isCutOff` means that the parent is lost.
   * @returns {Branch[]}
   */
  const below = (parent, { depth, isCutOff }) => {
    const own = children.get(parent) ?? [];
    children.delete(parent);
    return own.flatMap((relay) => {
      const rest = below(relay.relay, { depth: depth + 1, isCutOff: !relay.connected });
      const edgesBelow = rest.reduce((sum, { edges }) => sum + edges, 0);
      return [{ ...relay, depth, edgesBelow, isCutOff }, ...rest];
    });
  };
  return [null, ...children.keys()].flatMap((parent) =>
    below(parent, { depth: 0, isCutOff: false }),
  );
}

/** @param {RelayInfo[]} relays */
export function relayTable(relays) {
  /** @param {Branch} branch */
  const nameCell = ({ relay, depth }) =>
    h(
      "span",
      { class: "branch" },
      Array.from({ length: depth }, () => h("span", { class: "twig" })),
      h("span", { class: "name" }, relay),
    );
  /** @param {Branch} branch */
  const linkCell = ({ connected, link, isCutOff }) =>
    connected
      ? [badge("online", "connected"), link && muted(` ${link.toUpperCase()}`)]
      : [badge("lost"), isCutOff && muted(" with its parent")];
  /** @param {Branch} branch */
  const edgesCell = ({ relay, edges, edgesBelow }) => [
    countLink(edges, "", href(["edges"], { relay })),
    edgesBelow > 0 &&
      h(
        "span",
        { class: "muted", title: `${plural(edgesBelow, "edge")} behind the relays below it` },
        ` + ${count(edgesBelow)} below`,
      ),
  ];
  /** @param {Branch} branch */
  const lagCell = ({ lag_seconds }) =>
    lag_seconds === 0
      ? muted("none")
      : h(
          "span",
          { class: lag_seconds >= NOTABLE_LAG_SECONDS && "warn" },
          duration(lag_seconds * 1000),
        );
  return table(asTree(relays), {
    key: ({ relay }) => relay,
    whenEmpty: "No relay has joined yet.",
    columns: [
      ["Relay", nameCell],
      ["Region", ({ region }) => region],
      ["Link", linkCell],
      ["Release", ({ release }) => release],
      ["Edges", edgesCell, "number"],
      ["Lag", lagCell, "number"],
      ["Last contact", (relay) => ago(relay.last_contact), "number"],
    ],
  });
}
