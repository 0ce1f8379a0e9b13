/** Turns a pack into changes. Nothing in it is trusted: the digest of the result decides. */
import type { Change, Content } from "../content.js";
import { fromUtf8 } from "../encoding.js";
import { Input } from "./input.js";

const RECORD = { deleted: 0, value: 1, patched: 2 };
const STEP = { insert: 0, copy: 1, add: 2 };

/** Charged for each change, so that endless empty ones reach the limit too. */
export const CHANGE_OVERHEAD_BYTES = 64;
/** The decoder moves its whole window for each block, so tiny blocks must run out too. */
const LIMIT_BYTES_PER_BLOCK = 8192;
const SPARE_BLOCKS = 64;

class TooLarge extends Error {}

/** The changes that `pack` makes to `content`. "unusable" is malformed, or for another base. */
export function unpack(
  pack: Uint8Array,
  content: Content,
  limitBytes: number,
): Change[] | "too-large" | "unusable" {
  const input = new Input(pack, SPARE_BLOCKS + limitBytes / LIMIT_BYTES_PER_BLOCK);
  let usedBytes = 0;
  const allocate = (): Uint8Array => {
    const sizeBytes = input.number();
    if ((usedBytes += sizeBytes) > limitBytes) throw new TooLarge();
    return new Uint8Array(sizeBytes);
  };
  const readKey = (): string => fromUtf8(input.fill(allocate()));
  const readValue = (): Uint8Array | null => {
    const kind = input.number();
    if (kind === RECORD.deleted) return null;
    if (kind === RECORD.value) return input.fill(allocate());
    const base = kind === RECORD.patched && content.get(readKey());
    if (!base) throw new RangeError("a record is of no known kind, or its base is not held");
    return patch(input, base, allocate());
  };

  const changes = new Map<string, Change>();
  try {
    while (input.hasMore()) {
      usedBytes += CHANGE_OVERHEAD_BYTES;
      const key = readKey();
      if (changes.has(key)) return "unusable";
      changes.set(key, { key, value: readValue() });
    }
  } catch (error) {
    return error instanceof TooLarge ? "too-large" : "unusable";
  }
  return [...changes.values()];
}

/** Fills `value` by the steps of one record. */
function patch(input: Input, base: Uint8Array, value: Uint8Array): Uint8Array {
  for (let filled = 0, cursor = 0; filled < value.length;) {
    const head = input.number();
    const kind = head % 4;
    const length = Math.floor(head / 4);
    if (kind > STEP.add || length === 0) throw new RangeError("a step is malformed");
    const target = stretch(value, filled, length);
    filled += length;
    if (kind === STEP.insert) {
      input.fill(target);
      continue;
    }
    const move = input.number();
    cursor += Math.floor(move / 2) * (move % 2 ? -1 : 1);
    const source = stretch(base, cursor, length);
    cursor += length;
    if (kind === STEP.copy) {
      target.set(source);
    } else {
      input.fill(target);
      for (let at = 0; at < length; at++) target[at] = (target[at] ?? 0) + (source[at] ?? 0);
    }
  }
  return value;
}

function stretch(bytes: Uint8Array, start: number, length: number): Uint8Array {
  if (start < 0 || start + length > bytes.length) throw new RangeError("a step is out of bounds");
  return bytes.subarray(start, start + length);
}
