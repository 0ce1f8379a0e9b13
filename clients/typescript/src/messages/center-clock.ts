/**
 * What an edge knows of the center's time, by which messages expire.
 *
 * A relay read the time at some moment between the question and the reply, and the edge's own clocks
 * may drift afterwards. So the edge knows only an earliest and a latest time. It begins a message if
 * the latest is before the expiry, gives it up if the earliest is not, and otherwise asks again.
 */
import { DeltafanError, describe } from "../error.js";
import type { Subscription } from "../subscription.js";
import { Backoff, Watchdog, sleep } from "../timing.js";
import { address, readText, refusal } from "../transports/http.js";
import type { Endpoint } from "../transports/transport.js";
import { asCount, asObject } from "../wire.js";

/** Whether a message may still be begun. */
export type Verdict = "live" | "expired" | "unknown";

/** How far a steady clock may be off: 17 s a day. */
const DRIFT = 1 / 5000;
/** The center's clock may have been set back, so a message is given up only this soon after a question. */
const RECENT_MS = 10_000;
/** A date that falls behind the steady clock by more than this was set back. */
const SET_BACK_MS = 1000;
const BODY_LIMIT_BYTES = 1024;

interface Reading {
  readonly centerMs: number;
  /** By `performance.now`, which may stand still while the machine is suspended. */
  readonly askedAtMs: number;
  readonly repliedAtMs: number;
  /** By `Date.now`, which goes on then. Only the difference is used, so the date may be wrong. */
  readonly askedAtDateMs: number;
}

export class CenterClock {
  readonly #subscription: Subscription;
  readonly #onError: (error: DeltafanError) => void;
  readonly #backoff = new Backoff(200, 10_000);
  #reading: Reading | undefined;
  /** The connection on which the last question was asked. */
  #endpoint: Endpoint | undefined;
  #question: Promise<void> | undefined;
  #questions = 0;
  #endedAtMs = -Infinity;
  #askAgainAtMs = 0;
  #failure: unknown;
  /** The relay has no such call. But it has the center, which deletes what expires. */
  #reliesOnDeletions = false;

  constructor(subscription: Subscription, onError: (error: DeltafanError) => void) {
    this.#subscription = subscription;
    this.#onError = onError;
  }

  /** Asks on each new connection. The machine may have been paused before it, unseen by its clocks. */
  noteConnection(): void {
    if (this.#subscription.receiver.upstream?.endpoint !== this.#endpoint) this.#ask();
  }

  verdict(expiryMs: number): Verdict {
    const reading = this.#reading;
    if (this.#question) return "unknown";
    const isRecent = performance.now() - this.#endedAtMs <= RECENT_MS;
    if (!reading) return this.#reliesOnDeletions && isRecent ? "live" : "unknown";
    if (latestMs(reading) < expiryMs) return "live";
    return isRecent && earliestMs(reading) >= expiryMs ? "expired" : "unknown";
  }

  /** Waits for the end of one question. Call it after the verdict `unknown`. */
  async seekTime(): Promise<void> {
    const { channel, closed } = this.#subscription;
    if (!this.#question) await sleep(this.#askAgainAtMs - performance.now(), closed);
    closed.throwIfAborted();
    if (!this.#question) this.#ask();
    await this.#question;
    closed.throwIfAborted();
    const cause = this.#failure;
    if (cause === undefined) return;
    const message = `${channel} cannot learn the center's time, so messages that may have expired wait: ${describe(cause)}`;
    this.#onError(new DeltafanError("no_time", message, { channel, cause }));
  }

  #ask(): void {
    this.#endpoint = this.#subscription.receiver.upstream?.endpoint;
    this.#question = this.#exchange(this.#endpoint, ++this.#questions);
  }

  async #exchange(endpoint: Endpoint | undefined, serial: number): Promise<void> {
    const askedAtMs = performance.now();
    const askedAtDateMs = Date.now();
    let centerMs: number | undefined;
    let failure: unknown;
    try {
      centerMs = await fetchTime(endpoint, this.#subscription.closed);
    } catch (cause) {
      failure = cause;
    }
    if (serial !== this.#questions) {
      // The reply to a replaced question still counts if it shows that the time is later than the edge believes.
      if (centerMs !== undefined && (!this.#reading || latestMs(this.#reading) < centerMs)) {
        this.#reading = { centerMs, askedAtMs, askedAtDateMs, repliedAtMs: performance.now() };
        // The clock may have been set back since, so ask again before any message is given up.
        if (!this.#question) this.#ask();
      }
      return;
    }
    this.#question = undefined;
    this.#failure = failure;
    this.#reliesOnDeletions = centerMs === undefined && failure === undefined;
    this.#endedAtMs = performance.now();
    if (centerMs !== undefined) {
      this.#reading = { centerMs, askedAtMs, askedAtDateMs, repliedAtMs: this.#endedAtMs };
      this.#backoff.reset();
    }
    this.#askAgainAtMs = this.#endedAtMs + this.#backoff.nextMs();
  }
}

function earliestMs({ centerMs, repliedAtMs }: Reading): number {
  return centerMs + (performance.now() - repliedAtMs) * (1 - DRIFT);
}

function latestMs({ centerMs, askedAtMs, askedAtDateMs }: Reading): number {
  const steadyMs = performance.now() - askedAtMs;
  const byDateMs = Date.now() - askedAtDateMs;
  // A date that was set back could hide a suspension of any length.
  if (byDateMs < steadyMs * (1 - DRIFT) - SET_BACK_MS) return Infinity;
  return centerMs + Math.max(steadyMs, byDateMs) * (1 + DRIFT);
}

/** Gives nothing if the relay has the center but no such call. The request needs no token. */
async function fetchTime(
  endpoint: Endpoint | undefined,
  closed: AbortSignal,
): Promise<number | undefined> {
  if (!endpoint) throw new Error("there is no connection");
  const watchdog = new Watchdog(closed);
  watchdog.allow(endpoint.timeoutMs);
  try {
    const response = await fetch(address(endpoint.relay, "v1/time"), { signal: watchdog.signal });
    if (response.status === 404 && !response.headers.has("deltafan-stale")) return undefined;
    if (!response.ok) throw await refusal(response);
    return asCount(asObject(JSON.parse(await readText(response, BODY_LIMIT_BYTES))).now_ms);
  } finally {
    watchdog.stop();
  }
}
