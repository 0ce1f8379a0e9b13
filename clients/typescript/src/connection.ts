import { DeltafanError } from "./error.js";
import { Assembler } from "./parts.js";
import { refusedBackoff } from "./routes.js";
import type { Subscription } from "./subscription.js";
import { Backoff, jittered } from "./timing.js";
import { HttpTransport } from "./transports/over-http.js";
import { pullUpdates } from "./transports/pull.js";
import { readEvents } from "./transports/sse.js";
import type { Endpoint, Stream, Transport, TransportName } from "./transports/transport.js";
import { WebSocketTransport } from "./transports/websocket.js";
import type { RelayMessage } from "./wire.js";

const TRANSPORTS: Record<TransportName, (endpoint: Endpoint) => Transport> = {
  websocket: (endpoint) => new WebSocketTransport(endpoint),
  sse: (endpoint) => new HttpTransport(endpoint, readEvents),
  pull: (endpoint) => new HttpTransport(endpoint, pullUpdates),
};

/** A browser's WebSocket cannot be paused, so past this backlog the edge reconnects instead. */
const BACKLOG_LIMIT = 10_000;
/** Long, so that two machines with one id do not take a channel from each other in a loop. */
const REFUSED_RETRY_MS = 60_000;
const ENDS_CONNECTION = new Set(["draining", "token_expired", "token_revoked", "unauthorized"]);
const ENDS_SUBSCRIPTION = new Set(["superseded", "too_many_subscriptions"]);
const DELAYS_SUBSCRIPTION = new Set(["unavailable", "too_many_edges"]);

type Address = Pick<
  Endpoint,
  "relay" | "token" | "identity" | "timeoutMs" | "heartbeatSeconds" | "maxUpdateBytes"
>;

export interface ConnectionOptions extends Address {
  readonly transport: TransportName;
  readonly updateKey: CryptoKey;
  onEstablished(): void;
  onStale(): void;
  /** The token lacks a channel, and serves for others. */
  onForbidden(): void;
  onError(error: DeltafanError): void;
}

interface Attached extends Stream {
  readonly subscription: Subscription;
  readonly parts: Assembler;
  readonly backoff: Backoff;
  readonly forbiddenBackoff: Backoff;
  /** Every poll repeats a refusal, which is reported once. */
  reportedCode?: string;
  timer?: ReturnType<typeof setTimeout>;
}

/** One relay over one transport, until the first failure. It routes messages to subscriptions. */
export class Connection {
  readonly endpoint: Endpoint;
  /** Gives the failure that ended the connection, or nothing if `end` was called without one. */
  readonly ended: Promise<DeltafanError | undefined>;
  established = false;

  readonly #options: ConnectionOptions;
  readonly #ending = new AbortController();
  readonly #transport: Transport;
  readonly #attached = new Map<string, Attached>();
  #delivered = Promise.resolve();
  #backlog = 0;
  #toldStale = false;

