import type { Input } from "./input.js";

const STEP = { insert: 0, copy: 1, add: 2 };

/** A value of a known size, of which the first `filled` bytes are there. */
export interface Growing {
  readonly bytes: Uint8Array;
  filled: number;
}

/** Runs steps while `hasMore`. If one throws, `value` keeps the bytes that it gave until then. */
export function runSteps(
  input: Input,
  base: Uint8Array,
  value: Growing,
  hasMore: () => boolean,
): void {
  for (let cursor = 0; hasMore();) {
    const head = input.number();
    const kind = head % 4;
    const length = Math.floor(head / 4);
    if (kind > STEP.add || length === 0) throw new RangeError("a step is malformed");
    const target = stretch(value.bytes, value.filled, length);
    if (kind !== STEP.insert) {
      const move = input.number();
      cursor += Math.floor(move / 2) * (move % 2 ? -1 : 1);
      target.set(stretch(base, cursor, length));
      cursor += length;
    }
    if (kind === STEP.copy) {
      value.filled += length;
      continue;
    }
    for (let at = 0; at < length;) {
      const piece = input.piece(length - at);
      if (kind === STEP.insert) target.set(piece, at);
      else addTo(target.subarray(at), piece);
      at += piece.length;
      value.filled += piece.length;
    }
  }
}

function addTo(target: Uint8Array, piece: Uint8Array): void {
  for (let at = 0; at < piece.length; at++) target[at] = (target[at] ?? 0) + (piece[at] ?? 0);
}

function stretch(bytes: Uint8Array, start: number, length: number): Uint8Array {
  if (start < 0 || start + length > bytes.length) throw new RangeError("a step is out of bounds");
  return bytes.subarray(start, start + length);
}
