/** Keeps the page that the address names on screen, and fresh. */
/** @import { Route } from "./route.js" */
/** @import { Session } from "./session.js" */
/** @import { Leaf } from "./dom.js" */
import { messageOf, Refusal } from "./api.js";
import { byId, h, patchChildren } from "./dom.js";
import { pageFor } from "./pages/index.js";
import { currentRoute } from "./route.js";

/** @typedef {Session & { route: Route, refresh: () => void }} Context */
/** @typedef {{ title: string, body: Leaf[], refreshMs: number | null }} View */

/** Waits this many times as long as a refresh took, so that a busy center is asked less often. */
const REST_FACTOR = 5;
const LONGEST_REST_MS = 30_000;
const RETRY_MS = 2000;

export class LivePage {
  #session;
  #onSignedOut;
  #turn = 0;
  #timer = 0;
  /** @type {{ hash: string, path: string } | undefined} */
  #shown;

  /** @param {Session} session @param {(reason: string) => void} onSignedOut */
  constructor(session, onSignedOut) {
    this.#session = session;
    this.#onSignedOut = onSignedOut;
  }

  refresh = () => void this.#load();

  /** Also discards an answer that is on its way. */
  pause() {
    clearTimeout(this.#timer);
    this.#turn++;
  }

  async #load() {
    this.pause();
    const turn = this.#turn;
    const route = currentRoute();
    const startedAtMs = performance.now();
    /** @type {number | null} */
    let refreshMs = RETRY_MS;
    try {
      const view = await pageFor({ ...this.#session, route, refresh: this.refresh });
      if (turn !== this.#turn) return;
      this.#show(route, view);
      refreshMs = view.refreshMs;
    } catch (thrown) {
      if (turn !== this.#turn) return;
      this.#showFailure(route, thrown);
    }
    if (refreshMs === null || turn !== this.#turn || document.hidden) return;
    const restMs = Math.min(REST_FACTOR * (performance.now() - startedAtMs), LONGEST_REST_MS);
    this.#timer = setTimeout(this.refresh, Math.max(refreshMs, restMs));
  }

  /** @param {Route} route @param {unknown} thrown */
  #showFailure(route, thrown) {
    const status = thrown instanceof Refusal ? thrown.status : 503;
    if (status === 401) {
      this.#onSignedOut(messageOf(thrown));
    } else if (status >= 500 && this.#shown?.hash === location.hash) {
      // During an outage the last figures are worth more than an error page.
      showOutage(`${messageOf(thrown)} These figures are not current. Trying again…`);
    } else {
      const title = { 403: "Not allowed", 404: "Not found" }[status] ?? "This page cannot be shown";
      const body = [h("h1", {}, title), h("p", { class: "muted" }, messageOf(thrown))];
      this.#show(route, { title, body, refreshMs: null });
    }
  }

  /** @param {Route} route @param {View} view */
  #show(route, { title, body }) {
    const main = byId("main");
    const path = route.path.join("/");
    const hadFocus = document.activeElement !== document.body;
    // Keyed by path, so that nothing typed or focused on one page carries over to another.
    patchChildren(main, [h("div", { class: "page", "data-key": path }, body)]);
    document.title = `${title} · deltafan`;
    showOutage("");
    if (this.#shown && this.#shown.path !== path) scrollTo(0, 0);
    if (hadFocus && document.activeElement === document.body) main.focus({ preventScroll: true });
    this.#shown = { hash: location.hash, path };
  }
}

/** @param {string} message */
export function showOutage(message) {
  const banner = byId("outage");
  if (banner.textContent !== message) banner.textContent = message;
}
