import { cutToBytes, toUtf8 } from "../encoding.js";
import { ANSWER_LIMIT_BYTES, type Outcome, type Results, type Span } from "../wire.js";

const SPAN_LIMIT = 32;
/** Counted as JSON, where a control character takes six bytes, so that an ack fits in 16 KiB. */
const OUTPUTS_LIMIT_BYTES = 4096;

/** The cursor, and what became of the messages up to it, in bounded space. */
export class Ledger {
  #cursor = 0;
  #spans: readonly Span[] = [];

  get results(): Results {
    return { cursor: this.#cursor, spans: this.#spans };
  }

  /** Moves the cursor on to `last`, with one outcome for all that it passes. */
  record(last: number, outcome: Outcome, text?: string): void {
    if (last <= this.#cursor) return;
    const output = text ? cutToBytes(text, ANSWER_LIMIT_BYTES) : undefined;
    this.#spans = compact([...this.#spans, { first: this.#cursor + 1, last, outcome, output }]);
    this.#cursor = last;
  }

  /** Forgets the messages after `last`. */
  rewind(last: number): void {
    this.#cursor = last;
    this.#spans = this.#spans
      .filter((span) => span.first <= last)
      .map((span) => (span.last > last ? { ...span, last } : span));
  }
}

/** What is left of a span that has no output to tell. */
export function withoutOutput(span: Span): Span[] {
  return span.outcome === "ran" ? [] : [{ ...span, output: undefined }];
}

function compact(all: readonly Span[]): Span[] {
  const spans: Span[] = [];
  for (const span of withNewestOutputs(all)) {
    const before = spans.at(-1);
    const isAlike = before?.outcome === span.outcome && !before.output && !span.output;
    if (isAlike && before.last + 1 === span.first)
      spans.splice(-1, 1, { ...before, last: span.last });
    else spans.push(span);
  }
  const [oldest, second] = spans;
  if (spans.length <= SPAN_LIMIT || !oldest || !second) return spans;
  // An old output matters less than an outcome.
  const ran = spans.slice(0, -1).findIndex(({ outcome }) => outcome === "ran");
  if (ran >= 0) spans.splice(ran, 1);
  else spans.splice(0, 2, { first: oldest.first, last: second.last, outcome: "unknown" });
  return spans;
}

function withNewestOutputs(spans: readonly Span[]): Span[] {
  let sizeBytes = 0;
  const newestFirst = spans.toReversed().flatMap((span) => {
    if (!span.output) return withoutOutput(span);
    const isNewest = sizeBytes === 0;
    sizeBytes += toUtf8(JSON.stringify(span.output)).length;
    return isNewest || sizeBytes <= OUTPUTS_LIMIT_BYTES ? [span] : withoutOutput(span);
  });
  return newestFirst.reverse();
}
