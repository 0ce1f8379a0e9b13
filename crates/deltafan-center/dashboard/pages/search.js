/** What the search box finds: edges and channels whose names contain the text, in any case. */
/** @import { Context, View } from "../live.js" */
import { h } from "../dom.js";
import { href } from "../route.js";
import { card, empty } from "../widgets/basics.js";
import { channelTable } from "./channels.js";
import { edgeTable } from "./edges.js";

const SHOWN_MATCHES = 15;

/** @param {Context} context @returns {Promise<View>} */
export async function searchPage({ api, route }) {
  const text = route.query.q ?? "";
  const [edges, channels] = await Promise.all([
    api.get("edges", { search: text, limit: SHOWN_MATCHES }),
    api.get("channels", { search: text, limit: SHOWN_MATCHES }),
  ]);
  /** @param {string | null} next @param {string} link */
  const more = (next, link) => next !== null && h("a", { href: link }, "All matches");
  const cards = [
    edges.edges.length > 0 &&
      card("Edges", more(edges.next, href(["edges"], { search: text })), edgeTable(edges.edges)),
    channels.channels.length > 0 &&
      card(
        "Channels",
        more(channels.next, href(["channels"], { search: text })),
        channelTable(channels.channels),
      ),
  ].filter(Boolean);
  const nothing = empty("No edge id or channel name contains this.");
  const body = [h("h1", {}, `Matches for “${text}”`), ...(cards.length > 0 ? cards : [nothing])];
  return { title: "Search", body, refreshMs: 5000 };
}
