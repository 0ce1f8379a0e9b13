/** Telling whether a value holds a private key. A test keeps the marks equal to the center's. */

/** Each mark, or pair of marks, gives a key away. */
export const MARKS = [
  ["PRIVATE KEY-"],
  ["PRIVATE KEY BLOCK-"],
  ["PRIVATE KEY ----"],
  ["UFJJVkFURSBLRVkt"],
  ["BSSVZBVEUgS0VZL"],
  ["QUklWQVRFIEtFWS"],
  ["PuTTY-User-Key-File-"],
  ["AGE-SECRET-KEY-"],
  ["BEGIN OpenVPN Static key"],
  ['"kty"', '"d"'],
  ['"kty"', '"k"'],
  ["[Interface]", "PrivateKey"],
];

/** @param {string} text */
export function hasPrivateKey(text) {
  return MARKS.some((marks) => marks.every((mark) => text.includes(mark)));
}
