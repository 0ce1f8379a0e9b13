/** Turns a pack into changes. Nothing in it is trusted: the digest of the result decides. */
import { bytesToHex } from "@noble/hashes/utils.js";
import type { Change, Content } from "../content.js";
import { fromUtf8 } from "../encoding.js";
import type { BlobName } from "../wire.js";
import { Input } from "./input.js";
import { runSteps } from "./steps.js";

const RECORD = { deleted: 0, value: 1, patched: 2, blob: 3 };
const HASH_BYTES = 32;

/** Charged for each change, so that endless empty ones reach the limit too. */
export const CHANGE_OVERHEAD_BYTES = 64;

/** With `blob`, the value is an empty stand-in under the real value's hash. */
export interface PackedChange extends Change {
  readonly blob?: BlobName & { readonly baseKey: string; readonly block: Uint8Array };
}

/** "unusable" is malformed, or for another base. */
export type Unpacked = readonly PackedChange[] | "too-large" | "unusable";

class TooLarge extends Error {}

/** The changes that `pack` makes to `content`. */
export function unpack(pack: Uint8Array, content: Content, limitBytes: number): Unpacked {
  return readRecords(Input.compressed(pack, limitBytes), content, limitBytes);
}

export function readRecords(input: Input, content: Content, limitBytes: number): Unpacked {
  let usedBytes = 0;
  const readSize = (): number => {
    const sizeBytes = input.number();
    if ((usedBytes += sizeBytes) > limitBytes) throw new TooLarge();
    return sizeBytes;
  };
  const readBytes = (): Uint8Array => input.bytes(readSize());
  const readKey = (): string => fromUtf8(readBytes());
  const readChange = (key: string): PackedChange => {
    const kind = input.number();
    if (kind === RECORD.deleted) return { key, value: null };
    if (kind === RECORD.value) return { key, value: readBytes() };
    if (kind === RECORD.blob) {
      const hash = bytesToHex(input.bytes(HASH_BYTES));
      const blob = { hash, sizeBytes: readSize(), baseKey: readKey(), block: readBytes() };
      return { key, value: new Uint8Array(), hash, blob };
    }
    const base = kind === RECORD.patched && content.get(readKey());
    if (!base) throw new RangeError("a record is of no known kind, or its base is not held");
    const value = { bytes: new Uint8Array(readSize()), filled: 0 };
    runSteps(input, base, value, () => value.filled < value.bytes.length);
    return { key, value: value.bytes };
  };

  const changes = new Map<string, PackedChange>();
  try {
    while (input.hasMore()) {
      usedBytes += CHANGE_OVERHEAD_BYTES;
      const key = readKey();
      if (changes.has(key)) return "unusable";
      changes.set(key, readChange(key));
    }
  } catch (error) {
    return error instanceof TooLarge ? "too-large" : "unusable";
  }
  return [...changes.values()];
}