  constructor(options: ConnectionOptions) {
    const { signal } = this.#ending;
    this.#options = options;
    this.ended = new Promise((resolve) => {
      signal.addEventListener("abort", () => {
        for (const { subscription } of this.#attached.values()) this.detach(subscription);
        resolve(signal.reason instanceof DeltafanError ? signal.reason : undefined);
      });
    });
    this.endpoint = {
      ...options,
      signal,
      established: () => {
        if (this.established || signal.aborted) return;
        this.established = true;
        options.onEstablished();
      },
      deliver: (message) => this.#enqueue(message),
      fail: (cause) => {
        this.end(DeltafanError.from(cause, "disconnected"));
      },
    };
    this.#transport = TRANSPORTS[options.transport](this.endpoint);
  }

  /** Whether an update has begun to arrive, and has not been dealt with. */
  get isReceiving(): boolean {
    if (this.#backlog > 0) return true;
    return [...this.#attached.values()].some(
      (each) =>
        each.parts.isUnfinished || each.subscription.receiver.isDownloading || each.isReceiving,
    );
  }

  get hasForbidden(): boolean {
    return [...this.#attached.values()].some((each) => each.reportedCode === "forbidden");
  }

  get #isObserver(): boolean {
    return this.endpoint.identity.edge === undefined;
  }

  attach(subscription: Subscription): void {
    if (this.endpoint.signal.aborted) return;
    const { channel, receiver } = subscription;
    const attached: Attached = {
      channel,
      subscription,
      parts: new Assembler(this.endpoint.maxUpdateBytes),
      backoff: new Backoff(50, 30_000),
      forbiddenBackoff: refusedBackoff(REFUSED_RETRY_MS),
      resume: () => receiver.resume(),
      nextPoll: () => receiver.nextPoll(),
      subscribed: () => {
        // On a WebSocket the parts of an earlier update may still be on their way.
        if (this.#options.transport !== "websocket") attached.parts.reset();
        subscription.repeatAnswer();
        receiver.continueDownload();
      },
    };
    this.#attached.set(channel, attached);
    receiver.upstream = {
      endpoint: this.endpoint,
      subscribeAgain: (delayMs = attached.backoff.nextMs()) => {
        this.#subscribeLater(attached, delayMs);
      },
      tookUpdate: () => {
        attached.backoff.reset();
        attached.reportedCode = undefined;
      },
      send: (reply, onSent) => {
        if (!this.#isObserver) this.#transport.send(channel, reply, onSent);
      },
    };
    this.#transport.subscribe(attached);
  }

  detach(subscription: Subscription): void {
    const attached = this.#attached.get(subscription.channel);
    if (attached?.subscription !== subscription) return;
    this.#release(attached);
    this.#transport.unsubscribe(subscription.channel);
  }

  flush(): Promise<void> {
    return this.#transport.flush();
  }

  end(failure?: DeltafanError): void {
    this.#ending.abort(failure);
  }

  /** Ends for good: the last answers leave, and then a goodbye, which also covers `stopped`. */
  async leave(stopped: readonly string[]): Promise<void> {
    const all = [...this.#attached.values()];
    for (const attached of all) this.#release(attached);
    // A goodbye for a channel that was taken over would speak for the other edge.
    const followed = all.filter((each) => each.reportedCode !== "superseded");
    const deadline = setTimeout(() => this.end(), this.endpoint.timeoutMs);
    await this.flush();
    if (!this.#isObserver) {
      await this.#transport.sayGoodbye(
        followed.map(({ channel }) => channel),
        stopped,
      );
    }
    clearTimeout(deadline);
    this.end();
  }

  #release({ channel, timer, subscription: { receiver } }: Attached): void {
    clearTimeout(timer);
    receiver.upstream = undefined;
    receiver.pauseDownload();
    this.#attached.delete(channel);
  }

  #subscribeLater(attached: Attached, delayMs: number): void {
    attached.timer ??= setTimeout(() => {
      attached.timer = undefined;
      this.#transport.subscribe(attached);
    }, delayMs);
  }

  /** Checking a signature is asynchronous, and messages must still take effect in order. */
  #enqueue(message: RelayMessage): Promise<void> {
    if (++this.#backlog > BACKLOG_LIMIT) {
      this.end(new DeltafanError("too_slow", "updates came faster than they could be checked"));
    }
    this.#delivered = this.#delivered.then(async () => {
      try {
        if (!this.endpoint.signal.aborted) await this.#handle(message);
      } catch (cause) {
        this.endpoint.fail(cause);
      }
      this.#backlog--;
    });
    return this.#delivered;
  }

  async #handle(message: RelayMessage): Promise<void> {
    const attached = this.#attached.get(message.channel ?? "");
    if (message.type === "error") {
      this.#handleError(message.error, attached);
    } else if (message.type === "current" && attached) {
      // An edge waits for probes, which an observer never gets.
      if (this.#isObserver) attached.subscription.receiver.stopWithholding();
      attached.subscription.noteCurrent();
    } else if (message.type === "audit") {
      attached?.subscription.audit(message.id);
    } else if (message.type === "update" && attached) {
      const update = attached.parts.push(message);
      if (!update) return;
      await attached.subscription.receiver.receive(update, this.#options.updateKey, this.endpoint);
    }
  }

  #handleError(error: DeltafanError, attached: Attached | undefined): void {
    if (ENDS_CONNECTION.has(error.code)) throw error;
    if (error.code === "stale") {
      if (!this.#toldStale) this.#options.onError(error);
      this.#toldStale = true;
      this.#options.onStale();
      return;
    }
    if (error.code === "forbidden" && attached) {
      const others = [...this.#attached.values()].filter((each) => each !== attached);
      // A connection that carries nothing is not worth its heartbeats.
      if (others.every((each) => each.reportedCode === "forbidden")) throw error;
    }
    // `ahead` ends when the relay catches up, and a signed update has told the handler of a deletion.
    const quiet = ["ahead", "deleted", attached?.reportedCode].includes(error.code);
    if (!quiet) this.#options.onError(error);
    if (!attached) return;
    attached.reportedCode = error.code;
    if (error.code === "forbidden") {
      // The center forgets a refusal that is not repeated.
      this.#subscribeLater(attached, attached.forbiddenBackoff.nextMs());
      this.#options.onForbidden();
    } else if (ENDS_SUBSCRIPTION.has(error.code)) {
      this.#subscribeLater(attached, jittered(REFUSED_RETRY_MS));
    } else if (DELAYS_SUBSCRIPTION.has(error.code)) {
      this.#subscribeLater(attached, attached.backoff.nextMs());
    }
  }
}
