/** Every edge, by id. */
/** @import { EdgeDetail } from "../api-types.js" */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { count } from "../format.js";
import { href } from "../route.js";
import { STATES } from "../widgets/bar.js";
import {
  ago,
  badge,
  card,
  edgeCell,
  filterBox,
  labelList,
  narrowingNotice,
  stateName,
  switcher,
} from "../widgets/basics.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";

/** @param {Context} context @returns {Promise<View>} */
export async function edgesPage({ api, route }) {
  const { search, relay, state, after, online, duplicate, refused } = route.query;
  const query = { search, relay, state, after, online, duplicate, refused, limit: PAGE_ROWS };
  const { edges, next } = await api.get("edges", query);
  /** @type {[string, Record<string, string | undefined>][]} */
  const sets = [
    ["All", {}],
    ["Online", { online: "true" }],
    ["Offline", { online: "false" }],
    ["Refused", { refused: "true" }],
    ["Duplicate ids", { duplicate: "true" }],
  ];
  const choices = sets.map(([text, set]) => ({
    text,
    link: href(["edges"], { search, relay, state, ...set }),
    current: set.online === online && set.refused === refused && set.duplicate === duplicate,
  }));
  const controls = [
    switcher("Which edges", "choices", choices),
    filterBox(route, "search", "Id contains"),
  ];
  const body = [
    h("h1", {}, "Edges"),
    narrowingNotice(route, ["state", "relay"]),
    card("By id", controls, edgeTable(edges), pager(route, "after", next)),
  ];
  return { title: "Edges", body, refreshMs: 5000 };
}

/** @param {EdgeDetail[]} edges */
export function edgeTable(edges) {
  /** @param {EdgeDetail} edge */
  const stateBadges = ({ channels, refusal, only_receives }) => [
    refusal && badge("refused"),
    ...[...STATES, "idle"].map((state) => {
      const matching = channels.filter((channel) => channel.state === state).length;
      return (
        matching > 0 && badge(state, `${count(matching)} ${stateName({ only_receives }, state)}`)
      );
    }),
  ];
  return table(edges, {
    key: ({ edge }) => edge,
    whenEmpty: "No edge matches.",
    columns: [
      ["Edge", edgeCell],
      ["Channels", (row) => h("span", { class: "inline" }, stateBadges(row))],
      ["Labels", (row) => labelList(row.labels)],
      ["Region", (row) => row.region],
      ["Relay", (row) => row.relay],
      ["Release", (row) => row.release],
      ["Last contact", (row) => (row.online ? badge("online") : ago(row.last_contact)), "number"],
    ],
  });
}
