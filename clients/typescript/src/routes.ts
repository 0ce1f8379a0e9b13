import { Backoff } from "./timing.js";
import type { TransportName } from "./transports/transport.js";

export interface Route {
  readonly relay: URL;
  readonly transport: TransportName;
}

/** A relay that failed or lost the center is not moved to for this long. */
export const TROUBLE_MS = 60_000;
/** A connection that lasted this long was sound, and its end starts the backoff afresh. */
const SOUND_MS = 10_000;

/** Between tries with a token that is refused. A day of them stays under 1 MB. */
export function refusedBackoff(firstMs = 1000): Backoff {
  return new Backoff(firstMs, 40 * 60 * 1000);
}

/** Chooses what to try next: every relay over the best transport, then over the next best. */
export class Routes {
  readonly #relays: readonly URL[];
  readonly #transports: readonly TransportName[];
  readonly #backoff = new Backoff(250, 30_000);
  readonly #troubledAtMs = new Map<URL, number>();
  readonly #refusedBackoff = refusedBackoff();
  #refusals = 0;
  #firstRelay = 0;
  #failures = 0;

  constructor(relays: readonly URL[], transports: readonly TransportName[]) {
    this.#relays = relays;
    this.#transports = transports;
  }

  get current(): Route {
    const count = this.#relays.length;
    const relay = this.#relays[(this.#firstRelay + this.#failures) % count];
    const transport = this.#transports[Math.floor(this.#failures / count)];
    if (!relay || !transport) throw new TypeError("an edge needs a relay and a transport");
    return { relay, transport };
  }

  get onFallback(): boolean {
    return this.#failures >= this.#relays.length;
  }

  /** The relays that are listed before the current one, which the edge would rather use. */
  get earlierRelays(): readonly URL[] {
    return this.#relays.slice(0, this.#relays.indexOf(this.current.relay));
  }

  moveTo(relay: URL): void {
    this.#firstRelay = this.#relays.indexOf(relay);
    this.#failures = 0;
  }

  /** The current route never worked. Gives the time to wait before the next. */
  failed(nowMs: number): number {
    this.#troubledAtMs.set(this.current.relay, nowMs);
    this.#failures = (this.#failures + 1) % (this.#relays.length * this.#transports.length);
    return this.#failures === 0 ? this.#backoff.nextMs() : 0;
  }

  /** The current route worked, and then broke. Gives the time to wait before the next. */
  broke(lastedMs: number): number {
    this.#leave(lastedMs);
    return this.#backoff.nextMs();
  }

  /** The current relay has refused the token. Gives the time to wait before the next. */
  refused(lastedMs: number): number {
    this.#leave(lastedMs);
    // One relay may be out of date, so each is asked before the pauses begin.
    return ++this.#refusals < this.#relays.length ? 0 : this.#refusedBackoff.nextMs();
  }

  /** Goes back to the best transport, on the same relay. */
  restart(): void {
    this.#firstRelay = (this.#firstRelay + this.#failures) % this.#relays.length;
    this.#failures = 0;
  }

  /** The current relay has lost the center. Says whether another is worth trying. */
  shouldLeaveStale(nowMs: number): boolean {
    this.#troubledAtMs.set(this.current.relay, nowMs);
    return this.#relays.some(
      (relay) => nowMs - (this.#troubledAtMs.get(relay) ?? -Infinity) >= TROUBLE_MS,
    );
  }

  #leave(lastedMs: number): void {
    if (lastedMs >= SOUND_MS) {
      this.#backoff.reset();
      this.#refusedBackoff.reset();
      this.#refusals = 0;
    }
    this.restart();
    this.#firstRelay++;
  }
}
