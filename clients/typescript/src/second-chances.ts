import type { PartialBlob } from "./blobs/blob.js";
import type { Held } from "./rule.js";
import { Backoff } from "./timing.js";

interface Options {
  readonly newest: Held;
  /** Gives the last version that the fleet accepted, if there is one to be had. It never rejects. */
  fetch(blobs: Map<string, PartialBlob>, signal: AbortSignal): Promise<Held | undefined>;
  give(held: Held): void;
}

/**
 * What to give a handler that has applied nothing, and has rejected the newest version. The cause
 * may be that version, or a service that has yet to start. So the newest version and the fallback
 * take turns until this is stopped.
 */
export class SecondChances {
  readonly #options: Options;
  readonly #backoff = new Backoff(1000, 30_000);
  readonly #stopping = new AbortController();
  /** Lets a download of the fallback go on where it broke. */
  readonly #blobs = new Map<string, PartialBlob>();
  #fallback: Held | undefined;
  #isFetching = false;
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(options: Options) {
    this.#options = options;
  }

  rejected(held: Held): void {
    const { newest } = this.#options;
    const next = held === newest ? (this.#fallback ?? newest) : newest;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#options.give(next), this.#backoff.nextMs());
    if (!this.#fallback && !this.#isFetching) void this.#fetch();
  }

  stop(): void {
    clearTimeout(this.#timer);
    this.#stopping.abort();
  }

  async #fetch(): Promise<void> {
    const { signal } = this.#stopping;
    this.#isFetching = true;
    this.#fallback = await this.#options.fetch(this.#blobs, signal);
    this.#isFetching = false;
    if (!this.#fallback || signal.aborted) return;
    clearTimeout(this.#timer);
    this.#options.give(this.#fallback);
  }
}
