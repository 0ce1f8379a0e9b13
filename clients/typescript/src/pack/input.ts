import { decompress } from "./zstd.js";

/** Eight bytes hold more than any size that could be accepted. */
const NUMBER_LIMIT_BITS = 56;

/** The numbers and bytes in a pack. It holds one decompressed block at a time. */
export class Input {
  readonly #blocks: Iterator<Uint8Array, void>;
  #blocksLeft: number;
  #block: Uint8Array = new Uint8Array();
  #offset = 0;

  constructor(pack: Uint8Array, blockLimit: number) {
    this.#blocks = decompress(pack);
    this.#blocksLeft = blockLimit;
  }

  hasMore(): boolean {
    while (this.#offset === this.#block.length) {
      const next = this.#blocks.next();
      if (next.done) return false;
      if (--this.#blocksLeft < 0) throw new RangeError("there are too many blocks");
      this.#block = next.value;
      this.#offset = 0;
    }
    return true;
  }

  /** Unsigned LEB128. */
  number(): number {
    for (let sum = 0, bits = 0; bits < NUMBER_LIMIT_BITS && this.hasMore(); bits += 7) {
      const byte = this.#block[this.#offset++] ?? 0;
      sum += (byte & 0x7f) * 2 ** bits;
      if (byte < 0x80) return sum;
    }
    throw new RangeError("a number is too long, or cut short");
  }

  fill(target: Uint8Array): Uint8Array {
    for (let filled = 0; filled < target.length;) {
      if (!this.hasMore()) throw new RangeError("a record is cut short");
      const piece = this.#block.subarray(this.#offset, this.#offset + target.length - filled);
      target.set(piece, filled);
      filled += piece.length;
      this.#offset += piece.length;
    }
    return target;
  }
}
