/** What a connection and its transport expect of each other. */
import type { Token } from "../token.js";
import type { RelayMessage, Reply, Resume } from "../wire.js";

export type TransportName = "websocket" | "sse" | "pull";

/** Relays send a heartbeat this often, unless the edge asks for a longer one. */
export const HEARTBEAT_MS = 15_000;

/** One attempt to use one relay over one transport. */
export interface Endpoint {
  /** The base address, ending in a slash. */
  readonly relay: URL;
  readonly token: Token;
  /** The `edge`, `labels` and `release` parameters; empty for an observer. */
  readonly identity: Readonly<Record<string, string>>;
  readonly timeoutMs: number;
  readonly heartbeatSeconds: number | undefined;
  readonly maxUpdateBytes: number;
  /** Aborts when the connection ends. */
  readonly signal: AbortSignal;
  /** The relay has shown that it speaks the protocol. */
  established(): void;
  /** Settles, and never rejects, once the message has been dealt with. */
  deliver(message: RelayMessage): Promise<void>;
  fail(cause: unknown): void;
}

/** How long an established stream may stay silent. */
export function patienceMs({ heartbeatSeconds = 0, timeoutMs }: Endpoint): number {
  return heartbeatSeconds * 1000 + HEARTBEAT_MS + timeoutMs;
}

/** One channel's side of a connection. */
export interface Stream {
  readonly channel: string;
  /** Set by the transport while it holds the start of a message for this channel. */
  isReceiving?: boolean;
  resume(): Resume;
  /** Where a poll after the first starts. During a download that is ahead of `resume`. */
  nextPoll(): Resume;
  /** The relay has the subscription, so answers sent from now on come after it. */
  subscribed(): void;
}

export interface Transport {
  /** Replaces any earlier subscription to the same channel. */
  subscribe(stream: Stream): void;
  unsubscribe(channel: string): void;
  send(channel: string, reply: Reply, onSent?: () => void): void;
  /** Settles once what was sent has left, or the connection has ended. */
  flush(): Promise<void>;
  /** Says that the edge stops on purpose. `stopped` are channels that it has left already. */
  sayGoodbye(followed: readonly string[], stopped: readonly string[]): Promise<void>;
}
