import type { Content } from "../content.js";
import { cutToBytes } from "../encoding.js";
import { DeltafanError, describe } from "../error.js";
import type { LocalCopy } from "../local-copy.js";
import { Overtaken, type Subscription, type Update } from "../subscription.js";
import { Backoff } from "../timing.js";
import { ANSWER_LIMIT_BYTES, type Results } from "../wire.js";
import { CenterClock, type Verdict } from "./center-clock.js";
import { bodyOf, dueAt, expiryMs, lastNumber, type Due } from "./due.js";
import type { Policy } from "./options.js";
import { Progress } from "./progress.js";
import { Start } from "./start.js";

/** Runs a message channel's messages in order, and decides what follows a failure. */
export class Runner {
  readonly #policy: Policy;
  readonly #copy: LocalCopy;
  readonly #subscription: Subscription;
  readonly #onError: (error: DeltafanError) => void;
  readonly #backoff = new Backoff(1000, 60_000);
  readonly #clock: CenterClock;
  readonly #start: Start;
  #progress: Progress | undefined;
  /** What failed, and waits for its retry. */
  #stuck: { readonly due: Due; readonly thrown: unknown } | undefined;
  /** The end of a batch that failed, and the size of the pieces in which it is tried again. */
  #split: { readonly last: number; readonly size: number } | undefined;

  constructor(
    policy: Policy,
    copy: LocalCopy,
    subscription: Subscription,
    onError: (error: DeltafanError) => void,
  ) {
    this.#policy = policy;
    this.#copy = copy;
    this.#subscription = subscription;
    this.#onError = onError;
    this.#clock = new CenterClock(subscription, onError);
    this.#start = new Start(policy, copy, subscription, onError);
  }

  /** Takes the version that a relay has for this edge. */
  noteOffer(version: number): void {
    this.#start.noteOffer(version);
    this.#clock.noteConnection();
  }

  get results(): Results | undefined {
    return this.#progress?.results;
  }

  /** Lets the next `run` try what failed. */
  allowRetry(): void {
    this.#stuck = undefined;
  }

  /** Deals with all that a version holds past the cursor, and gives its last message's output. */
  async run({ version, content }: Update): Promise<string | undefined> {
    const last = lastNumber(content);
    const progress = (this.#progress ??= await this.#open(version, last ?? 0));
    if (last === undefined) return undefined;
    if (progress.meet(version, last)) {
      this.#stuck = this.#split = undefined;
      await this.#save(progress);
    }
    while (progress.cursor < last) {
      this.#subscription.closed.throwIfAborted();
      const due = this.#dueInTime(content, progress, last);
      if (!due) {
        await this.#clock.seekTime();
        if (this.#subscription.receiver.held?.content !== content) throw new Overtaken();
        continue;
      }
      if (due.kind === "cancelled") progress.pass(due.last, "cancelled");
      else if (due.kind === "skipped") progress.pass(due.last, "expired");
      else await this.#attempt(due, content, progress);
      await this.#save(progress);
      if (progress.cursor < due.last) continue;
      this.#stuck = undefined;
      this.#backoff.reset();
      if (progress.cursor < last) this.#subscription.sendResults();
    }
    const span = progress.results.spans.at(-1);
    return span?.last === last && span.outcome === "ran" ? span.output : undefined;
  }

  /** What comes next, given the center's time. Nothing if that is not known well enough. */
  #dueInTime(content: Content, progress: Progress, last: number): Due | undefined {
    const first = progress.cursor + 1;
    const due = dueAt(content, first, last, this.#batchSize(progress));
    const late = due.messages.findIndex(
      ({ number }) => this.#verdictOn(content, number) !== "live",
    );
    if (late < 0) return due;
    if (late > 0) return { ...due, last: first + late - 1, messages: due.messages.slice(0, late) };

    // All that have expired make one gap, whether or not the center's deletion has come.
    let through = progress.cursor;
    while (through < last) {
      const next = dueAt(content, through + 1, last, 1);
      const isLate = next.kind === "messages" && this.#verdictOn(content, next.first) === "expired";
      if (!isLate && next.kind !== "missed") break;
      through = next.last;
    }
    return through < first ? undefined : { kind: "missed", first, last: through, messages: [] };
  }

  #verdictOn(content: Content, number: number): Verdict {
    const expiry = expiryMs(content, number);
    return expiry === undefined ? "live" : this.#clock.verdict(expiry);
  }

  async #open(version: number, last: number): Promise<Progress> {
    const progress = await this.#start.find(version, last);
    const first = progress.cursor + 1;
    if (progress.recover(this.#policy.atMostOnce)) {
      this.#report("interrupted", { first, last: progress.cursor }, "its end was never seen");
    }
    await this.#save(progress);
    return progress;
  }

  #batchSize(progress: Progress): number {
    if (progress.isSuspect) return 1;
    const split = this.#split;
    return split && progress.cursor < split.last ? split.size : this.#policy.batchSize;
  }

