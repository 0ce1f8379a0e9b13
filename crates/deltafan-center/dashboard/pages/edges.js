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
  switcher,
  stateName,
} from "../widgets/basics.js";
import { PAGE_ROWS, pager, table } from "../widgets/table.js";

/** @param {Context} context @returns {Promise<View>} */
export async function edgesPage({ api, route }) {
  const { search, duplicate, after } = route.query;
  const { edges, next } = await api.get("edges", { search, duplicate, after, limit: PAGE_ROWS });
  const controls = [
    switcher("Which edges", "choices", [
      { text: "All", link: href(["edges"], { search }), current: !duplicate },
      {
        text: "Duplicate ids",
        link: href(["edges"], { search, duplicate: "true" }),
        current: Boolean(duplicate),
      },
    ]),
    filterBox(route, "search", "Id contains"),
  ];
  const body = [
    h("h1", {}, "Edges"),
    card("By id", controls, edgeTable(edges), pager(route, "after", next)),
  ];
  return { title: "Edges", body, refreshMs: 5000 };
}

/** @param {EdgeDetail[]} edges */
export function edgeTable(edges) {
  /** @param {EdgeDetail} edge */
  const standing = ({ channels, only_receives }) =>
    [...STATES, "idle"].map((state) => {
      const matching = channels.filter((channel) => channel.state === state).length;
      return (
        matching > 0 && badge(state, `${count(matching)} ${stateName({ only_receives }, state)}`)
      );
    });
  return table(edges, {
    key: ({ edge }) => edge,
    whenEmpty: "No edge matches.",
    columns: [
      ["Edge", edgeCell],
      ["Channels", (row) => h("span", { class: "inline" }, standing(row))],
      ["Labels", (row) => labelList(row.labels)],
      ["Region", (row) => row.region],
      ["Relay", (row) => row.relay],
      ["Last contact", (row) => (row.online ? badge("online") : ago(row.last_contact)), "number"],
    ],
  });
}
