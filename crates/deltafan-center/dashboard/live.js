/** Shows the page that the address names, and keeps refreshing it. */
/** @import { Api, Responses } from "./api.js" */
/** @import { Route } from "./route.js" */
/** @import { Session } from "./session.js" */
/** @import { Child, Leaf } from "./dom.js" */
import { messageOf, Refusal } from "./api.js";
import { byId, h, patchChildren } from "./dom.js";
import { centerTime } from "./format.js";
import { pageFor } from "./pages/index.js";
import { RecentPages } from "./recent.js";
import { currentRoute, href } from "./route.js";
import { ago } from "./widgets/basics.js";

/** @typedef {Session & { route: Route, refresh: () => void }} Context */
/**
 * @typedef {object} View
 * @property {string} title
 * @property {Leaf[]} body
 * @property {number | null} refreshMs Null for a page that may hold values or what someone is typing.
 *   It is never patched or remembered.
 */

/**
 * The pause between refreshes is at least this many times as long as a refresh takes, so that a
 * busy center is asked less often.
 */
const PAUSE_FACTOR = 5;
const LONGEST_PAUSE_MS = 30_000;
const RETRY_MS = 1000;
/** After this long without a response, the page says how old its figures are. */
const PATIENCE_MS = 2500;

/** By HTTP status. @type {Record<number, string>} */
const FAILURE_TITLES = { 403: "Not allowed", 404: "Not found", 410: "No longer held" };

export class LivePage {
  #session;
  #onSignedOut;
  #recent = new RecentPages();
  /** Cancels the load that is under way. */
  #loading = new AbortController();
  #timer = 0;
  #lastLoadMs = 0;
  /** Whether the page on screen is one that is never refreshed. */
  #isStatic = false;
  /**
   * The page on screen. `at` is when its figures were read.
   * @type {{ address: string, route: Route, at?: string } | undefined}
   */
  #shown;

  /** @param {Session} session @param {(reason: string) => void} onSignedOut */
  constructor(session, onSignedOut) {
    this.#session = session;
    this.#onSignedOut = onSignedOut;
  }

  refresh = () => void this.#load();

