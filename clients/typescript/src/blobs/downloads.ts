import { fromBase64, toBase64 } from "../encoding.js";
import { DeltafanError, describe } from "../error.js";
import type { EdgeStorage } from "../local-copy.js";
import { asCount, asObject, asString, parseBlobName } from "../wire.js";
import { PartialBlob } from "./blob.js";

const PIECE_LIMIT_BYTES = 1024 * 1024;
const ITEM_LIMIT = 8192;

/** A stored stretch of a blob. */
interface Piece {
  readonly blob: PartialBlob;
  readonly restarts: number;
  readonly start: number;
  readonly end: number;
}

interface Options {
  readonly storage: EdgeStorage | undefined;
  readonly channel: string;
  readonly maxUpdateBytes: number;
  readonly onError: (error: DeltafanError) => void;
}

/**
 * One channel's unfinished download, mirrored in the application's storage. A storage cannot list
 * its items, so they are numbered without gaps, and a free one before the last is left blank.
 */
export class Downloads {
  /** By hash. They outlast an update that is dropped, since the next one may want the same. */
  readonly blobs = new Map<string, PartialBlob>();
  /** Settles once the storage has caught up with the last `save`. */
  saved = Promise.resolve();

  readonly #options: Options;
  readonly #items: (Piece | "blank" | "junk")[] = [];
  #isSaveDue = false;
  #hasFailed = false;
  #isClosed = false;

  constructor(options: Options) {
    this.#options = options;
  }

  /** Fills `blobs` with what an earlier run left. */
  load(): Promise<void> {
    return this.#enqueue(async (storage) => {
      // An update's records and its values may each reach the limit.
      const room = { bytes: 2 * this.#options.maxUpdateBytes };
      while (this.#items.length < ITEM_LIMIT) {
        const text = await storage.getItem(this.#name(this.#items.length));
        if (typeof text !== "string") break;
        this.#items.push(text === "" ? "blank" : this.#read(text, room));
      }
      for (const piece of this.#pieces().sort((left, right) => left.start - right.start)) {
        const { blob, start, end } = piece;
        if (start === blob.filled && !blob.isWhole && this.#isWanted(piece)) blob.keep(start, end);
        else this.#items[this.#items.indexOf(piece)] = "junk";
      }
    });
  }

  /** Brings the storage in line with `blobs`. The download does not wait for that. */
  save(): void {
    if (this.#isSaveDue) return;
    this.#isSaveDue = true;
    void this.#enqueue(async (storage) => {
      this.#isSaveDue = false;
      await this.#clear(storage);
      if (this.blobs.size === 0) this.#hasFailed = false;
      // With nothing missing, the update is about to be taken.
      const blobs = [...this.blobs.values()];
      if (!blobs.every(({ isWhole }) => isWhole)) await this.#write(storage, blobs);
    });
  }

  /** Finishes the writes that are due, and starts no more: the storage may go to another edge. */
  close(): Promise<void> {
    this.#isClosed = true;
    return this.saved;
  }

  #enqueue(work: (storage: EdgeStorage) => Promise<void>): Promise<void> {
    const { storage, channel, onError } = this.#options;
    if (!storage || this.#isClosed) return this.saved;
    return (this.saved = this.saved
      .then(() => work(storage))
      .catch((cause: unknown) => {
        if (this.#hasFailed) return;
        // A storage that is full gets its room back, which content and cursors need more.
        this.#hasFailed = true;
        this.save();
        const message = `cannot keep a download for ${channel}: ${describe(cause)}`;
        onError(new DeltafanError("storage", message, { channel, cause }));
      }));
  }

  /** Puts an item's bytes in their place. Only the blob's hash will show whether they are right. */
  #read(text: string, room: { bytes: number }): Piece | "junk" {
    try {
      const record = asObject(JSON.parse(text));
      const name = parseBlobName(record);
      const [start, bytes] = [asCount(record.start), fromBase64(asString(record.base64))];
      let blob = this.blobs.get(name.hash);
      if (!blob && (room.bytes -= name.sizeBytes) < 0) return "junk";
      blob ??= new PartialBlob(this.#options.channel, name, record.isPack === true);
      blob.bytes.set(bytes, start);
      this.blobs.set(name.hash, blob);
      return { blob, restarts: 0, start, end: start + bytes.length };
    } catch {
      return "junk";
    }
  }

  async #clear(storage: EdgeStorage): Promise<void> {
    for (const [index, item] of [...this.#items.entries()].reverse()) {
      if (typeof item === "object" && this.#isWanted(item)) continue;
      if (storage.removeItem && index === this.#items.length - 1) {
        await storage.removeItem(this.#name(index));
        this.#items.pop();
      } else if (item !== "blank") {
        await storage.setItem(this.#name(index), "");
        this.#items[index] = "blank";
      }
    }
  }

  async #write(storage: EdgeStorage, blobs: readonly PartialBlob[]): Promise<void> {
    for (const piece of this.#unsaved(blobs)) {
      const blank = this.#items.indexOf("blank");
      const index = blank < 0 ? this.#items.length : blank;
      if (index === ITEM_LIMIT) return;
      if (!this.#isWanted(piece)) continue;
      this.#items[index] = piece;
      const { blob, start, end } = piece;
      const name = { sha256: blob.hash, bytes: blob.bytes.length, isPack: blob.isPack };
      const base64 = toBase64(blob.bytes.subarray(start, end));
      await storage.setItem(this.#name(index), JSON.stringify({ ...name, start, base64 }));
    }
  }

  #unsaved(blobs: readonly PartialBlob[]): Piece[] {
    const ends = new Map<PartialBlob, number>();
    for (const { blob, end } of this.#pieces().filter((piece) => this.#isWanted(piece))) {
      ends.set(blob, Math.max(end, ends.get(blob) ?? 0));
    }
    const pieces: Piece[] = [];
    for (const blob of blobs) {
      const { restarts, filled } = blob;
      for (let start = ends.get(blob) ?? 0; start < filled; start += PIECE_LIMIT_BYTES) {
        pieces.push({ blob, restarts, start, end: Math.min(start + PIECE_LIMIT_BYTES, filled) });
      }
    }
    return pieces;
  }

  #pieces(): Piece[] {
    return this.#items.filter((item) => typeof item === "object");
  }

  #isWanted({ blob, restarts }: Piece): boolean {
    return !this.#hasFailed && this.blobs.get(blob.hash) === blob && blob.restarts === restarts;
  }

  #name(index: number): string {
    return `deltafan.${this.#options.channel}.download.${index}`;
  }
}
