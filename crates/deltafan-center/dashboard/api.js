/** Calls to the center. Paths are relative, so the dashboard also works below a proxy's prefix. */
/** @import { ChannelResources, EdgeDetail, Resources } from "./api-types.js" */
/** @import { Query } from "./route.js" */
import { noteCenterTime } from "./format.js";
import { queryString } from "./route.js";

const TIMEOUT_MS = 15_000;

/** A refusal by the center. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The center's API, as one token sees it. */
export class Api {
  #token;

  /** @param {string} token */
  constructor(token) {
    this.#token = token;
  }

  /** @template {keyof Resources} Path @param {Path} path @param {Query} [query] */
  get(path, query) {
    return /** @type {Promise<Resources[Path]>} */ (this.#call(path + queryString(query)));
  }

  /**
   * @template {keyof ChannelResources} Path
   * @param {string} channel @param {Path} path @param {Query} [query]
   */
  channel(channel, path, query) {
    const answer = this.#call(
      `channels/${encodeURIComponent(channel)}${path}${queryString(query)}`,
    );
    return /** @type {Promise<ChannelResources[Path]>} */ (answer);
  }

  /** @param {string} id */
  edge(id) {
    return /** @type {Promise<EdgeDetail>} */ (this.#call(`edges/${encodeURIComponent(id)}`));
  }

  /**
   * @param {string} channel
   * @param {"rollback" | "rollout/promote" | "rollout/abort"} command
   * @param {object} body Names what the operator saw, so that a repeat or a race is refused.
   */
  command(channel, command, body) {
    const init = { method: "POST", body: JSON.stringify(body) };
    return this.#call(`channels/${encodeURIComponent(channel)}/${command}`, init);
  }

  /** @param {string} path @param {RequestInit} [init] @returns {Promise<unknown>} */
  async #call(path, init) {
    const response = await fetch(`v1/${path}`, {
      ...init,
      headers: { authorization: `Bearer ${this.#token}` },
      cache: "no-store",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    }).catch((/** @type {unknown} */ cause) => {
      throw new Error("The center did not answer.", { cause });
    });
    noteCenterTime(response.headers.get("date"));
    if (response.ok) return response.json();

    /** @type {unknown} */
    const body = await response.json().catch(() => null);
    const message = /** @type {{ error?: { message?: string } } | null} */ (body)?.error?.message;
    throw new Refusal(response.status, message ?? `The center answered ${response.status}.`);
  }
}

/** @param {unknown} thrown */
export function messageOf(thrown) {
  return thrown instanceof Error ? thrown.message : String(thrown);
}
