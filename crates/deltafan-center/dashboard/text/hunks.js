/** The lines of a diff, from the center's text or from two values. */
import { compare, splitLines } from "./lines.js";

/** @typedef {{ sign: string, text: string }} Line `sign` is `+`, `-`, a space, or `@` for a remark. */

const CONTEXT_LINES = 3;

/** @param {string} unified @returns {Line[]} */
export function parseHunks(unified) {
  return splitLines(unified).map((line) =>
    /^[@\\]/.test(line) ? { sign: "@", text: line } : { sign: line.charAt(0), text: line.slice(1) },
  );
}

/** @param {string} oldText @param {string} newText */
export function hunksBetween(oldText, newText) {
  const runs = compare(splitLines(oldText), splitLines(newText));
  /** @type {Line[]} */
  const lines = [];
  /** @param {string} sign @param {string[]} texts */
  const add = (sign, texts) => {
    for (const text of texts) {
      lines.push({ sign, text });
      if (!/[\r\n]/.test(text.slice(-1))) {
        lines.push({ sign: "@", text: "\\ No newline at end of file" });
      }
    }
  };
  let number = 1;
  for (const [index, { removed, added, same }] of runs.entries()) {
    add("-", removed);
    add("+", added);
    number += added.length + same.length;
    // The unchanged lines give context after this change, and before the next. The first run has no change.
    const after = same.slice(0, index === 0 ? 0 : CONTEXT_LINES);
    add(" ", after);
    if (index === runs.length - 1) break;
    const rest = same.slice(after.length);
    const before = rest.slice(-CONTEXT_LINES);
    if (rest.length > before.length) {
      lines.push({ sign: "@", text: `@@ line ${number - before.length} @@` });
    }
    add(" ", before);
  }
  return lines;
}
