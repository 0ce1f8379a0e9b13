/** Where an edge starts: at its stored cursor, or else by what it has seen and what the center knows. */
import { DeltafanError, describe } from "../error.js";
import type { LocalCopy } from "../local-copy.js";
import type { Subscription } from "../subscription.js";
import { Backoff, sleep } from "../timing.js";
import { exchange } from "../transports/http.js";
import { asCount, asObject } from "../wire.js";
import type { Policy } from "./options.js";
import { Progress } from "./progress.js";

const MAY_HAVE_BEGUN = "the edge has lost its cursor, and may have begun this message before";

/** What the center knows of an edge. */
interface StartingPoint {
  readonly cursor: number;
  /** The newest message's number when the center first saw the edge. */
  readonly joined: number;
}

export class Start {
  readonly #policy: Policy;
  readonly #copy: LocalCopy;
  readonly #subscription: Subscription;
  readonly #onError: (error: DeltafanError) => void;
  #firstOffer: number | undefined;
  #loading: Promise<Progress | undefined> | undefined;
  /** A relay has said that nothing was published yet, so the edge came before every message. */
  #sawNoVersion = false;

  constructor(
    policy: Policy,
    copy: LocalCopy,
    subscription: Subscription,
    onError: (error: DeltafanError) => void,
  ) {
    this.#policy = policy;
    this.#copy = copy;
    this.#subscription = subscription;
    this.#onError = onError;
  }

  /** Takes the version that a relay has for this edge. Only the first call counts. */
  noteOffer(version: number): void {
    this.#firstOffer ??= version;
    this.#loading ??= this.#load();
  }

  /** Takes the first version to be run, and its `last`. Throws only once the subscription is closed. */
  async find(version: number, last: number): Promise<Progress> {
    const stored = await (this.#loading ??= this.#load());
    if (stored) return stored;
    const point = (await this.#askCenter()) ?? { cursor: 0, joined: last };
    const skipsOld = this.#policy.startAt === "now" && !this.#sawNoVersion;
    const progress =
      point.cursor > 0
        ? new Progress(point.cursor, "unknown")
        : new Progress(skipsOld ? point.joined : 0, "expired");

    // If the center knew this id before a waiting message was sent, that may have reached a storage
    // that is gone. It may even be the factory reset that erased it.
    const waiting = version === this.#firstOffer && !this.#sawNoVersion ? last : 0;
    const hadEarlierLife = point.cursor > 0 || point.joined < waiting;
    if (this.#policy.atMostOnce && hadEarlierLife) {
      progress.finish(waiting, "unknown", MAY_HAVE_BEGUN);
    }
    return progress;
  }

  async #load(): Promise<Progress | undefined> {
    const stored = await this.#copy.load("cursor", (record) =>
      record.sawNoVersion === true ? "saw no version" : Progress.from(record),
    );
    if (stored instanceof Progress) return stored;
    this.#sawNoVersion = stored !== undefined || this.#firstOffer === 0;
    if (this.#sawNoVersion && stored === undefined) {
      // The edge may sleep until a message has been sent.
      await this.#copy.save("cursor", () => ({ number: 0, sawNoVersion: true }));
    }
    return undefined;
  }

  /** Asks until the center answers. Gives nothing for an observer, of which it knows nothing. */
  async #askCenter(): Promise<StartingPoint | undefined> {
    const { channel, closed, receiver } = this.#subscription;
    const backoff = new Backoff(250, 30_000);
    for (let pauseMs = 0; ; pauseMs = backoff.nextMs()) {
      await sleep(pauseMs, closed);
      closed.throwIfAborted();
      const endpoint = receiver.upstream?.endpoint;
      if (!endpoint) continue;
      if (endpoint.identity.edge === undefined) return undefined;
      try {
        const text = await exchange(endpoint, `v1/channels/${channel}/cursor`, {}, closed);
        const known = asObject(JSON.parse(text));
        return { cursor: asCount(known.cursor), joined: asCount(known.joined) };
      } catch (cause) {
        closed.throwIfAborted();
        const message = `${channel} waits to learn where this edge left off: ${describe(cause)}`;
        this.#onError(new DeltafanError("no_cursor", message, { channel, cause }));
      }
    }
  }
}
