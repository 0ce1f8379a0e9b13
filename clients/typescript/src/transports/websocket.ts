import { openSocket, UNSEEN_MS } from "#platform";
import { DeltafanError } from "../error.js";
import { Watchdog } from "../timing.js";
import { parseMessage, type Reply } from "../wire.js";
import { address, refusal } from "./http.js";
import {
  HEARTBEAT_MS,
  patienceMs,
  type Endpoint,
  type Stream,
  type Transport,
} from "./transport.js";

/** Every channel on one WebSocket. */
export class WebSocketTransport implements Transport {
  readonly #write: (message: object) => void;
  /** Subscriptions that wait for the handshake; gone once it is done. */
  #waiting: Map<string, Stream> | undefined = new Map();

  constructor(endpoint: Endpoint) {
    const { identity, heartbeatSeconds: heartbeat } = endpoint;
    const query = { ...identity, heartbeat, packs: true, stale_first: true, checks_expiry: true };
    const url = address(endpoint.relay, "v1/ws", query);
    url.protocol = url.protocol === "https:" ? "wss:" : "ws:";
    let silenceMs = endpoint.timeoutMs;
    const socket = openSocket(url, endpoint.token.text, {
      onBytes: () => watchdog.allow(silenceMs),
      onRefused: (response) => {
        void refusal(response).then((error) => {
          // Only a relay's own refusal says more than that the WebSocket failed.
          if (error.code === "refused") fail(error.message);
          else endpoint.fail(error);
        });
      },
    });
    socket.binaryType = "arraybuffer";
    this.#write = (message) => {
      if (!this.#waiting && !endpoint.signal.aborted) socket.send(JSON.stringify(message));
    };

    // A page cannot see ping frames, so it asks for a message that it can see.
    const pingMs = Math.max(HEARTBEAT_MS, (heartbeat ?? 0) * 1000);
    const pings = setInterval(this.#write, pingMs, { type: "ping" });
    const watchdog = new Watchdog(endpoint.signal);
    watchdog.allow(silenceMs);
    watchdog.signal.addEventListener("abort", () => {
      clearInterval(pings);
      socket.close();
      endpoint.fail(watchdog.signal.reason);
    });

    // Messages that came before a failure are dealt with first: they may say what it means.
    let delivered = Promise.resolve();
    const fail = (message: string): void => {
      void delivered.then(() => {
        endpoint.fail(new DeltafanError("disconnected", message));
      });
    };
    socket.onerror = ({ message }) => {
      fail(message ?? "the WebSocket failed");
    };
    socket.onclose = ({ code, reason }) => {
      fail(`the WebSocket closed with code ${code} ${reason}`.trim());
    };
    socket.onopen = () => {
      const waiting = this.#waiting;
      this.#waiting = undefined;
      // First, so that the pong does not wait behind a large update.
      this.#write({ type: "ping" });
      for (const stream of waiting?.values() ?? []) this.subscribe(stream);
    };
    socket.onmessage = ({ data }) => {
      try {
        const message = parseMessage(typeof data === "string" ? data : new Uint8Array(data));
        silenceMs = patienceMs(endpoint) + UNSEEN_MS;
        watchdog.allow(silenceMs);
        endpoint.established();
        if (message) delivered = endpoint.deliver(message);
      } catch (cause) {
        endpoint.fail(cause);
      }
    };
  }

  subscribe(stream: Stream): void {
    if (this.#waiting) {
      this.#waiting.set(stream.channel, stream);
      return;
    }
    this.#write({ type: "subscribe", channel: stream.channel, ...stream.resume() });
    stream.subscribed();
  }

  unsubscribe(channel: string): void {
    this.#waiting?.delete(channel);
    this.#write({ type: "unsubscribe", channel });
  }

  send(channel: string, reply: Reply, onSent?: () => void): void {
    this.#write({ ...reply, channel });
    onSent?.();
  }

  sayGoodbye(_followed: readonly string[], stopped: readonly string[]): Promise<void> {
    for (const channel of stopped) this.#write({ type: "goodbye", channel });
    this.#write({ type: "goodbye" });
    return this.flush();
  }

  /** Closing a WebSocket sends what it has buffered first. */
  flush(): Promise<void> {
    return Promise.resolve();
  }
}
