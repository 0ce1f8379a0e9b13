/** Conversions between bytes and text that Node and browsers share. */

const encoder = new TextEncoder();
// A byte-order mark is part of the value, and must survive decoding.
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
/** Keeps a spread below every engine's limit on the number of arguments. */
const SPREAD_BYTES = 8192;

export function toUtf8(text: string): Uint8Array<ArrayBuffer> {
  return encoder.encode(text);
}

export function fromUtf8(bytes: Uint8Array): string {
  return decoder.decode(bytes);
}

/** The longest start of `text` that fits in `limitBytes` of UTF-8, with no lone surrogate. */
export function cutToBytes(text: string, limitBytes: number): string {
  const bytes = new Uint8Array(limitBytes);
  return fromUtf8(bytes.subarray(0, encoder.encodeInto(text, bytes).written));
}

/** Reads both alphabets, with or without padding. */
export function fromBase64(text: string): Uint8Array<ArrayBuffer> {
  const binary = atob(text.replaceAll("-", "+").replaceAll("_", "/"));
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

export function toBase64(bytes: Uint8Array): string {
  let binary = "";
  for (let start = 0; start < bytes.length; start += SPREAD_BYTES) {
    binary += String.fromCharCode(...bytes.subarray(start, start + SPREAD_BYTES));
  }
  return btoa(binary);
}

export function join(pieces: readonly Uint8Array[]): Uint8Array {
  if (pieces.length === 1 && pieces[0]) return pieces[0];
  const joined = new Uint8Array(pieces.reduce((total, piece) => total + piece.length, 0));
  let offset = 0;
  for (const piece of pieces) {
    joined.set(piece, offset);
    offset += piece.length;
  }
  return joined;
}
