import { join } from "./encoding.js";
import { DeltafanError } from "./error.js";
import { CHANGE_OVERHEAD_BYTES } from "./pack/records.js";
import type { Part, WireUpdate } from "./wire.js";

/** Joins the parts of one channel's updates on one stream. */
export class Assembler {
  readonly #limitBytes: number;
  #first: Part | undefined;
  #changes: { key: string; pieces: Uint8Array[] | null }[] = [];
  #stretches: Uint8Array[] = [];
  #sizeBytes = 0;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  get isUnfinished(): boolean {
    return this.#first !== undefined;
  }

  /** Takes a part, and gives the whole update after the last one. */
  push(part: Part): WireUpdate | undefined {
    // A relay abandons an update when the edge subscribes again in the middle of it.
    if (this.#first && !sameHeader(this.#first, part)) this.reset();
    this.#first ??= part;

    if (part.pack) {
      this.#sizeBytes += CHANGE_OVERHEAD_BYTES + part.pack.length;
      this.#stretches.push(part.pack);
    }
    for (const { key, value, append } of part.changes) {
      this.#sizeBytes += CHANGE_OVERHEAD_BYTES + key.length + (value?.length ?? 0);
      const last = this.#changes.at(-1);
      if (!append) this.#changes.push({ key, pieces: value && [value] });
      else if (value && last?.key === key && last.pieces) last.pieces.push(value);
      else
        throw new DeltafanError("bad_message", "the relay continued a value that it never began");
    }
    if (this.#sizeBytes > this.#limitBytes) throw tooLarge(part.channel, this.#limitBytes);
    if (part.more) return undefined;

    const changes = this.#changes.map(({ key, pieces }) => ({
      key,
      value: pieces && join(pieces),
    }));
    const pack = part.pack && join(this.#stretches);
    this.reset();
    return { ...part, changes, pack };
  }

  /** Drops an unfinished update. */
  reset(): void {
    this.#first = undefined;
    this.#changes = [];
    this.#stretches = [];
    this.#sizeBytes = 0;
  }
}

export function tooLarge(channel: string, limitBytes: number): DeltafanError {
  const message = `an update of ${channel} is over maxUpdateBytes (${limitBytes})`;
  return new DeltafanError("too_large", message);
}

function sameHeader(left: Part, right: Part): boolean {
  return left.from === right.from && left.version === right.version && left.digest === right.digest;
}
