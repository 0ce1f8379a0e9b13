import { Connection } from "./connection.js";
import { DeltafanError } from "./error.js";
import { refusedBackoff, TROUBLE_MS, type Routes } from "./routes.js";
import { checkEndorsement, importUpdateKey } from "./signature.js";
import type { Subscription } from "./subscription.js";
import { Backoff, sleep } from "./timing.js";
import type { TokenKeeper } from "./token-keeper.js";
import { parseToken, type Token } from "./token.js";
import { isFresh, post, type Caller } from "./transports/http.js";
import type { TransportName } from "./transports/transport.js";
import { asObject, asString } from "./wire.js";

const RECEIVING_POLL_MS = 100;
const STOPPED_LIMIT = 64;
/** With a heartbeat of its own, an edge asks other relays at most once in this many. */
const HEARTBEATS_BETWEEN_LOOKS = 4;
/** However long the pause after a refusal, a new token from the application is noticed in this. */
const REREAD_MS = 5000;
/** A relay that trades tokens and then refuses them must not make the edge spin. */
const AFTER_TRADE_MS = 1000;
/** A clock that is set, or a machine that has slept, is noticed in this. */
const CLOCK_CHECK_MS = 60_000;
const NEEDS_ANOTHER_TOKEN = new Set([
  ...["token_expired", "token_revoked", "unauthorized", "forbidden"],
  ...["already_enrolled", "token_used_up"],
]);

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
  onLabels(labels: Token["labels"]): void;
  onError(error: DeltafanError): void;
}

interface Attempt {
  readonly token?: Token;
  readonly established?: boolean;
  readonly failure?: DeltafanError;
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
  /** Ends the pause after a refusal. */
  #waking = new AbortController();
  #toldLabels: string | undefined;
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
    this.#waking.abort();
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
    this.#waking.abort();
    await (this.#left ??= this.#connection?.leave([...this.#stopped]));
  }

  async #run(): Promise<void> {
    const { routes } = this.#options;
    const { signal } = this.#closing;
    while (!signal.aborted) {
      const startedAtMs = performance.now();
      const { token, established, failure } = await this.#attempt();
      if (!failure) {
        routes.restart();
        continue;
      }
      this.#options.onError(failure);
      const nowMs = performance.now();
      const lastedMs = established ? nowMs - startedAtMs : 0;
      if (token && NEEDS_ANOTHER_TOKEN.has(failure.code)) {
        await this.#recover(token, failure.code, lastedMs);
      } else {
        await sleep(established ? routes.broke(lastedMs) : routes.failed(nowMs), signal);
      }
    }
  }

  async #attempt(): Promise<Attempt> {
    let token: Token | undefined;
    try {
      token = await this.#options.tokens.current();
      if (token.enrols) {
        await this.#trade(token);
        return {};
      }
      this.#tellLabels(token);
      const updateKey = await importUpdateKey(token.updateKey);
      if (this.#closing.signal.aborted) return {};
      const connection = (this.#connection = this.#connect(token, updateKey));
      for (const subscription of this.#subscriptions) connection.attach(subscription);
      // A channel that came before now is no reason to cut a pause short.
      this.#waking = new AbortController();
      const failure = await connection.ended;
      return { token, established: connection.established, failure };
    } catch (cause) {
      if (this.#closing.signal.aborted) return {};
      this.#waking = new AbortController();
      return { token, failure: DeltafanError.from(cause, "disconnected") };
    }
  }

  #tellLabels({ labels }: Token): void {
    if (this.#toldLabels !== JSON.stringify(labels)) this.#options.onLabels(labels);
    this.#toldLabels = JSON.stringify(labels);
  }

  /** Trades a refused token, or pauses until it is worth another try. */
  async #recover(token: Token, code: string, lastedMs: number): Promise<void> {
    const { routes, tokens } = this.#options;
    // A token whose key is gone cannot be traded, but an enrolled edge can show its secret again.
    const offered = (code === "unauthorized" ? tokens.forEnrolment : undefined) ?? token;
    const isTraded = !token.enrols && (await this.#tryTrade(offered));
    let leftMs = Math.min(routes.refused(lastedMs), isTraded ? AFTER_TRADE_MS : Infinity);
    const { signal } = this.#waking;
    for (; leftMs > REREAD_MS; leftMs -= REREAD_MS) {
      await sleep(REREAD_MS, signal);
      if (signal.aborted || (await tokens.hasNews())) return;
    }
    await sleep(leftMs, signal);
  }

  /** Asks for a token that has the channels which this connection's lacks. */
  async #seekSuccessor(connection: Connection): Promise<void> {
    const { token, signal } = connection.endpoint;
    const backoff = refusedBackoff();
    while (connection.hasForbidden) {
      // The first pause also lets the application leave a channel that its edge has lost.
      await sleep(backoff.nextMs(), signal);
      if (signal.aborted || !(await this.#tryTrade(token))) continue;
      await connection.flush();
      connection.end();
    }
  }

  async #tryTrade(token: Token): Promise<boolean> {
    if (this.#options.identity(token).edge === undefined) return false;
    try {
      await this.#trade(token);
      return true;
    } catch (cause) {
      // A refusal only repeats the one that was reported.
      const error = DeltafanError.from(cause, "renewal");
      const isNews = error.code !== "no_successor" && !NEEDS_ANOTHER_TOKEN.has(error.code);
      if (isNews && !this.#closing.signal.aborted) this.#options.onError(error);
      return false;
    }
  }

  async #trade(token: Token): Promise<void> {
    const { routes, tokens, timeoutMs } = this.#options;
    const { relay } = routes.current;
    const identity = this.#options.identity(token);
    const caller = { relay, token, identity, timeoutMs, signal: this.#closing.signal };
    await this.#askForToken(caller, { secret: await tokens.secret() });
  }

  async #askForToken(caller: Caller, body?: object): Promise<void> {
    const answer = asObject(JSON.parse(await post(caller, "v1/token", body)));
    const token = parseToken(asString(answer.token));
    if (token.enrols) throw new DeltafanError("bad_token", "the new token only serves to enrol");
    await checkEndorsement(caller.token, token);
    await this.#options.tokens.renewed(token);
    this.#options.onToken(token.text);
  }

  #connect(token: Token, updateKey: CryptoKey): Connection {
    const options = this.#options;
    const { relay, transport } = options.routes.current;
    let leaving: Promise<void> | undefined;
    let seeking: Promise<void> | undefined;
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
      onForbidden: () => {
        seeking ??= this.#seekSuccessor(connection).then(() => (seeking = undefined));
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
    while (!ended()) {
      const leftMs = tokens.renewInMs(endpoint.token);
      if (leftMs > 0) {
        await sleep(Math.min(leftMs, CLOCK_CHECK_MS), endpoint.signal);
        continue;
      }
      try {
        await this.#askForToken(endpoint);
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
