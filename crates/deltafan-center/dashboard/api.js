/** Calls to the center. Paths are relative, so the dashboard also works below a proxy's prefix. */
/** @import { ChannelResources, Commands, EdgeDetail, MessageResults, Resources } from "./api-types.js" */
/** @import { Query } from "./route.js" */
import { noteCenterTime } from "./format.js";
import { queryString } from "./route.js";

const READ_TIMEOUT_MS = 15_000;
const TRANSFER_TIMEOUT_MS = 120_000;
/**
 * Matches an empty, `.` or `..` segment of a key. A proxy that strips a prefix normalizes these,
 * and would then ask for another key.
 */
const ODD_SEGMENT = /(^|\/)\.{0,2}(\/|$)/;

/** @typedef {{ key: string, line?: number, column?: number }} Fault Where a value does not parse. */
/** @typedef {{ code: string, message: string } & Partial<Fault>} ErrorBody */

/** A call that the center refused, or that got no response from it. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message @param {ErrorBody} [body] Absent if the center did not respond. */
  constructor(status, message, body) {
    super(message);
    this.status = status;
    this.code = body?.code;
    /** @type {Fault | undefined} */
    this.fault =
      body?.key === undefined ? undefined : { key: body.key, line: body.line, column: body.column };
  }

  /** Whether the same call may succeed in a moment. */
  get isOutage() {
    return this.status >= 500 || this.status === 429;
  }

  /**
   * Whether the center refused the call without handling it. Such a refusal tells nothing about an
   * earlier attempt.
   */
  get isBeforeHandling() {
    return this.isOutage || this.status === 401 || this.status === 403 || this.status === 408;
  }

  /** Whether the write may have happened in spite of this refusal. */
  get mayHaveHappened() {
    return this.isOutage && (this.code === undefined || this.code === "outcome_unknown");
  }
}

/** @typedef {Record<string, unknown>} Responses The bodies that a page was drawn from, by path. */

/** The center's API, as one token sees it. */
export class Api {
  #token;
  /** @param {string} path @param {AbortSignal} [signal] @returns {Promise<unknown>} */
  #read = (path, signal) => this.#call(path, { signal }, READ_TIMEOUT_MS, (it) => it.json());

  /** @param {string} token */
  constructor(token) {
    this.#token = token;
  }

  /**
   * A copy of this API that also stores each body that it reads in `responses`. Its reads are
   * cancelled by `signal`.
   * @param {Responses} responses
   * @param {AbortSignal} signal
   */
  recording(responses, signal) {
    const api = new Api(this.#token);
    api.#read = async (path) => (responses[path] = await this.#read(path, signal));
    return api;
  }

  /**
   * A copy of this API that reads from `responses`, and never from the center.
   * @param {Responses} responses
   */
  replaying(responses) {
    const api = new Api(this.#token);
    api.#read = (path) =>
      path in responses ? Promise.resolve(responses[path]) : Promise.reject(noResponse());
    return api;
  }

  /** @template {keyof Resources} Path @param {Path} path @param {Query} [query] */
  get(path, query) {
    return /** @type {Promise<Resources[Path]>} */ (this.#read(path + queryString(query)));
  }

  /**
   * @template {keyof ChannelResources} Path
   * @param {string} channel @param {Path} path @param {Query} [query]
   */
  channel(channel, path, query) {
    const body = this.#read(channelPath(channel, path, query));
    return /** @type {Promise<ChannelResources[Path]>} */ (body);
  }

  /** @param {string} id */
  edge(id) {
    return /** @type {Promise<EdgeDetail>} */ (this.#read(`edges/${encodeURIComponent(id)}`));
  }

  /** @param {string} channel @param {number} number @param {Query} query */
  results(channel, number, query) {
    const body = this.#read(channelPath(channel, `/messages/${number}/results`, query));
    return /** @type {Promise<MessageResults>} */ (body);
  }

  /**
   * Reads a key's value. Values are never recorded, since they may be secret.
   * @param {string} channel
   * @param {string} key
   * @param {number} version
   */
  async value(channel, key, version) {
    if (/^\.\.?$/.test(key) || (location.pathname !== "/" && ODD_SEGMENT.test(key))) {
      throw new Error("This key would be altered as part of an address. Use `deltafan get`.");
    }
    const path = channelPath(channel, `/keys/${encodeURIComponent(key)}`, { version });
    return new Uint8Array(
      await this.#call(path, {}, TRANSFER_TIMEOUT_MS, (response) => response.arrayBuffer()),
    );
  }

  /**
   * @template {keyof Commands} Command
   * @param {string} channel @param {Command} command
   * @param {object} [body] Names what the operator saw, so that the center can refuse if that has changed.
   * @param {string} [idempotencyKey] A repeat with the same key gets the first reply again.
   */
  command(channel, command, body, idempotencyKey) {
    const init = {
      method: "POST",
      body: JSON.stringify(body),
      headers: idempotencyKey === undefined ? undefined : { "idempotency-key": idempotencyKey },
    };
    const path = channelPath(channel, `/${command}`);
    const reply = this.#call(path, init, TRANSFER_TIMEOUT_MS, (response) => response.json());
    return /** @type {Promise<Commands[Command]>} */ (reply);
  }

  /**
   * @template Body
   * @param {string} path
   * @param {{ method?: string, body?: string, headers?: Record<string, string>, signal?: AbortSignal }} init
   * @param {number} timeoutMs @param {(response: Response) => Promise<Body>} readBody
   */
  async #call(path, init, timeoutMs, readBody) {
    const timeout = AbortSignal.timeout(timeoutMs);
    const response = await fetch(`v1/${path}`, {
      ...init,
      headers: { ...init.headers, authorization: `Bearer ${this.#token}` },
      cache: "no-store",
      signal: init.signal ? AbortSignal.any([init.signal, timeout]) : timeout,
    }).catch(() => Promise.reject(noResponse()));
    noteCenterTime(response.headers.get("date"));
    if (response.ok) return readBody(response).catch(() => Promise.reject(noResponse()));

    /** @type {unknown} */
    const body = await response.json().catch(() => null);
    const { error } = /** @type {{ error?: ErrorBody }} */ (body ?? {});
    const message = error?.message ?? `A proxy before the center answered ${response.status}.`;
    throw new Refusal(response.status, message, error);
  }
}

/** @param {string} channel @param {string} path @param {Query} [query] */
function channelPath(channel, path, query) {
  return `channels/${encodeURIComponent(channel)}${path}${queryString(query)}`;
}

function noResponse() {
  return new Refusal(503, "The center did not answer.");
}

/**
 * Makes a handler for `catch` that turns a refusal with one of these codes into null.
 * @param {string[]} codes
 */
export function nullIf(...codes) {
  return (/** @type {unknown} */ thrown) => {
    if (thrown instanceof Refusal && codes.includes(thrown.code ?? "")) return null;
    throw thrown;
  };
}

/**
 * The cause as a sentence. Only a few common first words are capitalized, since any other may be a
 * name.
 * @param {unknown} thrown
 */
export function messageOf(thrown) {
  const message = thrown instanceof Error ? thrown.message : String(thrown);
  return message.replace(/^(the|this|there|a|an|only|version) /, capitalize).replace(/\.?$/, ".");
}

/** @param {string} word */
function capitalize(word) {
  return word.charAt(0).toUpperCase() + word.slice(1);
}
