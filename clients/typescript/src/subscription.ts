import type { PartialBlob } from "./blobs/blob.js";
import type { Downloads } from "./blobs/downloads.js";
import { Content, type Change } from "./content.js";
import { cutToBytes } from "./encoding.js";
import { DeltafanError, describe } from "./error.js";
import { fetchFallback } from "./fallback.js";
import type { LocalCopy } from "./local-copy.js";
import { holdsMessages, isOfMessages } from "./messages/due.js";
import { Outputs } from "./messages/outputs.js";
import { Receiver } from "./receiver.js";
import type { Held } from "./rule.js";
import { SecondChances } from "./second-chances.js";
import { ANSWER_LIMIT_BYTES, type Answer, type Results } from "./wire.js";

/** A verified version, as the application sees it. */
export interface Update {
  readonly channel: string;
  readonly version: number;
  /** Everything that the channel holds at this version. */
  readonly content: Content;
  /** The difference from the last version that the handler accepted. */
  readonly changes: readonly Change[];
  /** Rebuild from `content`: this is a start, a long absence, or a repair after an audit. */
  readonly snapshot: boolean;
  /** The channel was deleted, and this is its last, empty version. */
  readonly deleted: boolean;
  /** This is the last version that the fleet accepted, in place of a newer one that was rejected. */
  readonly fallback: boolean;
}

/** A string goes back to the center with the ack. Anything else is ignored. */
export type HandlerResult = unknown;

/** Applies a version. Returning acks it, and throwing nacks it. */
export type Handler = (update: Update) => HandlerResult;

/** Reads what the application has really applied, for an audit. */
export type ReadBack = () => Content | Promise<Content>;

export interface SubscriptionOptions {
  readonly channel: string;
  readonly handler: Handler;
  readonly readBack?: ReadBack;
  /** Left out where the content need not outlive the process. */
  readonly copy?: LocalCopy;
  /** Whether a handler that has applied nothing gets second chances. Never for messages. */
  readonly fallsBack?: boolean;
  /** On a message channel, what became of the messages so far. */
  readonly results?: () => Results | undefined;
  /** Called before the handler gets a version again that it rejected. */
  readonly onRetry?: () => void;
  /** Called whenever a relay says which version it has for this edge: 0 if nothing is published. */
  readonly onOffer?: (version: number) => void;
  readonly downloads: Downloads;
  readonly onError: (error: DeltafanError) => void;
}

/** Thrown by a handler to leave its version unanswered, since a newer one is waiting. */
export class Overtaken extends Error {}

const RUNS_NO_MESSAGES =
  "this is a message channel, and the edge follows it without running the messages; use runMessages()";
const FIRST_REMINDER_MS = 60_000;
const LONGEST_REMINDER_MS = 24 * 60 * 60 * 1000;

/**
 * One channel of one edge, across connections. It keeps what was received apart from what was
 * applied, and while the handler is busy only the newest version waits for it.
 */
export class Subscription {
  readonly channel: string;
  /** Settles once the local copy is loaded, and so the receiver knows where to resume. */
  readonly loaded: Promise<void>;
  readonly receiver: Receiver;

  readonly #options: SubscriptionOptions;
  readonly #closing = new AbortController();
  readonly closed = this.#closing.signal;
  #applied: Held | undefined;
  #saved: Held | undefined;
  #answer: Answer | undefined;
  #outputs = new Outputs();
  /** The version that the handler has, or had last. */
  #handledVersion = 0;
  /** A nack outweighs an ack of the same version until it is withdrawn. */
  #rejectedVersion: number | undefined;
  /** The handler takes a message channel's keys like any others. An ack would read as "ran". */
  #keepsMessages = false;
  #mustApply = false;
  #mustRebuild = true;
  #chances: SecondChances | undefined;
  #dueFallback: Held | undefined;
  /** It goes with the nack of the newest version, until the handler accepts another. */
  #fallbackAck: Answer | undefined;
  #audit: { readonly id: unknown } | undefined;
  #work: Promise<void> | undefined;
  #retryTimer: ReturnType<typeof setTimeout> | undefined;
  #reminderTimer: ReturnType<typeof setTimeout> | undefined;

