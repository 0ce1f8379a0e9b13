import type { Content } from "./content.js";
import { fromUtf8 } from "./encoding.js";
import type { LocalCopy } from "./local-copy.js";
import type { HandlerResult } from "./subscription.js";
import { Backoff } from "./timing.js";

/** One message of a message channel. */
export interface Message {
  readonly number: number;
  readonly body: Uint8Array;
  /** The body, read as UTF-8. */
  readonly text: string;
}

export interface MessageHandlers {
  /** Runs at least once for each message, in order. If it throws, it is tried again later. */
  onMessage(message: Message): HandlerResult;
  /** Runs in place of `count` messages that expired before they could run. */
  onMissed?(count: number): unknown;
}

const NUMBER_DIGITS = 16;

/** Runs a message channel's messages in order, and remembers how far it came. */
export class Cursor {
  readonly #handlers: MessageHandlers;
  readonly #copy: LocalCopy;
  readonly #retryAfter: (delayMs: number) => void;
  readonly #backoff = new Backoff(1000, 60_000);
  #done: number | undefined;
  #result: string | undefined;
  #failure: { readonly step: string; readonly thrown: unknown } | undefined;

  constructor(handlers: MessageHandlers, copy: LocalCopy, retryAfter: (delayMs: number) => void) {
    this.#handlers = handlers;
    this.#copy = copy;
    this.#retryAfter = retryAfter;
  }

  /** Lets the next `run` try the step that failed. */
  allowRetry(): void {
    this.#failure = undefined;
  }

  /** Runs all that `content` holds past the cursor, and gives the last message's result. */
  async run(content: Content, signal: AbortSignal): Promise<string | undefined> {
    let done = (this.#done ??= (await this.#copy.loadNumber("cursor")) ?? 0);
    const last = lastNumber(content);
    while (done < last) {
      signal.throwIfAborted();
      const number = done + 1;
      const body = content.get(String(number).padStart(NUMBER_DIGITS, "0"));
      if (body) {
        const message = { number, body, text: fromUtf8(body) };
        await this.#attempt(`message ${number}`, () => this.#handlers.onMessage(message));
        done = number;
      } else {
        const count = (firstNumberAfter(content, done) ?? last + 1) - number;
        await this.#attempt(`missed ${number}`, async () => {
          await this.#handlers.onMissed?.(count);
        });
        done += count;
      }
      this.#done = done;
      await this.#copy.saveNumber("cursor", done);
    }
    return this.#result;
  }

  async #attempt(step: string, work: () => HandlerResult): Promise<void> {
    // On a busy channel each new version would otherwise be a retry, with no backoff at all.
    if (this.#failure?.step === step) throw this.#failure.thrown;
    try {
      const result = await work();
      this.#result = typeof result === "string" ? result : undefined;
      this.#backoff.reset();
    } catch (thrown) {
      this.#failure = { step, thrown };
      this.#retryAfter(this.#backoff.nextMs());
      throw thrown;
    }
  }
}

function lastNumber(content: Content): number {
  // A deleted channel is empty.
  if (content.size === 0) return 0;
  const last = content.text("last") ?? "";
  if (!/^\d{1,16}$/.test(last)) throw new Error("this is not a message channel: use follow()");
  return Number(last);
}

function firstNumberAfter(content: Content, done: number): number | undefined {
  let first: number | undefined;
  for (const [key] of content) {
    const number = key.length === NUMBER_DIGITS ? Number(key) : NaN;
    if (number > done && number < (first ?? Infinity)) first = number;
  }
  return first;
}
