import { decompress } from "./zstd.js";

/** Eight bytes hold more than any size that could be accepted. */
const NUMBER_LIMIT_BITS = 56;
/** The decoder moves its whole window for each block, so tiny blocks must run out too. */
const LIMIT_BYTES_PER_BLOCK = 8192;
const SPARE_BLOCKS = 64;

/** The numbers and bytes in records or steps. It holds one zstd block at a time. */
export class Input {
  readonly #blocks: Iterator<Uint8Array, void>;
  #blocksLeft: number;
  #block: Uint8Array = new Uint8Array();
  #offset = 0;

  constructor(blocks: Iterator<Uint8Array, void>, blockLimit = Infinity) {
    this.#blocks = blocks;
    this.#blocksLeft = blockLimit;
  }

  /** Reads a zstd frame that may give values of up to `limitBytes`. */
  static compressed(frame: Uint8Array, limitBytes: number): Input {
    return new Input(decompress(frame), SPARE_BLOCKS + limitBytes / LIMIT_BYTES_PER_BLOCK);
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

  /** Between 1 and `limitBytes` bytes. */
  piece(limitBytes: number): Uint8Array {
    if (!this.hasMore()) throw new RangeError("a record is cut short");
    const piece = this.#block.subarray(this.#offset, this.#offset + limitBytes);
    this.#offset += piece.length;
    return piece;
  }

  bytes(length: number): Uint8Array {
    const bytes = new Uint8Array(length);
    for (let filled = 0; filled < length;) {
      const piece = this.piece(length - filled);
      bytes.set(piece, filled);
      filled += piece.length;
    }
    return bytes;
  }
}
