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
  /** It holds an update's records, and not a key's value. */
  readonly isPack: boolean;
  filled = 0;
  isWhole = false;
  restarts = 0;

  readonly #channel: string;
  #versions: Query | undefined;
  #base: Base | undefined;
  #hasher = sha256.create();

  constructor(channel: string, name: BlobName, isPack: boolean) {
    this.hash = name.hash;
    this.bytes = new Uint8Array(name.sizeBytes);
    this.isPack = isPack;
    this.#channel = channel;
  }

  get #isSecondTry(): boolean {
    return this.restarts % 2 === 1;
  }

  /** Says how the update that wants it now asks for its blocks. */
  useSource({ base, versions }: { base?: Base; versions?: Query }): void {
    this.#base = this.#isSecondTry ? undefined : base;
    this.#versions = versions;
  }

  /** Asks for the next block. */
  get query(): Query {
    return { offset: this.filled, base: this.#base?.hash, ...this.#versions };
  }

  /** Takes a block, or the start of one. Throws if the value goes wrong for the second time. */
  add(block: Uint8Array): void {
    const start = this.filled;
    if (this.#expand(block)) this.keep(start, this.filled);
    else this.#startAgain();
  }

  /** Takes the next stretch of `bytes`, which is in place already. */
  keep(start: number, end: number): void {
    this.filled = end;
    this.#hasher.update(this.bytes.subarray(start, end));
    if (end < this.bytes.length) return;
    this.isWhole = bytesToHex(this.#hasher.digest()) === this.hash;
    if (!this.isWhole) this.#startAgain();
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
    this.restarts++;
    // After the second try, the next relay gets two of its own.
    if (this.#isSecondTry) return;
    const channel = this.#channel;
    const message = `a large value of ${channel} does not match its hash`;
    throw new DeltafanError("bad_digest", message, { channel });
  }
}
