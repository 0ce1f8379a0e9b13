/** Changes to a channel that are not yet published. They stay in this tab. */
/** @import { KeyInfo } from "./api-types.js" */
import { clearStorage, store, stored, storedNames } from "./storage.js";

/**
 * @typedef {object} Change
 * @property {string} key
 * @property {string | null} base64 Null deletes the key.
 * @property {number} version The version in which the key was changed.
 * @property {KeyInfo | null} was What that version had under the key.
 */
/**
 * The fields of the form that publishes a draft.
 * @typedef {object} Release
 * @property {string} note
 * @property {string} how One of `policy`, `now` and `waves`, or empty before the form was shown.
 * @property {string} waves
 * @property {string} bake
 * @property {string} gate
 * @property {string} onFailure
 * @property {boolean} [sawPolicy] Whether the channel had a policy when the form was last shown.
 */

/** @type {Release} */
const NO_RELEASE = { note: "", how: "", waves: "", bake: "", gate: "", onFailure: "rollback" };
const STORAGE_PREFIX = "draft:";
/** @type {Map<string, Draft>} */
const drafts = new Map();

export class Draft {
  #storageName;
  /** @type {Map<string, Change>} */
  #changes;
  #release;
  #isSecret = false;
  #isStored = true;

  /**
   * A secret channel's draft is kept only in memory.
   * @param {{ channel: string, secret: boolean }} info
   */
  static of({ channel, secret: isSecret }) {
    const draft = drafts.get(channel) ?? new Draft(channel);
    drafts.set(channel, draft);
    if (draft.#isSecret !== isSecret) {
      draft.#isSecret = isSecret;
      draft.#save();
    }
    return draft;
  }

  static wouldBeLostByReload() {
    return [...drafts.values()].some((draft) => !draft.outlastsReload);
  }

  static forgetAll() {
    drafts.clear();
    clearStorage(STORAGE_PREFIX);
  }

  /** Whose drafts this tab holds, if it holds any. */
  static author() {
    const holdsAny = Draft.wouldBeLostByReload() || storedNames(STORAGE_PREFIX).length > 0;
    return holdsAny ? /** @type {string | null} */ (stored("author")) : null;
  }

  /**
   * Makes `author` the owner of this tab's drafts. Those of another author are discarded, since
   * they may hold what this one must not see.
   * @param {string} author
   */
  static handTo(author) {
    if ((Draft.author() ?? author) !== author) Draft.forgetAll();
    store("author", author);
  }

  /** @param {string} channel */
  constructor(channel) {
    this.#storageName = STORAGE_PREFIX + channel;
    const saved = /** @type {{ changes: Change[], release: Release } | null} */ (
      stored(this.#storageName)
    );
    this.#changes = new Map(saved?.changes.map((change) => [change.key, change]));
    this.#release = saved?.release ?? NO_RELEASE;
  }

  /** The changes, sorted by key. */
  get changes() {
    return [...this.#changes.values()].sort((left, right) => (left.key < right.key ? -1 : 1));
  }

  /** The version that must still be the newest when the draft is published. */
  get base() {
    return Math.min(...this.changes.map(({ version }) => version));
  }

  get outlastsReload() {
    return this.#isStored || this.#changes.size === 0;
  }

  /** How it is to be published, as far as the form has been filled in. */
  get release() {
    return this.#release;
  }

  set release(release) {
    this.#release = release;
    this.#save();
  }

  /** @param {string} key */
  changeOf(key) {
    return this.#changes.get(key);
  }

  /** Deleting a key that the channel does not have is no change. @param {Change} change */
  put(change) {
    if (change.base64 === null && change.was === null) this.#changes.delete(change.key);
    else this.#changes.set(change.key, change);
    this.#save();
  }

  /** @param {string} key */
  drop(key) {
    this.#changes.delete(key);
    this.#save();
  }

  clear() {
    this.#changes.clear();
    this.#save();
  }

  #save() {
    // The note and the plan were chosen for these changes, so they are reset when the last change
    // is gone.
    if (this.#changes.size === 0) this.#release = NO_RELEASE;
    const isKept = !this.#isSecret && this.#changes.size > 0;
    const saved = isKept ? { changes: this.changes, release: this.#release } : null;
    this.#isStored = store(this.#storageName, saved) && isKept;
  }
}

/** @param {Change} change */
export function kindOf({ base64, was }) {
  if (base64 === null) return "deleted";
  return was === null ? "added" : "changed";
}

/** The size of the new value. @param {Change} change */
export function sizeOf({ base64 }) {
  return base64 === null ? null : Math.floor((base64.replace(/==?$/, "").length * 3) / 4);
}
