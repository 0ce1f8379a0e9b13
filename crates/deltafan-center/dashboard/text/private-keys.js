/** Tells whether a value holds a private key. A test keeps this table equal to the center's. */

/** A value holds a private key if it contains all the texts of any one row. */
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