  /** Calls a handler, and notes how it ended. Throws if the version cannot go on for now. */
  async #attempt(due: Due, content: Content, progress: Progress): Promise<void> {
    // On a busy channel each new version would otherwise be a retry, with no backoff at all.
    const stuck = this.#stuck;
    if (stuck?.due.kind === due.kind && stuck.due.first === due.first) throw stuck.thrown;
    if (!(await this.#begin(due, content, progress))) return;
    try {
      if (due.kind === "missed") {
        await this.#policy.onMissed(due.last - due.first + 1);
        progress.pass(due.last, "expired");
      } else {
        const output = await this.#policy.onBatch(due.messages);
        progress.finish(due.last, "ran", typeof output === "string" ? output : undefined);
      }
    } catch (thrown) {
      progress.end();
      if (this.#goesOnAfter(thrown, due, progress)) return;
      await this.#save(progress);
      this.#stick(due, thrown);
    }
  }

  /** Stores that `due` has begun. Gives false if its time ran out meanwhile. */
  async #begin(due: Due, content: Content, progress: Progress): Promise<boolean> {
    progress.begin(due);
    const isSaved = await this.#save(progress);
    // Looked at last, since a version may arrive, and time passes, while the storage writes.
    const newest = this.#subscription.receiver.held?.content ?? content;
    const isGone = newest !== content && due.messages.some(({ number }) => !bodyOf(newest, number));
    const isLate = due.messages.some(({ number }) => this.#verdictOn(content, number) !== "live");
    if (!isGone && !isLate && (isSaved || !this.#policy.atMostOnce)) return true;
    progress.end();
    await this.#save(progress);
    if (isGone) throw new Overtaken();
    if (isLate) return false;
    this.#stick(due, new Error(`cannot store that message ${due.first} has begun`));
  }

  /** Splits a batch that failed, or gives up. If neither, the same must be tried again later. */
  #goesOnAfter(thrown: unknown, due: Due, progress: Progress): boolean {
    const { atMostOnce, maxAttempts } = this.#policy;
    if (due.messages.length > 1 && !atMostOnce) {
      const size = maxAttempts === Infinity ? Math.ceil(due.messages.length / 2) : 1;
      this.#split = { last: due.last, size };
      return true;
    }
    const reason = cutToBytes(describe(thrown), ANSWER_LIMIT_BYTES);
    if (progress.fail(due, reason) < maxAttempts) return false;
    if (due.kind === "missed") progress.pass(due.last, "failed", reason);
    else progress.finish(due.last, "failed", reason);
    this.#report("rejected", due, reason, thrown);
    return true;
  }

  #stick(due: Due, thrown: unknown): never {
    this.#stuck = { due, thrown };
    this.#subscription.retryAfter(this.#backoff.nextMs());
    throw thrown;
  }

  #save(progress: Progress): Promise<boolean> {
    return this.#copy.save("cursor", () => progress.toRecord());
  }

  #report(code: string, span: Pick<Due, "first" | "last">, why: string, cause?: unknown): void {
    const { channel } = this.#subscription;
    const { first, last } = span;
    const what = first === last ? `message ${first}` : `the run of messages ${first} to ${last}`;
    const message = `gave up on ${what} of ${channel}: ${why}`;
    this.#onError(new DeltafanError(code, message, { channel, cause }));
  }
}
