/** The responses behind the pages last seen, to draw them again while the center is away. */
/** @import { Responses } from "./api.js" */
import { stored, store } from "./storage.js";

/** @typedef {{ at: string, responses: Responses }} Visit */

const MOST_PAGES = 12;
const STORAGE_NAME = "recent";

export class RecentPages {
  /** By address, oldest first. */
  #visits = new Map(/** @type {[string, Visit][] | null} */ (stored(STORAGE_NAME)));

  /** @param {string} address */
  get(address) {
    return this.#visits.get(address);
  }

  /** @param {string} address @param {Visit} visit */
  set(address, visit) {
    this.#visits.delete(address);
    this.#visits = new Map([...this.#visits.set(address, visit)].slice(-MOST_PAGES));
  }

  /** Lets them outlast a reload. */
  save() {
    store(STORAGE_NAME, [...this.#visits]);
  }
}
