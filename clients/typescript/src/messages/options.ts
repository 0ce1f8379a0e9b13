/** What an application gives to `runMessages`. */
import type { HandlerResult } from "../subscription.js";

/** One message of a message channel. */
export interface Message {
  readonly number: number;
  readonly body: Uint8Array;
  /** The body, read as UTF-8. */
  readonly text: string;
}

export interface MessageHandlers {
  /** Runs for each message, in order. A string that it returns is the message's output. */
  onMessage(message: Message): HandlerResult;
  /** Runs in place of `count` messages that expired before they could run. */
  onMissed?(count: number): unknown;
}

export interface BatchHandlers extends Pick<MessageHandlers, "onMissed"> {
  /** Runs for consecutive messages that are waiting. They share its output. */
  onBatch(messages: readonly Message[]): HandlerResult;
}

export interface MessageOptions {
  /** Never runs a message twice, even if it failed or was interrupted. Needs `storage`. */
  readonly atMostOnce?: boolean;
  /** After this many failures a message is given up, and the later ones go on. By default never. */
  readonly maxAttempts?: number;
  /** Where a new edge starts. By default at the oldest message. */
  readonly startAt?: "oldest" | "now";
  /** The most messages that `onBatch` gets at once. 100 by default. */
  readonly batchSize?: number;
}

/** Handlers and options that fit together, with the defaults filled in. */
export interface Policy extends Required<MessageOptions> {
  onBatch(messages: readonly Message[]): HandlerResult;
  onMissed(count: number): unknown;
}

const BATCH_SIZE = 100;

/** Throws if the options cannot work. */
export function policyOf(
  handlers: Partial<MessageHandlers & BatchHandlers>,
  options: MessageOptions,
  hasStorage: boolean,
): Policy {
  const isBatched = typeof handlers.onBatch === "function";
  const {
    atMostOnce = false,
    maxAttempts = atMostOnce ? 1 : Infinity,
    startAt = "oldest",
    batchSize = isBatched ? BATCH_SIZE : 1,
    ...others
  } = options;
  const [unknown] = Object.keys(others);
  const isCount = (value: number): boolean => Number.isSafeInteger(value) && value > 0;

  check(unknown === undefined, `runMessages has no option ${String(unknown)}`);
  check(isBatched !== (typeof handlers.onMessage === "function"), "give onMessage or onBatch");
  check(typeof atMostOnce === "boolean", "atMostOnce must be true or false");
  check(isCount(maxAttempts) || maxAttempts === Infinity, "maxAttempts must be 1, 2, 3, …");
  check(["oldest", "now"].includes(startAt), 'startAt must be "oldest" or "now"');
  check(isCount(batchSize), "batchSize must be 1, 2, 3, …");
  check(isBatched || batchSize === 1, "batchSize needs onBatch in place of onMessage");
  check(!atMostOnce || maxAttempts === 1, "atMostOnce allows one attempt, unlike maxAttempts");
  check(!atMostOnce || hasStorage, "atMostOnce needs the edge's storage, to record what was begun");

  return {
    atMostOnce,
    maxAttempts,
    startAt,
    batchSize,
    onBatch: (messages) =>
      isBatched ? handlers.onBatch?.(messages) : messages[0] && handlers.onMessage?.(messages[0]),
    onMissed: (count) => handlers.onMissed?.(count),
  };
}

function check(holds: boolean, cause: string): void {
  if (!holds) throw new TypeError(cause);
}
