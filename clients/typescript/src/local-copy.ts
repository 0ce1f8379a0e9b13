import { Content } from "./content.js";
import { fromBase64, toBase64 } from "./encoding.js";
import { DeltafanError, describe } from "./error.js";
import type { Held } from "./rule.js";
import { asCount, asObject, asString } from "./wire.js";

/** Where an edge keeps its state. `localStorage` fits as it is; any method may be async. */
export interface EdgeStorage {
  getItem(name: string): string | null | undefined | Promise<string | null | undefined>;
  setItem(name: string, text: string): unknown;
  /** Without it, an item that is no longer needed is set to the empty string. */
  removeItem?(name: string): unknown;
}

const FORMAT = 1;

/**
 * One channel's records in the application's storage. Storage that fails is reported and does not
 * stop the edge: at worst it fetches a snapshot, or runs a message again.
 */
export class LocalCopy {
  readonly #storage: EdgeStorage | undefined;
  readonly #channel: string;
  readonly #onError: (error: DeltafanError) => void;

  constructor(
    storage: EdgeStorage | undefined,
    channel: string,
    onError: (error: DeltafanError) => void,
  ) {
    this.#storage = storage;
    this.#channel = channel;
    this.#onError = onError;
  }

  loadContent(): Promise<Held | undefined> {
    return this.load("content", (record) => {
      if (record.dropped === true) return undefined;
      if (!Array.isArray(record.entries)) throw new TypeError("expected a list of entries");
      const content = Content.from(
        record.entries.map((item) => {
          const entry = asObject(item);
          return [asString(entry.key), fromBase64(asString(entry.base64))] as const;
        }),
      );
      if (content.digest !== record.digest) throw new Error("its digest does not come out");
      return {
        version: asCount(record.version),
        digest: content.digest,
        sig: asString(record.sig),
        deleted: record.deleted === true,
        content,
      };
    });
  }

  saveContent({ content, ...position }: Held): Promise<boolean> {
    return this.save("content", () => ({
      ...position,
      entries: Array.from(content, ([key, value]) => ({ key, base64: toBase64(value) })),
    }));
  }

  dropContent(): Promise<boolean> {
    return this.save("content", () => ({ dropped: true }));
  }

  /** The last version that the handler rejected. */
  loadRejected(): Promise<number | undefined> {
    return this.load("rejected", (record) => asCount(record.number));
  }

  saveRejected(number: number): Promise<boolean> {
    return this.save("rejected", () => ({ number }));
  }

  async load<T>(
    name: string,
    read: (record: Record<string, unknown>) => T,
  ): Promise<T | undefined> {
    try {
      const text = await this.#storage?.getItem(this.#itemName(name));
      if (typeof text !== "string") return undefined;
      const record = asObject(JSON.parse(text));
      if (asCount(record.format) > FORMAT) throw new Error("a newer client wrote it");
      return read(record);
    } catch (cause) {
      this.#report(`cannot use ${this.#itemName(name)}, so starting afresh`, cause);
      return undefined;
    }
  }

  /** Says whether the record is now stored. */
  async save(name: string, record: () => object): Promise<boolean> {
    if (!this.#storage) return false;
    try {
      const text = JSON.stringify({ format: FORMAT, ...record() });
      await this.#storage.setItem(this.#itemName(name), text);
      return true;
    } catch (cause) {
      this.#report(`cannot save ${this.#itemName(name)}`, cause);
      return false;
    }
  }

  #itemName(name: string): string {
    return `deltafan.${this.#channel}.${name}`;
  }

  #report(what: string, cause: unknown): void {
    const message = `${what}: ${describe(cause)}`;
    this.#onError(new DeltafanError("storage", message, { channel: this.#channel, cause }));
  }
}