  /** Goes on refreshing after the tab was hidden. */
  wake() {
    if (!this.#isStatic) this.refresh();
  }

  /** Stops refreshing, and cancels the calls that are under way. */
  pause() {
    clearTimeout(this.#timer);
    this.#loading.abort();
  }

  save() {
    this.#recent.save();
  }

  async #load() {
    this.pause();
    this.#isStatic = false;
    this.#loading = new AbortController();
    const { signal } = this.#loading;
    const route = currentRoute();
    const at = centerTime();
    const startedAtMs = performance.now();
    /** @type {Responses} */
    const responses = {};
    const slow = () => void this.#showLastFigures(route, "The center has yet to answer.", signal);
    const slowTimer = setTimeout(slow, PATIENCE_MS);
    this.#timer = slowTimer;
    /** @type {number | null} */
    let pauseMs = RETRY_MS;
    try {
      const view = await this.#draw(route, this.#session.api.recording(responses, signal));
      if (signal.aborted) return;
      this.#show(route, view, at);
      hideOutage();
      if (view.refreshMs !== null) this.#recent.set(addressOf(route), { at, responses });
      pauseMs = view.refreshMs && Math.max(view.refreshMs, this.#pauseAfter(startedAtMs));
    } catch (thrown) {
      if (!signal.aborted) await this.#showFailure(route, thrown, signal);
    } finally {
      clearTimeout(slowTimer);
    }
    if (signal.aborted) return;
    this.#isStatic = pauseMs === null;
    if (pauseMs !== null && !document.hidden) this.#timer = setTimeout(this.refresh, pauseMs);
  }

  /** @param {Route} route @param {Api} api */
  #draw(route, api) {
    return pageFor({ ...this.#session, api, route, refresh: this.refresh });
  }

  /**
   * The pause that the last two loads call for. The faster one decides, since a single slow load
   * may only be a center that has just come back.
   * @param {number} startedAtMs
   */
  #pauseAfter(startedAtMs) {
    const beforeMs = this.#lastLoadMs;
    this.#lastLoadMs = performance.now() - startedAtMs;
    return Math.min(PAUSE_FACTOR * Math.min(beforeMs, this.#lastLoadMs), LONGEST_PAUSE_MS);
  }

  /** @param {Route} route @param {unknown} thrown @param {AbortSignal} signal */
  async #showFailure(route, thrown, signal) {
    const refusal = thrown instanceof Refusal ? thrown : undefined;
    if (refusal?.status === 401) {
      this.#onSignedOut(messageOf(thrown));
      return;
    }
    if (refusal?.isOutage) return this.#showLastFigures(route, messageOf(thrown), signal);
    const title = FAILURE_TITLES[refusal?.status ?? 0];
    this.#show(route, textView(title ?? "This page cannot be shown", messageOf(thrown)));
    hideOutage();
  }

  /**
   * Shows the page as it was last read, under a banner that gives the cause. During an outage, old
   * figures are worth more than an error page.
   * @param {Route} route @param {string} cause @param {AbortSignal} signal
   */
  async #showLastFigures(route, cause, signal) {
    const address = addressOf(route);
    const visit = this.#shown?.address === address ? undefined : this.#recent.get(address);
    const api = visit && this.#session.api.replaying(visit.responses);
    const view = api && (await this.#draw(route, api).catch(() => undefined));
    if (signal.aborted) return;
    if (view) this.#show(route, view, visit.at);
    if (!this.#shown) {
      this.#show(route, textView("Waiting for the center", "This page appears once it answers."));
    }
    const isOtherPage = this.#shown?.address !== address;
    showOutage(
      `${cause} `,
      isOtherPage && "The page that you asked for will open once it does. ",
      this.#shown?.at && ["These figures are not current: last read ", ago(this.#shown.at), "."],
    );
  }

  /** @param {Route} route @param {View} view @param {string} [at] */
  #show(route, { title, body, refreshMs }, at) {
    const main = byId("main");
    const hadFocus = document.activeElement !== document.body;
    // The page is keyed by its path, so that nothing typed or focused on one page carries over to
    // another.
    const page = h("div", { class: "page", "data-key": route.path.join("/") }, body);
    if (refreshMs === null) replaceKeepingFilter(main, page);
    else patchChildren(main, [page]);
    document.title = `${title} · deltafan`;
    if (this.#shown && placeOf(this.#shown.route) !== placeOf(route)) scrollTo(0, 0);
    if (hadFocus && document.activeElement === document.body) main.focus({ preventScroll: true });
    this.#shown = { address: addressOf(route), route, at };
  }
}

/**
 * Replaces the page, but keeps the text and the focus of a filter that someone is typing into.
 * @param {Element} main
 * @param {Element} page
 */
function replaceKeepingFilter(main, page) {
  const typing = main.querySelector("input[type=search]:focus");
  const filter = page.querySelector("input[type=search]");
  main.replaceChildren(page);
  if (typing instanceof HTMLInputElement && filter instanceof HTMLInputElement) {
    filter.value = typing.value;
    filter.focus({ preventScroll: true });
  }
}

/** @param {Route} route */
function addressOf({ path, query }) {
  return href(path, query);
}

/**
 * The part of an address whose change scrolls the page back to its top.
 * @param {Route} route
 */
function placeOf({ path, query: { after, before, page, key } }) {
  return href(path, { after, before, page, key });
}

/** @param {string} title @param {string} text @returns {View} */
function textView(title, text) {
  return { title, body: [h("h1", {}, title), h("p", { class: "muted" }, text)], refreshMs: null };
}

export function hideOutage() {
  patchChildren(byId("outage"), []);
}

/** @param {(Child | "")[]} words */
function showOutage(...words) {
  patchChildren(byId("outage"), [...h("p", {}, ...words).childNodes]);
}
