/** @import { Context, View } from "../live.js" */
import { Refusal } from "../api.js";
import { channelEdgesPage } from "./channel-edges.js";
import { channelPage, historyPage } from "./channel.js";
import { channelsPage } from "./channels.js";
import { diffPage } from "./diff.js";
import { edgePage } from "./edge.js";
import { edgesPage } from "./edges.js";
import { fleetPage } from "./fleet.js";
import { searchPage } from "./search.js";

/** Loads the page that the address names. @param {Context} context @returns {Promise<View>} */
export function pageFor(context) {
  const [section, name, tab] = context.route.path;
  if (section === undefined) return fleetPage(context);
  if (section === "search") return searchPage(context);
  if (section === "edges") return name ? edgePage(context, name) : edgesPage(context);
  if (section === "channels") {
    if (name === undefined) return channelsPage(context);
    if (tab === undefined) return channelPage(context, name);
    if (tab === "edges") return channelEdgesPage(context, name);
    if (tab === "history") return historyPage(context, name);
    if (tab === "diff") return diffPage(context, name);
  }
  return Promise.reject(new Refusal(404, "The dashboard has no page at this address."));
}
