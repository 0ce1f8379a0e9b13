import { DeltafanError } from "./error.js";
import type { Part, WireUpdate } from "./wire.js";

/** Charged for each change, so that endless empty ones reach the limit too. */
const CHANGE_OVERHEAD_BYTES = 16;

/** Joins the parts of one channel's updates on one stream. */
export class Assembler {
  readonly #limitBytes: number;
  #first: Part | undefined;
  #changes: { key: string; pieces: Uint8Array[] | null }[] = [];
  #sizeBytes = 0;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  /** Takes a part, and gives the whole update after the last one. */
  push(part: Part): WireUpdate | undefined {
    // A relay abandons an update when the edge subscribes again in the middle of it.
    if (this.#first && !sameHeader(this.#first, part)) this.reset();
    this.#first ??= part;

    for (const { key, value, append } of part.changes) {
      this.#sizeBytes += CHANGE_OVERHEAD_BYTES + key.length + (value?.length ?? 0);
      const last = this.#changes.at(-1);
      if (!append) this.#changes.push({ key, pieces: value && [value] });
      else if (value && last?.key === key && last.pieces) last.pieces.push(value);
      else
        throw new DeltafanError("bad_message", "the relay continued a value that it never began");
    }
    if (this.#sizeBytes > this.#limitBytes) {
      throw new DeltafanError(
        "too_large",
        `an update of ${part.channel} is over maxUpdateBytes (${this.#limitBytes})`,
      );
    }
    if (part.more) return undefined;

    const changes = this.#changes.map(({ key, pieces }) => ({
      key,
      value: pieces && join(pieces),
    }));
    this.reset();
    return { ...part, changes };
  }

  /** Drops an unfinished update. */
  reset(): void {
    this.#first = undefined;
    this.#changes = [];
    this.#sizeBytes = 0;
  }
}

function sameHeader(left: Part, right: Part): boolean {
  return left.from === right.from && left.version === right.version && left.digest === right.digest;
}

function join(pieces: readonly Uint8Array[]): Uint8Array {
  if (pieces.length === 1 && pieces[0]) return pieces[0];
  const joined = new Uint8Array(pieces.reduce((total, piece) => total + piece.length, 0));
  let offset = 0;
  for (const piece of pieces) {
    joined.set(piece, offset);
    offset += piece.length;
  }
  return joined;
}
