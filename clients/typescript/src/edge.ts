import { Downloads } from "./blobs/downloads.js";
import type { Content } from "./content.js";
import { Dialer } from "./dialer.js";
import { DeltafanError } from "./error.js";
import { LocalCopy, type EdgeStorage } from "./local-copy.js";
import {
  policyOf,
  type BatchHandlers,
  type MessageHandlers,
  type MessageOptions,
} from "./messages/options.js";
import { Runner } from "./messages/runner.js";
import { RELEASE } from "./release.js";
import { Routes } from "./routes.js";
import {
  Subscription,
  type Handler,
  type ReadBack,
  type SubscriptionOptions,
} from "./subscription.js";
import { TokenKeeper } from "./token-keeper.js";
import type { Token, TokenSource } from "./token.js";
import { baseAddress } from "./transports/http.js";
import type { TransportName } from "./transports/transport.js";
import { checkName } from "./wire.js";

export interface EdgeOptions {
  /** The relays' `http://` or `https://` base addresses, tried in this order. */
  readonly relays: readonly string[];
  readonly token: TokenSource;
  /** By default the token's edge. With neither, this is an observer, which nobody tracks. */
  readonly id?: string;
  readonly labels?: Readonly<Record<string, string>>;
  /** Best first. By default WebSocket, then SSE, then pull. */
  readonly transports?: readonly TransportName[];
  /** Keeps content, cursors, unfinished downloads and new tokens across restarts. */
  readonly storage?: EdgeStorage;
  /** How long a relay may take to respond. 10 s by default. */
  readonly timeoutMs?: number;
  /** Makes an idle connection cheaper, and a dead one slower to notice. 15 s by default. */
  readonly heartbeatMs?: number;
  /** About how long to stay on a fallback before trying a better transport or relay. 60 s by default. */
  readonly returnAfterMs?: number;
  /** The largest update to accept, once unpacked. 256 MiB by default. */
  readonly maxUpdateBytes?: number;
  readonly onConnect?: (route: { relay: string; transport: TransportName }) => unknown;
  /** Gets each renewed or traded token, to keep for the next start if there is no `storage`. */
  readonly onToken?: (token: string) => unknown;
  /** Gets the labels in the token, at the start and whenever the center has changed them. */
  readonly onLabels?: (labels: Readonly<Record<string, string>>) => unknown;
  /** Hears of every failure; the edge carries on by itself. By default `console.warn`. */
  readonly onError?: (error: DeltafanError) => void;
}

export interface FollowOptions {
  /** Re-reads the application's real state for an audit. By default the applied content is used. */
  readonly readBack?: ReadBack;
}

/** A channel that an edge follows. */
export interface Following {
  /** The last version that the handler accepted, or 0. */
  readonly version: number;
  /** That version's content. */
  readonly content: Content | undefined;
  /** Waits for a running handler, and leaves the channel. */
  stop(): Promise<void>;
}

const TRANSPORTS: readonly TransportName[] = ["websocket", "sse", "pull"];
const MAX_UPDATE_BYTES = 256 * 1024 * 1024;
const LONGEST_HEARTBEAT_MS = 24 * 60 * 60 * 1000;

/** A subscriber. It connects with its first channel, and reconnects until it is closed. */
export class Edge {
  readonly #options: EdgeOptions;
  readonly #dialer: Dialer;
  readonly #subscriptions = new Map<string, Subscription>();
  #closed = false;

  /** Throws if an option cannot work. */
  constructor(options: EdgeOptions) {
    const { id, labels = {}, transports = TRANSPORTS, heartbeatMs, storage } = options;
    if (id !== undefined) checkName("edge id", id);
    if (options.relays.length === 0) throw new TypeError("an edge needs at least one relay");
    if (transports.length === 0 || !transports.every((name) => TRANSPORTS.includes(name))) {
      throw new TypeError(`transports must be some of ${TRANSPORTS.join(", ")}`);
    }
    if (heartbeatMs !== undefined && !(heartbeatMs > 0 && heartbeatMs <= LONGEST_HEARTBEAT_MS)) {
      throw new TypeError("heartbeatMs must be above 0, and at most a day");
    }
    const labelList = joinLabels(labels);
    // Tells relays that a new stream is this edge's own, and not that of another machine with its id.
    const instance = String(1 + Math.floor(Math.random() * (2 ** 32 - 1)));

    this.#options = options;
    this.#dialer = new Dialer({
      routes: new Routes(options.relays.map(baseAddress), transports),
      tokens: new TokenKeeper({ source: options.token, id, storage, onError: this.#report }),
      timeoutMs: options.timeoutMs ?? 10_000,
      heartbeatSeconds: heartbeatMs && Math.ceil(heartbeatMs / 1000),
      returnAfterMs: options.returnAfterMs ?? 60_000,
      maxUpdateBytes: options.maxUpdateBytes ?? MAX_UPDATE_BYTES,
      identity: (token: Token) => {
        const edge = id ?? token.edge;
        if (edge === undefined) return {};
        return { edge, ...(labelList && { labels: labelList }), release: RELEASE, instance };
      },
      onConnect: (route) => void this.#notify(() => options.onConnect?.(route)),
      onToken: (token) => void this.#notify(() => options.onToken?.(token)),
      onLabels: (labels) => void this.#notify(() => options.onLabels?.(labels)),
      onError: this.#report,
    });
  }

