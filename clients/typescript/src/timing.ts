import { DeltafanError } from "./error.js";

/** Timers misfire past 2^31 ms. */
const LONGEST_TIMER_MS = 2 ** 30;

/** A random time between half of `durationMs` and all of it, so that a fleet spreads out. */
export function jittered(durationMs: number): number {
  return durationMs * (0.5 + Math.random() / 2);
}

/** Waits that double from `firstMs` up to `longestMs`. */
export class Backoff {
  readonly #firstMs: number;
  readonly #longestMs: number;
  #nextMs: number;

  constructor(firstMs: number, longestMs: number) {
    this.#firstMs = firstMs;
    this.#longestMs = longestMs;
    this.#nextMs = firstMs;
  }

  nextMs(): number {
    const waitMs = jittered(this.#nextMs);
    this.#nextMs = Math.min(this.#nextMs * 2, this.#longestMs);
    return waitMs;
  }

  reset(): void {
    this.#nextMs = this.#firstMs;
  }
}

/** Waits, or returns early once `signal` aborts. */
export async function sleep(durationMs: number, signal: AbortSignal): Promise<void> {
  for (let leftMs = durationMs; leftMs > 0 && !signal.aborted; leftMs -= LONGEST_TIMER_MS) {
    await new Promise<void>((resolve) => {
      const wake = (): void => {
        clearTimeout(timer);
        signal.removeEventListener("abort", wake);
        resolve();
      };
      const timer = setTimeout(wake, Math.min(leftMs, LONGEST_TIMER_MS));
      signal.addEventListener("abort", wake);
    });
  }
}

/** A signal that aborts with its parent, or when a server stays silent for too long. */
export class Watchdog {
  readonly #controller = new AbortController();
  readonly signal = this.#controller.signal;
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(parent: AbortSignal | undefined) {
    // AbortSignal.any would keep every child alive for as long as the parent in Node 20.
    const follow = (): void => {
      this.stop(parent?.reason);
    };
    parent?.addEventListener("abort", follow);
    this.signal.addEventListener("abort", () => parent?.removeEventListener("abort", follow));
    if (parent?.aborted) follow();
  }

  /** Allows `silenceMs` of silence from now. */
  allow(silenceMs: number): void {
    clearTimeout(this.#timer);
    if (this.signal.aborted) return;
    this.#timer = setTimeout(() => {
      this.stop(new DeltafanError("timeout", `the relay said nothing for ${silenceMs} ms`));
    }, silenceMs);
  }

  stop(reason?: unknown): void {
    clearTimeout(this.#timer);
    this.#controller.abort(reason);
  }
}
