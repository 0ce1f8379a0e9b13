/** Keeps the page that the address names on screen, and fresh. */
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

/** Waits this many times as long as a refresh takes, so that a busy center is asked less often. */
const REST_FACTOR = 5;
const LONGEST_REST_MS = 30_000;
const RETRY_MS = 1000;
/** After this long without a response, the page says how old its figures are. */
const PATIENCE_MS = 2500;

export class LivePage {
  #session;
  #onSignedOut;
  #recent = new RecentPages();
  #turn = new AbortController();
  #timer = 0;
  #lastLoadMs = 0;
  #isStill = false;
  /** `at` is when its figures were read. @type {{ address: string, route: Route, at?: string } | undefined} */
  #shown;

  /** @param {Session} session @param {(reason: string) => void} onSignedOut */
  constructor(session, onSignedOut) {
    this.#session = session;
    this.#onSignedOut = onSignedOut;
  }

  refresh = () => void this.#load();

  /** Goes on refreshing after the tab was hidden. */
  wake() {
    if (!this.#isStill) this.refresh();
  }

  /** Also ends the calls that are on their way. */
  pause() {
    clearTimeout(this.#timer);
    this.#turn.abort();
  }

  save() {
    this.#recent.save();
  }

  async #load() {
    this.pause();
    this.#isStill = false;
    const { signal } = (this.#turn = new AbortController());
    const [route, at, startedAtMs] = [currentRoute(), centerTime(), performance.now()];
    /** @type {Responses} */
    const responses = {};
    const slow = () => void this.#showLastFigures(route, "The center has yet to answer.", signal);
    const patience = (this.#timer = setTimeout(slow, PATIENCE_MS));
    /** @type {number | null} */
    let restMs = RETRY_MS;
    try {
      const view = await this.#draw(route, this.#session.api.recording(responses, signal));
      if (signal.aborted) return;
      this.#show(route, view, at);
      showOutage();
      if (view.refreshMs !== null) this.#recent.set(addressOf(route), { at, responses });
      restMs = view.refreshMs && Math.max(view.refreshMs, this.#restAfter(startedAtMs));
    } catch (thrown) {
      if (!signal.aborted) await this.#showFailure(route, thrown, signal);
    } finally {
      clearTimeout(patience);
    }
    if (signal.aborted) return;
    this.#isStill = restMs === null;
    if (restMs !== null && !document.hidden) this.#timer = setTimeout(this.refresh, restMs);
  }

  /** @param {Route} route @param {Api} api */
  #draw(route, api) {
    return pageFor({ ...this.#session, api, route, refresh: this.refresh });
  }

  /** One slow refresh may be a center that has just come back, so it takes two to slow down. @param {number} startedAtMs */
  #restAfter(startedAtMs) {
    const beforeMs = this.#lastLoadMs;
    this.#lastLoadMs = performance.now() - startedAtMs;
    return Math.min(REST_FACTOR * Math.min(beforeMs, this.#lastLoadMs), LONGEST_REST_MS);
  }

  /** @param {Route} route @param {unknown} thrown @param {AbortSignal} signal */
  async #showFailure(route, thrown, signal) {
    const refusal = thrown instanceof Refusal ? thrown : undefined;
    if (refusal?.status === 401) {
      this.#onSignedOut(messageOf(thrown));
      return;
    }
    if (refusal?.isOutage) return this.#showLastFigures(route, messageOf(thrown), signal);
    const titles = { 403: "Not allowed", 404: "Not found", 410: "No longer held" };
    const title = /** @type {Record<number, string>} */ (titles)[refusal?.status ?? 0];
    this.#show(route, textView(title ?? "This page cannot be shown", messageOf(thrown)));
    showOutage();
  }

  /**
   * During an outage the last figures are worth more than an error page.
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
    // Keyed by path, so that nothing typed or focused on one page carries over to another.
    const page = h("div", { class: "page", "data-key": route.path.join("/") }, body);
    if (refreshMs === null) replaceKeepingFilter(main, page);
    else patchChildren(main, [page]);
    document.title = `${title} · deltafan`;
    if (this.#shown && placeOf(this.#shown.route) !== placeOf(route)) scrollTo(0, 0);
    if (hadFocus && document.activeElement === document.body) main.focus({ preventScroll: true });
    this.#shown = { address: addressOf(route), route, at };
  }
}

/** Someone who is typing into a page's filter goes on where they were. @param {Element} main @param {Element} page */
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

/** What is read from the top when it changes. @param {Route} route */
function placeOf({ path, query: { after, before, page, key } }) {
  return href(path, { after, before, page, key });
}

/** @param {string} title @param {string} text @returns {View} */
function textView(title, text) {
  return { title, body: [h("h1", {}, title), h("p", { class: "muted" }, text)], refreshMs: null };
}

/** Without words, takes the banner away. @param {(Child | "")[]} words */
export function showOutage(...words) {
  patchChildren(byId("outage"), [...h("p", {}, ...words).childNodes]);
}