  constructor(options: SubscriptionOptions) {
    this.channel = options.channel;
    this.#options = options;
    this.receiver = new Receiver(options.channel, options.downloads, {
      onTaken: (version, snapshot) => {
        options.onOffer?.(version);
        if (snapshot && version === this.#rejectedVersion) this.#forgetNack();
        this.#endChances();
        this.#mustRebuild ||= snapshot;
        this.#mustApply = true;
        this.#startWork();
      },
      repeatAnswer: () => {
        this.repeatAnswer();
      },
    });
    this.loaded = this.#load();
  }

  get applied(): Held | undefined {
    return this.#applied;
  }

  /** A subscription does not say what is applied, so every new stream gets the last answer again. */
  repeatAnswer(): void {
    this.#outputs = new Outputs();
    this.#sendAnswer();
  }

  /** Tells how far a message channel has come, while its version cannot be acked. */
  sendResults(): void {
    const results = this.#options.results?.();
    if (!results) return;
    const version = this.#handledVersion;
    this.#outputs.send(this.receiver.upstream, { type: "results", version, results });
  }

  /** The relay has nothing newer than the edge has. */
  noteCurrent(): void {
    this.#options.onOffer?.(this.receiver.nextPoll().version);
  }

  audit(id: unknown): void {
    this.#audit = { id };
    this.#startWork();
  }

  /** Gives the newest version to the handler again after a while. */
  retryAfter(delayMs: number): void {
    clearTimeout(this.#retryTimer);
    if (this.closed.aborted) return;
    this.#retryTimer = setTimeout(() => {
      this.#options.onRetry?.();
      if (this.#answer?.type !== "nack" && !this.#work) return;
      this.#mustApply = true;
      this.#startWork();
    }, delayMs);
  }

  /** Starts nothing new, and waits for a handler that is running. */
  async close(): Promise<void> {
    this.#closing.abort();
    this.#endChances();
    clearTimeout(this.#retryTimer);
    clearTimeout(this.#reminderTimer);
    await Promise.all([this.#work, this.#options.downloads.close()]);
  }

  async #load(): Promise<void> {
    this.#saved = await this.#options.copy?.loadContent();
    this.#rejectedVersion = await this.#options.copy?.loadRejected();
    if (this.#saved) this.receiver.take(this.#saved, false);
    await this.#options.downloads.load();
  }

  /** A rejected version comes again only once its nack is withdrawn, so that must not be repeated. */
  #forgetNack(): void {
    this.#rejectedVersion = undefined;
    if (this.#answer?.type === "nack") this.#answer = undefined;
    this.#options.onRetry?.();
  }

  #sendAnswer(): void {
    const answer = this.#answer;
    if (this.#fallbackAck) this.receiver.upstream?.send(this.#fallbackAck);
    if (answer?.type !== "ack") this.sendResults();
    if (answer) this.#outputs.send(this.receiver.upstream, answer);
    const isAhead = answer?.type === "ack" && answer.version < this.#handledVersion;
    if (isAhead) this.sendResults();
  }

  #startWork(): void {
    // Starting in a later microtask lets `#work` be set before the loop can clear it.
    this.#work ??= Promise.resolve().then(async () => {
      while (!this.closed.aborted) {
        const { held } = this.receiver;
        if (this.#mustApply && this.#isHeldWithdrawn()) this.#mustApply = false;
        else if (this.#mustApply && held) await this.#apply(held, false);
        else if (this.#dueFallback) await this.#apply(this.#dueFallback, true);
        else if (this.#audit) await this.#report(this.#audit.id);
        else break;
      }
      this.#work = undefined;
    });
  }

  /** Messages are not replaced by later ones, and need not wait for them. */
  #isHeldWithdrawn(): boolean {
    if (this.#options.results) return false;
    return this.receiver.isHeldWithdrawn(this.#applied?.content ?? Content.empty);
  }

  async #apply(held: Held, fallback: boolean): Promise<void> {
    const { version, content, deleted } = held;
    const snapshot = this.#mustRebuild;
    const changes = content.changesSince(this.#applied?.content ?? Content.empty);
    this.#mustApply = this.#mustRebuild = false;
    if (fallback) this.#dueFallback = undefined;
    else this.#handledVersion = version;
    const channel = this.channel;
    let result: unknown;
    try {
      result = await this.#options.handler({
        channel,
        version,
        content,
        changes,
        snapshot,
        deleted,
        fallback,
      });
    } catch (thrown) {
      this.#mustRebuild ||= snapshot;
      const isClosed = this.closed.aborted && thrown === this.closed.reason;
      if (isClosed || thrown instanceof Overtaken) return;
      // The nack of the newest says it all, and one of the fallback would outweigh its later ack.
      if (!fallback) await this.#nack(version, thrown);
      const message = `the handler rejected version ${version} of ${channel}: ${reasonOf(thrown)}`;
      this.#options.onError(new DeltafanError("rejected", message, { channel, cause: thrown }));
      this.#planSecondChance(held);
      return;
    }
    this.#applied = held;
    this.#endChances();
    if (held !== this.#saved) {
      // The storage may not have room for both the content and its download.
      await this.#options.downloads.saved;
      const { copy } = this.#options;
      // The stored version may be what this one withdraws or erases, so no restart may bring it back.
      if (copy && !(await copy.saveContent(held))) await copy.dropContent();
    }
    this.#saved = held;
    const text = typeof result === "string" ? cutToBytes(result, ANSWER_LIMIT_BYTES) : undefined;
    // `last` alone does not tell the kind: it may be an ordinary key, or all that expiry has left.
    const isOfKind = this.#keepsMessages ? isOfMessages : holdsMessages;
    this.#keepsMessages = !this.#options.results && isOfKind(content);
    if (this.#keepsMessages) await this.#nack(version, RUNS_NO_MESSAGES);
    else if (fallback) this.#acceptFallback(held, text);
    else this.#accept(held, text);
  }

  #planSecondChance(rejected: Held): void {
    const newest = this.receiver.held;
    const isSettled = this.#applied !== undefined || this.#mustApply || this.closed.aborted;
    if (!this.#options.fallsBack || !newest || newest.deleted || isSettled) return;
    this.#chances ??= new SecondChances({
      newest,
      fetch: (blobs, signal) => this.#fetchFallback(newest, blobs, signal),
      give: (held) => {
        if (held === newest) this.#mustApply = true;
        else this.#dueFallback = held;
        this.#startWork();
      },
    });
    this.#chances.rejected(rejected);
  }

  async #fetchFallback(
    rejected: Held,
    blobs: Map<string, PartialBlob>,
    signal: AbortSignal,
  ): Promise<Held | undefined> {
    const { channel } = this;
    const endpoint = this.receiver.upstream?.endpoint;
    try {
      const held =
        endpoint && (await fetchFallback({ endpoint, channel, blobs, signal }, rejected));
      // No relay may take an edge back behind a version that it has accepted in an earlier run.
      return held && held.version >= (this.#saved?.version ?? 0) ? held : undefined;
    } catch (cause) {
      const error = DeltafanError.from(cause, "disconnected", channel);
      if (!signal.aborted && error.code !== "no_fallback") this.#options.onError(error);
      return undefined;
    }
  }

  #endChances(): void {
    this.#chances?.stop();
    this.#chances = this.#dueFallback = undefined;
  }

  #acceptFallback({ version, digest }: Held, result: string | undefined): void {
    this.#fallbackAck = { type: "ack", version, digest, result };
    this.receiver.upstream?.send(this.#fallbackAck);
    // The newest gets one more try, since the service may have started only now.
    this.#mustApply = true;
  }

  #accept({ version, digest }: Held, result: string | undefined): void {
    this.#fallbackAck = undefined;
    if (version === this.#rejectedVersion) {
      // Asking for a snapshot withdraws the nack. The ack follows once that has been applied.
      this.#answer = undefined;
      this.sendResults();
      this.receiver.askForSnapshot();
      return;
    }
    this.#answer = { type: "ack", version, digest, result, results: this.#options.results?.() };
    this.#sendAnswer();
  }

  async #nack(version: number, cause: unknown): Promise<void> {
    if (version !== this.#rejectedVersion) await this.#options.copy?.saveRejected(version);
    this.#rejectedVersion = version;
    this.#answer = { type: "nack", version, reason: reasonOf(cause) };
    this.#sendAnswer();
    this.#remindAfter(FIRST_REMINDER_MS, FIRST_REMINDER_MS);
  }

  /** A lost ack leaves the edge pending, and is asked for. A lost nack may leave an ack standing. */
  #remindAfter(delayMs: number, nextDelayMs: number): void {
    clearTimeout(this.#reminderTimer);
    if (this.closed.aborted) return;
    this.#reminderTimer = setTimeout(() => {
      if (this.#answer?.type !== "nack") return;
      this.#sendAnswer();
      this.#remindAfter(nextDelayMs, Math.min(2 * nextDelayMs, LONGEST_REMINDER_MS));
    }, delayMs);
  }

  async #report(id: unknown): Promise<void> {
    this.#audit = undefined;
    try {
      const content = (await this.#options.readBack?.()) ?? this.#applied?.content ?? Content.empty;
      const version = this.#applied?.version ?? 0;
      this.receiver.upstream?.send({ type: "report", id, version, digest: content.digest });
    } catch (cause) {
      this.#options.onError(DeltafanError.from(cause, "audit", this.channel));
    }
  }
}

function reasonOf(thrown: unknown): string {
  return cutToBytes(describe(thrown), ANSWER_LIMIT_BYTES);
}
