/**
 * Values as text, and back, with no byte lost. A byte that is not UTF-8 becomes the lone surrogate
 * U+DC00 plus its value, which no valid text contains.
 */

/**
 * Applies to a binary string, which has one character for each byte. Its group matches a run of
 * well-formed UTF-8 beyond ASCII. Otherwise it matches one stray byte.
 */
const BEYOND_ASCII =
  /((?:[\xc2-\xdf][\x80-\xbf]|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])[\x80-\xbf]|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2}){1,1000})|[\x80-\xff]/g;
const STRAY_BYTE = /([\udc80-\udcff])/u;
/** A stray byte is shown as this code plus its value. */
const STRAY_BASE = 0xdc00;
/** A call can take only so many arguments. */
const BYTES_PER_CALL = 8192;
const utf8 = new TextDecoder("utf-8", { ignoreBOM: true });

/**
 * Returns null for a binary value, which is one with a zero byte.
 * @param {Uint8Array} bytes
 */
export function toText(bytes) {
  if (bytes.includes(0)) return null;
  const text = utf8.decode(bytes);
  if (!text.includes("\ufffd")) return text;
  return toBinary(bytes).replace(
    BEYOND_ASCII,
    (/** @type {string} */ found, /** @type {string | undefined} */ valid) =>
      valid
        ? utf8.decode(fromBinary(valid))
        : String.fromCharCode(STRAY_BASE + found.charCodeAt(0)),
  );
}

/** @param {string} text */
export function fromText(text) {
  const encoder = new TextEncoder();
  // Splitting keeps what the pattern captures, so every second piece is a stray byte.
  const pieces = text
    .split(STRAY_BYTE)
    .map((piece, index) =>
      index % 2
        ? String.fromCharCode(piece.charCodeAt(0) - STRAY_BASE)
        : toBinary(encoder.encode(piece)),
    );
  return fromBinary(pieces.join(""));
}

/** @param {string} text */
export function hasStrayBytes(text) {
  return STRAY_BYTE.test(text);
}

/** @param {Uint8Array} bytes */
export function toBase64(bytes) {
  return btoa(toBinary(bytes));
}

/** @param {string} base64 */
export function fromBase64(base64) {
  return fromBinary(atob(base64));
}

/** @param {Uint8Array} bytes */
function toBinary(bytes) {
  let binary = "";
  for (let at = 0; at < bytes.length; at += BYTES_PER_CALL) {
    binary += String(
      Reflect.apply(String.fromCharCode, null, bytes.subarray(at, at + BYTES_PER_CALL)),
    );
  }
  return binary;
}

/** @param {string} binary */
function fromBinary(binary) {
  return new Uint8Array(binary.length).map((_, at) => binary.charCodeAt(at));
}