  /**
   * Gives each new version of a channel to `handler`, one at a time; versions that pass while it
   * is busy are merged. The edge acks once the handler returns, and nacks if it throws.
   * Until it has accepted a version, it gets the newest again, in turns with an earlier one.
   */
  follow(channel: string, handler: Handler, { readBack }: FollowOptions = {}): Following {
    const copy = new LocalCopy(this.#options.storage, channel, this.#report);
    return this.#following(this.#subscribe({ channel, handler, readBack, copy, fallsBack: true }));
  }

  /** Runs a channel's messages in order, and acks a version once all are dealt with. */
  runMessages(
    channel: string,
    handlers: MessageHandlers | BatchHandlers,
    options: MessageOptions = {},
  ): Following {
    const { storage } = this.#options;
    const policy = policyOf(handlers, options, storage !== undefined);
    // Only the cursor is stored: saving all the messages for each new one would cost ever more.
    const subscription: Subscription = this.#subscribe({
      channel,
      handler: (update) => runner.run(update),
      results: () => runner.results,
      onRetry: () => runner.allowRetry(),
      onOffer: (version) => runner.noteOffer(version),
    });
    const copy = new LocalCopy(storage, channel, this.#report);
    const runner: Runner = new Runner(policy, copy, subscription, this.#report);
    return this.#following(subscription);
  }

  /** Waits for running handlers, sends their answers and a goodbye, and disconnects. */
  async close(): Promise<void> {
    this.#closed = true;
    await Promise.all(Array.from(this.#subscriptions.values(), (each) => each.close()));
    await this.#dialer.close();
  }

  #subscribe(options: Omit<SubscriptionOptions, "downloads" | "onError">): Subscription {
    const { channel } = options;
    checkName("channel name", channel);
    if (this.#closed) throw new TypeError("this edge is closed");
    if (this.#subscriptions.has(channel)) throw new TypeError(`${channel} is followed already`);
    const { storage, maxUpdateBytes = MAX_UPDATE_BYTES } = this.#options;
    const onError = this.#report;
    const downloads = new Downloads({ storage, channel, maxUpdateBytes, onError });
    const subscription = new Subscription({ ...options, downloads, onError });
    this.#subscriptions.set(channel, subscription);
    void subscription.loaded.then(() => {
      if (!subscription.closed.aborted) this.#dialer.add(subscription);
    });
    return subscription;
  }

  #following(subscription: Subscription): Following {
    return {
      get version() {
        return subscription.applied?.version ?? 0;
      },
      get content() {
        return subscription.applied?.content;
      },
      stop: async () => {
        if (subscription.closed.aborted) return;
        await subscription.close();
        this.#dialer.remove(subscription);
        this.#subscriptions.delete(subscription.channel);
      },
    };
  }

  async #notify(callback: () => unknown): Promise<void> {
    try {
      await callback();
    } catch (cause) {
      this.#report(DeltafanError.from(cause, "callback"));
    }
  }

  /** Deferred, so that a listener that throws cannot break the edge's own loops. */
  readonly #report = (error: DeltafanError): void => {
    queueMicrotask(() => {
      if (this.#options.onError) this.#options.onError(error);
      else console.warn(`deltafan: ${error.message} (${error.code})`);
    });
  };
}

function joinLabels(labels: Readonly<Record<string, string>>): string {
  const pairs = Object.entries(labels).map(([name, value]) => `${name}=${value}`);
  const bad = pairs.find((pair) => !/^[^,=]+=[^,]*$/.test(pair));
  if (bad) throw new TypeError(`the label "${bad}" needs a name, and cannot hold a comma`);
  return pairs.join(",");
}
