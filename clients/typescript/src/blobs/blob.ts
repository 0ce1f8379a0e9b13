import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";
import { DeltafanError } from "../error.js";
import { Input } from "../pack/input.js";
import { runSteps } from "../pack/steps.js";
import { CutShort } from "../pack/zstd.js";
import type { Query } from "../transports/http.js";
import type { BlobName } from "../wire.js";

export const BLOCK_LIMIT_BYTES = 4 * 1024 * 1024;

/** A held value that blocks may copy from. */
interface Base {
  readonly hash: string;
  readonly value: Uint8Array;
}

/** A value that is known by its hash, and made from blocks. */
export class PartialBlob {
  readonly hash: string;
  readonly bytes: Uint8Array;
  filled = 0;
  isWhole = false;

  readonly #channel: string;
  readonly #versions: Query;
  #base: Base | undefined;
  #hasher = sha256.create();
  #isSecondTry = false;

  constructor(channel: string, name: BlobName, source: { base?: Base; versions?: Query }) {
    this.hash = name.hash;
    this.bytes = new Uint8Array(name.sizeBytes);
    this.#channel = channel;
    this.#base = source.base;
    this.#versions = source.versions ?? {};
  }

  /** Asks for the next block. */
  get query(): Query {
    return { offset: this.filled, base: this.#base?.hash, ...this.#versions };
  }

  /** Takes a block, or the start of one. Throws if the value goes wrong for the second time. */
  add(block: Uint8Array): void {
    const start = this.filled;
    if (this.#expand(block)) {
      this.#hasher.update(this.bytes.subarray(start, this.filled));
      if (this.filled < this.bytes.length) return;
      this.isWhole = bytesToHex(this.#hasher.digest()) === this.hash;
      if (this.isWhole) return;
    }
    this.#startAgain();
  }

  /** Says whether the block is sound as far as it goes. */
  #expand(block: Uint8Array): boolean {
    if (block.length > BLOCK_LIMIT_BYTES) return false;
    const start = this.filled;
    const input = Input.compressed(block, this.bytes.length - start);
    try {
      runSteps(input, this.#base?.value ?? new Uint8Array(), this, () => input.hasMore());
      return this.filled > start;
    } catch (error) {
      return error instanceof CutShort;
    }
  }

  #startAgain(): void {
    this.filled = 0;
    this.#base = undefined;
    this.#hasher = sha256.create();
    // After the second try, the next relay gets two of its own.
    this.#isSecondTry = !this.#isSecondTry;
    if (this.#isSecondTry) return;
    const channel = this.#channel;
    const message = `a large value of ${channel} does not match its hash`;
    throw new DeltafanError("bad_digest", message, { channel });
  }
}
