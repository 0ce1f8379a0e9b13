/** Which page each address shows. */
/** @import { Context, View } from "../live.js" */
import { Refusal } from "../api.js";
import { channelEdgesPage } from "./channel-edges.js";
import { withChannel } from "./channel-frame.js";
import { channelPage, historyPage } from "./channel.js";
import { channelsPage } from "./channels.js";
import { diffPage } from "./diff.js";
import { draftPage } from "./draft.js";
import { edgePage } from "./edge.js";
import { edgesPage } from "./edges.js";
import { channelEventsPage, eventsPage } from "./events.js";
import { fleetPage } from "./fleet.js";
import { keysPage } from "./keys.js";
import { messagesPage } from "./messages.js";
import { relaysPage } from "./relays.js";
import { searchPage } from "./search.js";

const CHANNEL_PAGES = new Map([
  [undefined, channelPage],
  ["keys", keysPage],
  ["draft", draftPage],
  ["messages", messagesPage],
  ["edges", channelEdgesPage],
  ["history", historyPage],
  ["events", channelEventsPage],
  ["diff", diffPage],
]);

/** Loads the page that the address names. @param {Context} context @returns {Promise<View>} */
export function pageFor(context) {
  const [section, name, tab] = context.route.path;
  if (section === undefined) return fleetPage(context);
  if (section === "events") return eventsPage(context);
  if (section === "relays") return relaysPage(context);
  if (section === "search") return searchPage(context);
  if (section === "edges") return name ? edgePage(context, name) : edgesPage(context);
  if (section === "channels") {
    if (name === undefined) return channelsPage(context);
    const page = CHANNEL_PAGES.get(tab);
    if (page) return withChannel(context, name, page);
  }
  return Promise.reject(new Refusal(404, "The dashboard has no page at this address."));
}
