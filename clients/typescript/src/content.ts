import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex, concatBytes, hexToBytes } from "@noble/hashes/utils.js";
import { fromUtf8, toUtf8 } from "./encoding.js";

/** A key's new value, or `null` where the key is deleted. */
export interface Change {
  readonly key: string;
  readonly value: Uint8Array | null;
  /** @internal The value's SHA-256, where it is known already. */
  readonly hash?: string;
}

interface Entry {
  readonly value: Uint8Array;
  /** `SHA-256(key) ‖ SHA-256(value)`. */
  readonly leaf: Uint8Array;
}

/** The entries whose leaves share a first byte. */
interface Group {
  readonly entries: ReadonlyMap<string, Entry>;
  readonly hash: Uint8Array;
}

const GROUP_COUNT = 256;
const HASH_BYTES = 32;

/**
 * A channel's keys and values at one version, in no particular order.
 *
 * It never changes: `apply` copies and rehashes only the groups that it touches, and shares the
 * others. Values are shared too, so do not write to them.
 */
export class Content implements Iterable<[string, Uint8Array]> {
  static readonly empty: Content = new Content([]);

  /** The hash of the whole content, as 64 hex digits. */
  readonly digest: string;
  /** The number of keys. */
  readonly size: number = 0;
  readonly #groups: readonly (Group | undefined)[];

  private constructor(groups: readonly (Group | undefined)[]) {
    const hash = sha256.create();
    for (const [index, group] of groups.entries()) {
      if (!group) continue;
      hash.update(Uint8Array.of(index)).update(group.hash);
      this.size += group.entries.size;
    }
    this.#groups = groups;
    this.digest = bytesToHex(hash.digest());
  }

  /** Content with these keys. Text values are taken as UTF-8. */
  static from(entries: Iterable<readonly [string, Uint8Array | string]>): Content {
    return Content.empty.apply(
      Array.from(entries, ([key, value]) => ({
        key,
        value: typeof value === "string" ? toUtf8(value) : value,
      })),
    );
  }

  /** A key's value. */
  get(key: string): Uint8Array | undefined {
    return this.#entry(key)?.value;
  }

  /** @internal A key's value and its SHA-256. */
  withHash(key: string): { value: Uint8Array; hash: string } | undefined {
    const entry = this.#entry(key);
    return entry && { value: entry.value, hash: valueHash(entry) };
  }

  /** @internal The values that have one of these sizes, each after its SHA-256. */
  *valuesByHash(sizes: ReadonlySet<number | undefined>): Generator<[string, Uint8Array]> {
    for (const group of this.#groups) {
      for (const entry of group?.entries.values() ?? []) {
        if (sizes.has(entry.value.length)) yield [valueHash(entry), entry.value];
      }
    }
  }

  /** A key's value, read as UTF-8. */
  text(key: string): string | undefined {
    const value = this.get(key);
    return value && fromUtf8(value);
  }

  *[Symbol.iterator](): Iterator<[string, Uint8Array]> {
    for (const group of this.#groups) {
      for (const [key, { value }] of group?.entries ?? []) yield [key, value];
    }
  }

  /** This content with `changes` made to it. */
  apply(changes: Iterable<Change>): Content {
    const touched = new Map<number, Map<string, Entry>>();
    for (const { key, value, hash } of changes) {
      const keyHash = sha256(toUtf8(key));
      const index = groupIndex(keyHash);
      const entries = touched.get(index) ?? new Map(this.#groups[index]?.entries);
      touched.set(index, entries);
      if (value) {
        const leaf = concatBytes(keyHash, hash ? hexToBytes(hash) : sha256(value));
        entries.set(key, { value, leaf });
      } else {
        entries.delete(key);
      }
    }
    const groups = [...this.#groups];
    for (const [index, entries] of touched) {
      groups[index] = entries.size > 0 ? { entries, hash: hashLeaves(entries) } : undefined;
    }
    return new Content(groups);
  }

  /** The changes that turn `earlier` into this content. */
  changesSince(earlier: Content): Change[] {
    const changes: Change[] = [];
    for (let index = 0; index < GROUP_COUNT; index++) {
      const before = earlier.#groups[index]?.entries;
      const after = this.#groups[index]?.entries;
      if (before === after) continue;
      for (const [key, { value, leaf }] of after ?? []) {
        const old = before?.get(key);
        if (!old || compareLeaves(old.leaf, leaf) !== 0) changes.push({ key, value });
      }
      for (const key of before?.keys() ?? []) {
        if (!after?.has(key)) changes.push({ key, value: null });
      }
    }
    return changes;
  }

  #entry(key: string): Entry | undefined {
    return this.#groups[groupIndex(sha256(toUtf8(key)))]?.entries.get(key);
  }
}

function valueHash({ leaf }: Entry): string {
  return bytesToHex(leaf.subarray(HASH_BYTES));
}

function groupIndex(keyHash: Uint8Array): number {
  return keyHash[0] ?? 0;
}

function hashLeaves(entries: ReadonlyMap<string, Entry>): Uint8Array {
  const leaves = Array.from(entries.values(), ({ leaf }) => leaf).sort(compareLeaves);
  return leaves.reduce((hash, leaf) => hash.update(leaf), sha256.create()).digest();
}

function compareLeaves(left: Uint8Array, right: Uint8Array): number {
  for (let index = 0; index < left.length; index++) {
    const difference = (left[index] ?? 0) - (right[index] ?? 0);
    if (difference !== 0) return difference;
  }
  return 0;
}
