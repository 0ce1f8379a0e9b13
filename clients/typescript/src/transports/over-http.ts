import type { Reply, Resume } from "../wire.js";
import { Watchdog } from "../timing.js";
import { post, refusal, request } from "./http.js";
import type { Endpoint, Stream, Transport } from "./transport.js";

/** Reads one channel until `watchdog` stops. It returns if the relay refuses that channel alone. */
export type Reader = (endpoint: Endpoint, stream: Stream, watchdog: Watchdog) => Promise<void>;

/** The answers of one channel that are on their way. */
interface Outbox {
  /** Answers are cumulative, so only the newest reply of each kind needs to wait. */
  readonly waiting: Map<Reply["type"], { reply: Reply; onSent?: () => void }>;
  sent?: Promise<void>;
}

/** What SSE and pull share: a reader for each channel, and answers by POST. */
export class HttpTransport implements Transport {
  readonly #endpoint: Endpoint;
  readonly #read: Reader;
  readonly #readers = new Map<string, Watchdog>();
  readonly #outboxes = new Map<string, Outbox>();

  constructor(endpoint: Endpoint, read: Reader) {
    this.#endpoint = endpoint;
    this.#read = read;
    endpoint.signal.addEventListener("abort", () => {
      for (const channel of this.#readers.keys()) this.unsubscribe(channel);
    });
  }

  subscribe(stream: Stream): void {
    this.unsubscribe(stream.channel);
    if (this.#endpoint.signal.aborted) return;
    const watchdog = new Watchdog(undefined);
    this.#readers.set(stream.channel, watchdog);
    void this.#run(stream, watchdog);
  }

  unsubscribe(channel: string): void {
    this.#readers.get(channel)?.stop();
    this.#readers.delete(channel);
  }

  send(channel: string, reply: Reply, onSent?: () => void): void {
    const outbox: Outbox = this.#outboxes.get(channel) ?? { waiting: new Map() };
    this.#outboxes.set(channel, outbox);
    const { waiting } = outbox;
    // An ack carries the results that wait, and a nack goes behind them.
    waiting.delete(reply.type === "ack" ? "results" : reply.type);
    if (reply.type === "ack" || reply.type === "nack") {
      // The ack of a fallback and the nack of the newest version both count.
      const other = waiting.get(reply.type === "ack" ? "nack" : "ack")?.reply;
      if (other?.type === "nack" && other.version <= reply.version) waiting.delete("nack");
      if (other?.type === "ack" && other.version >= reply.version) waiting.delete("ack");
    }
    waiting.set(reply.type, { reply, onSent });
    outbox.sent ??= this.#drain(channel, outbox);
  }

  async flush(): Promise<void> {
    for (const { sent } of [...this.#outboxes.values()]) await sent;
  }

  async sayGoodbye(followed: readonly string[], stopped: readonly string[]): Promise<void> {
    for (const channel of this.#readers.keys()) this.unsubscribe(channel);
    // One that is refused must not cut the others short.
    await Promise.allSettled(
      [...followed, ...stopped].map((channel) =>
        post(this.#endpoint, `v1/channels/${channel}/acks`, { type: "goodbye", channel }),
      ),
    );
  }

  async #run(stream: Stream, watchdog: Watchdog): Promise<void> {
    try {
      // A subscription may withdraw a nack, so it must not overtake that nack.
      await this.#outboxes.get(stream.channel)?.sent;
      await this.#read(this.#endpoint, stream, watchdog);
    } catch (cause) {
      const replaced = this.#readers.get(stream.channel) !== watchdog;
      if (!replaced) this.#endpoint.fail(watchdog.signal.reason ?? cause);
    } finally {
      watchdog.stop();
    }
  }

  async #drain(channel: string, { waiting }: Outbox): Promise<void> {
    try {
      // A Map's iterator also visits what is added while it runs.
      for (const [kind, { reply, onSent }] of waiting) {
        waiting.delete(kind);
        onSent?.();
        await post(this.#endpoint, `v1/channels/${channel}/acks`, { ...reply, channel });
      }
    } catch (cause) {
      this.#endpoint.fail(cause);
    }
    this.#outboxes.delete(channel);
  }
}

/** Asks for a channel's `events` or `updates`, from a position. */
export function requestFrom(
  endpoint: Endpoint,
  stream: Stream,
  { version, ...rest }: Resume,
  resource: "events" | "updates",
  signal: AbortSignal,
  options: { wait: number; audits: true } | { heartbeat: number | undefined },
): Promise<Response> {
  const query = {
    since: version,
    ...rest,
    ...options,
    packs: true,
    stale_first: true,
    checks_expiry: true,
  };
  return request(endpoint, `v1/channels/${stream.channel}/${resource}`, query, { signal });
}

/** Passes on a refusal that concerns one channel, and throws any other. */
export async function deliverRefusal(
  endpoint: Endpoint,
  { channel }: Stream,
  response: Response,
): Promise<void> {
  const error = await refusal(response, channel);
  const fromProxy = error.code === "refused";
  if (fromProxy || ![403, 409].includes(response.status)) throw error;
  endpoint.established();
  await endpoint.deliver({ type: "error", channel, error });
}
