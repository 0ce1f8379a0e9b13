import { Connection } from "./connection.js";
import { DeltafanError } from "./error.js";
import { TROUBLE_MS, type Routes } from "./routes.js";
import { checkEndorsement, importUpdateKey } from "./signature.js";
import type { Subscription } from "./subscription.js";
import { Backoff, sleep } from "./timing.js";
import { parseToken, type Token, type TokenKeeper } from "./token.js";
import { isFresh, post } from "./transports/http.js";
import type { TransportName } from "./transports/transport.js";
import { asObject, asString } from "./wire.js";

const RECEIVING_POLL_MS = 100;
const STOPPED_LIMIT = 64;
/** With a heartbeat of its own, an edge asks other relays at most once in this many. */
const HEARTBEATS_BETWEEN_LOOKS = 4;

export interface DialerOptions {
  readonly routes: Routes;
  readonly tokens: TokenKeeper;
  readonly timeoutMs: number;
  readonly heartbeatSeconds: number | undefined;
  readonly maxUpdateBytes: number;
  readonly returnAfterMs: number;
  identity(token: Token): Record<string, string>;
  onConnect(route: { relay: string; transport: TransportName }): void;
  onToken(token: string): void;
  onError(error: DeltafanError): void;
}

/** Keeps one connection alive until it is closed, with every subscription attached to it. */
export class Dialer {
  readonly #options: DialerOptions;
  readonly #subscriptions = new Set<Subscription>();
  /** The channels that were left last, oldest first. They get a goodbye too. */
  readonly #stopped = new Set<string>();
  readonly #closing = new AbortController();
  readonly #returnBackoff: Backoff;
  readonly #lookBackoff: Backoff;
  #connection: Connection | undefined;
  #started = false;
  #left: Promise<void> | undefined;

  constructor(options: DialerOptions) {
    this.#options = options;
    this.#returnBackoff = new Backoff(options.returnAfterMs, options.returnAfterMs * 10);
    const quietMs = (options.heartbeatSeconds ?? 0) * 1000 * HEARTBEATS_BETWEEN_LOOKS;
    // Jitter takes up to half off.
    const lookMs = Math.max(options.returnAfterMs, 2 * quietMs);
    this.#lookBackoff = new Backoff(lookMs, lookMs * 10);
  }

  add(subscription: Subscription): void {
    this.#subscriptions.add(subscription);
    this.#stopped.delete(subscription.channel);
    this.#connection?.attach(subscription);
    if (!this.#started) void this.#run();
    this.#started = true;
  }

  remove(subscription: Subscription): void {
    if (this.#subscriptions.delete(subscription)) this.#stopped.add(subscription.channel);
    for (const oldest of [...this.#stopped].slice(0, -STOPPED_LIMIT)) this.#stopped.delete(oldest);
    this.#connection?.detach(subscription);
  }

  async close(): Promise<void> {
    this.#closing.abort();
    await (this.#left ??= this.#connection?.leave([...this.#stopped]));
  }

  async #run(): Promise<void> {
    const { routes } = this.#options;
    const { signal } = this.#closing;
    while (!signal.aborted) {
      const startedAtMs = performance.now();
      const { established, failure } = await this.#attempt();
      if (!failure) {
        routes.restart();
        continue;
      }
      this.#options.onError(failure);
      const nowMs = performance.now();
      await sleep(established ? routes.broke(nowMs - startedAtMs) : routes.failed(nowMs), signal);
    }
  }

  async #attempt(): Promise<{ established: boolean; failure?: DeltafanError }> {
    try {
      const token = await this.#options.tokens.current();
      const updateKey = await importUpdateKey(token.updateKey);
      if (this.#closing.signal.aborted) return { established: false };
      const connection = (this.#connection = this.#connect(token, updateKey));
      for (const subscription of this.#subscriptions) connection.attach(subscription);
      const failure = await connection.ended;
      return { established: connection.established, failure };
    } catch (cause) {
      return { established: false, failure: DeltafanError.from(cause, "disconnected") };
    }
  }

  #connect(token: Token, updateKey: CryptoKey): Connection {
    const options = this.#options;
    const { relay, transport } = options.routes.current;
    let leaving: Promise<void> | undefined;
    const connection: Connection = new Connection({
      relay,
      transport,
      token,
      updateKey,
      identity: options.identity(token),
      timeoutMs: options.timeoutMs,
      heartbeatSeconds: options.heartbeatSeconds,
      maxUpdateBytes: options.maxUpdateBytes,
      onError: (error) => {
        options.onError(error);
      },
      onStale: () => {
        leaving ??= this.#leaveStaleRelay(connection);
      },
      onEstablished: () => {
        options.onConnect({ relay: relay.href, transport });
        void this.#renewToken(connection);
        if (options.routes.onFallback) void this.#returnToBetterTransport(connection);
        else this.#returnBackoff.reset();
        void this.#returnToEarlierRelay(connection);
      },
    });
    return connection;
  }

  async #returnToBetterTransport(connection: Connection): Promise<void> {
    await sleep(this.#returnBackoff.nextMs(), connection.endpoint.signal);
    await this.#whenQuiet(connection);
    connection.end();
  }

  /** The edge stays where it is until such a relay has answered, and has the center. */
  async #returnToEarlierRelay(connection: Connection): Promise<void> {
    const { endpoint } = connection;
    const { routes } = this.#options;
    const earlier = routes.earlierRelays;
    const ended = (): boolean => endpoint.signal.aborted;
    if (earlier.length === 0) this.#lookBackoff.reset();
    while (earlier.length > 0 && !ended()) {
      await sleep(this.#lookBackoff.nextMs(), endpoint.signal);
      for (const relay of earlier) {
        if (ended() || !(await isFresh(relay, endpoint))) continue;
        await this.#whenQuiet(connection);
        if (!ended()) routes.moveTo(relay);
        connection.end();
      }
    }
  }

  /** On a slow link, an update that is cut off each time would never arrive. */
  async #whenQuiet(connection: Connection): Promise<void> {
    const { signal } = connection.endpoint;
    while (connection.isReceiving && !signal.aborted) await sleep(RECEIVING_POLL_MS, signal);
    await connection.flush();
  }

  /** If every relay is in trouble, the edge stays with a stale one for a while. */
  async #leaveStaleRelay(connection: Connection): Promise<void> {
    const { signal, relay } = connection.endpoint;
    while (!signal.aborted) {
      if (this.#options.routes.shouldLeaveStale(performance.now())) {
        connection.end(new DeltafanError("stale", `leaving ${relay.href} for another relay`));
      }
      await sleep(TROUBLE_MS, signal);
    }
  }

  async #renewToken(connection: Connection): Promise<void> {
    const { endpoint } = connection;
    const { tokens } = this.#options;
    const backoff = new Backoff(1000, 300_000);
    const ended = (): boolean => endpoint.signal.aborted;
    await sleep(tokens.renewInMs(endpoint.token), endpoint.signal);
    while (!ended()) {
      try {
        const answer = asObject(JSON.parse(await post(endpoint, "v1/token")));
        const token = parseToken(asString(answer.token));
        await checkEndorsement(endpoint.token, token);
        tokens.renewed(token);
        this.#options.onToken(token.text);
        // The relay judges a connection, and picks its signatures, by the token that opened it.
        await connection.flush();
        connection.end();
      } catch (cause) {
        if (!ended()) this.#options.onError(DeltafanError.from(cause, "renewal"));
        await sleep(backoff.nextMs(), endpoint.signal);
      }
    }
  }
}
