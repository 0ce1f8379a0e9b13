/** The responses behind the pages last seen, to draw them again while the center is away. */
/** @import { Responses } from "./api.js" */
import { stored, store } from "./storage.js";

/** @typedef {{ at: string, responses: Responses }} Visit */

const MAX_PAGES = 12;
const STORAGE_NAME = "recent";

export class RecentPages {
  /** The visits by address, oldest first. */
  #visits = new Map(/** @type {[string, Visit][] | null} */ (stored(STORAGE_NAME)));

  /** @param {string} address */
  get(address) {
    return this.#visits.get(address);
  }

  /** @param {string} address @param {Visit} visit */
  set(address, visit) {
    // A map keeps the order of insertion, so deleting first moves the address to the end.
    this.#visits.delete(address);
    this.#visits.set(address, visit);
    this.#visits = new Map([...this.#visits].slice(-MAX_PAGES));
  }

  /** Stores the visits, so that they outlast a reload. */
  save() {
    store(STORAGE_NAME, [...this.#visits]);
  }
}
