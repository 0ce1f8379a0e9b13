/** A text box knows only one line ending, and shows a byte-order mark. This takes both out, and puts them back. */
import { hasStrayBytes } from "./bytes.js";
import { compare, splitLines } from "./lines.js";

const MARK = "\ufeff";
/** @type {Record<string, string>} */
const ENDING_NAMES = { "\n": "LF", "\r\n": "CRLF", "\r": "CR" };

/** @param {string} text */
export function forEditing(text) {
  return text.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n");
}

/**
 * `edited` with the mark and the line endings of `original`. A line that is still there keeps its own
 * ending. A new one takes that of the line that it replaces, or else of the line before.
 * @param {string} original @param {string} edited
 */
export function afterEditing(original, edited) {
  const lines = splitLines(original.replace(/^\ufeff/, ""));
  const endings = lines.map(endingOf).filter(Boolean);
  let [text, at, last] = [original.startsWith(MARK) ? MARK : "", 0, endings[0] ?? "\n"];
  /** @param {string} line @param {string} [ending] */
  const write = (line, ending = last) => {
    // After a CR, an empty line's LF would read as the rest of a CRLF.
    last = line === "\n" && last === "\r" && ending === "\n" ? last : ending;
    text += line.endsWith("\n") ? line.slice(0, -1) + last : line;
  };
  const plain = splitLines(forEditing(original));
  for (const { removed, added, same } of compare(plain, splitLines(edited))) {
    // A change that was too large to search may hold lines that are as they were.
    const places = Map.groupBy([...removed.keys()].reverse(), (index) => removed[index]);
    for (const [index, line] of added.entries()) {
      const place = places.get(line)?.pop() ?? Math.min(index, removed.length - 1);
      write(line, endings[at + place]);
    }
    at += removed.length;
    for (const line of same) write(line, endings[at++]);
  }
  return text;
}

/** What the box does not show of a text, in words. @param {string} text */
export function peculiarities(text) {
  const endings = [...new Set(text.match(/\r\n?|\n/g))].map((ending) => ENDING_NAMES[ending]);
  return [
    text.includes("\r") && `${endings.join(" and ")} line ends`,
    text.startsWith(MARK) && "a byte-order mark",
    hasStrayBytes(text) && "bytes that are not UTF-8, shown as \ufffd",
  ].filter((words) => words !== false);
}

/** @param {string} line */
function endingOf(line) {
  return /\r?\n$|\r$/.exec(line.slice(-2))?.[0] ?? "";
}
