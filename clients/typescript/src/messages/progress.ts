import { OUTCOMES, asCount, asObject, asString, type Outcome, type Results } from "../wire.js";
import type { Due } from "./due.js";
import { Ledger } from "./ledger.js";

/** A call of a handler, for the numbers after the cursor and up to `last`. */
interface Run {
  readonly last: number;
  readonly missed: boolean;
}

/** All that an edge stores of a message channel: its ledger, and what it has tried since. */
export class Progress {
  readonly #ledger = new Ledger();
  /** The newest version that had reached the cursor. Unknown for a cursor from elsewhere. */
  #version: number | undefined;
  #begun: Run | undefined;
  /** A run whose end was never seen. */
  #interrupted: Run | undefined;
  /** Of the message after the cursor. */
  #failures = 0;
  #reason: string | undefined;
  /** Of `onMissed`, for the gap after the cursor. */
  #missedFailures = 0;

  /** Starts after `cursor`, with one outcome for all up to it. */
  constructor(cursor = 0, outcome: Outcome = "unknown") {
    this.#ledger.record(cursor, outcome);
  }

  /** Reads what `toRecord` gave. Throws if it is damaged. */
  static from(record: Record<string, unknown>): Progress {
    // Release 0.1 stored nothing but the number.
    if (record.spans === undefined) return new Progress(asCount(record.number));
    if (!Array.isArray(record.spans)) throw new TypeError("expected a list of spans");
    const progress = new Progress();
    for (const span of record.spans.map(asObject)) {
      const outcome = OUTCOMES.find((known) => known === span.outcome) ?? "unknown";
      progress.#ledger.record(asCount(span.first) - 1, "ran");
      progress.#ledger.record(asCount(span.last), outcome, optional(span.output, asString));
    }
    progress.#ledger.record(asCount(record.number), "ran");
    progress.#version = optional(record.version, asCount);
    progress.#begun = optional(record.begun, asRun);
    progress.#interrupted = optional(record.interrupted, asRun);
    progress.#failures = asCount(record.failures);
    progress.#reason = optional(record.reason, asString);
    progress.#missedFailures = asCount(record.missedFailures);
    return progress;
  }

  toRecord(): object {
    return {
      number: this.cursor,
      spans: this.results.spans,
      version: this.#version,
      begun: this.#begun,
      interrupted: this.#interrupted,
      failures: this.#failures,
      reason: this.#reason,
      missedFailures: this.#missedFailures,
    };
  }

  get results(): Results {
    return this.#ledger.results;
  }

  get cursor(): number {
    return this.results.cursor;
  }

  /** Whether the next message has failed or was interrupted, and so must run alone. */
  get isSuspect(): boolean {
    return this.#failures > 0 || this.#interrupted !== undefined;
  }

  /** Settles a run that a restart cut short. Says whether it was given up. */
  recover(atMostOnce: boolean): boolean {
    const begun = this.#begun;
    if (!begun) return false;
    const givesUp = atMostOnce || this.#interrupted?.missed === begun.missed;
    this.#begun = undefined;
    if (givesUp) this.finish(begun.last, "unknown");
    else this.#interrupted = begun;
    return givesUp;
  }

  /** Notes a version's `last`. Says whether the cursor moved back. */
  meet(version: number, last: number): boolean {
    // A restored center uses numbers again. A relay that is behind only seems to.
    const movesBack = last < this.cursor && version > (this.#version ?? Infinity);
    if (movesBack) {
      this.#ledger.rewind(last);
      this.#interrupted = undefined;
      this.#forgetAttempts();
    }
    if (last >= this.cursor) this.#version = Math.max(version, this.#version ?? 0);
    return movesBack;
  }

  begin({ kind, last }: Due): void {
    this.#begun = { last, missed: kind === "missed" };
  }

  /** The run is over, or never started, and the cursor stays. */
  end(): void {
    this.#begun = undefined;
  }

  /** Counts a failure of one message, or of `onMissed`, and gives the count. */
  fail({ kind }: Due, reason: string): number {
    if (kind === "missed") return ++this.#missedFailures;
    this.#reason = reason;
    return ++this.#failures;
  }

  finish(last: number, outcome: Outcome, output?: string): void {
    this.#ledger.record(last, outcome, output);
    if (this.#interrupted && this.#interrupted.last <= last) this.#interrupted = undefined;
    this.#forgetAttempts();
  }

  /** Passes messages that are gone. One that was tried before it went is not called unseen. */
  pass(last: number, outcome: Outcome, output?: string): void {
    if (this.#failures > 0) {
      this.#ledger.record(
        this.cursor + 1,
        outcome === "cancelled" ? outcome : "failed",
        this.#reason,
      );
    }
    if (this.#interrupted?.missed === false) {
      this.#ledger.record(Math.min(last, this.#interrupted.last), "unknown");
    }
    this.finish(last, outcome, output);
  }

  #forgetAttempts(): void {
    this.#begun = this.#reason = undefined;
    this.#failures = this.#missedFailures = 0;
  }
}

function asRun(value: unknown): Run {
  const { last, missed } = asObject(value);
  return { last: asCount(last), missed: missed === true };
}

function optional<T>(value: unknown, read: (value: unknown) => T): T | undefined {
  return value === undefined ? undefined : read(value);
}
