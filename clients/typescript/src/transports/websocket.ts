import { openSocket } from "#platform";
import { DeltafanError } from "../error.js";
import { Watchdog } from "../timing.js";
import { parseMessage, type Answer, type Report } from "../wire.js";
import { address } from "./http.js";
import { HEARTBEAT_MS, type Endpoint, type Stream, type Transport } from "./transport.js";

/** Every channel on one WebSocket. */
export class WebSocketTransport implements Transport {
  readonly #write: (message: object) => void;
  /** Subscriptions that wait for the handshake; gone once it is done. */
  #waiting: Map<string, Stream> | undefined = new Map();

  constructor(endpoint: Endpoint) {
    const url = address(endpoint.relay, "v1/ws", endpoint.identity);
    url.protocol = url.protocol === "https:" ? "wss:" : "ws:";
    const socket = openSocket(url, endpoint.token.text);
    this.#write = (message) => {
      if (!this.#waiting && !endpoint.signal.aborted) socket.send(JSON.stringify(message));
    };

    // A page cannot see ping frames, so it asks for a message that it can see.
    const pings = setInterval(this.#write, HEARTBEAT_MS, { type: "ping" });
    const watchdog = new Watchdog(endpoint.signal);
    watchdog.allow(endpoint.timeoutMs);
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
      for (const stream of waiting?.values() ?? []) this.subscribe(stream);
      this.#write({ type: "ping" });
    };
    socket.onmessage = ({ data }) => {
      if (typeof data !== "string") return;
      try {
        const message = parseMessage(data);
        watchdog.allow(HEARTBEAT_MS + endpoint.timeoutMs);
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

  send(channel: string, answer: Answer | Report): void {
    this.#write({ ...answer, channel });
  }

  /** Closing a WebSocket sends what it has buffered first. */
  flush(): Promise<void> {
    return Promise.resolve();
  }
}
