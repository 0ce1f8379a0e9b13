/**
 * A text box turns every line ending into LF, and shows a byte-order mark as a character. This
 * module takes both out before editing, and puts them back afterwards.
 */
import { hasStrayBytes } from "./bytes.js";
import { compare, splitLines } from "./lines.js";

const BYTE_ORDER_MARK = "\ufeff";
/** @type {Record<string, string>} */
const ENDING_NAMES = { "\n": "LF", "\r\n": "CRLF", "\r": "CR" };

/** @param {string} text */
export function forEditing(text) {
  return text.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n");
}

/**
 * Returns `edited` with the byte-order mark and the line endings of `original`. A line that is
 * still there keeps its own ending. A new line takes the ending of the line that it replaces, or
 * else that of the line before it.
 * @param {string} original @param {string} edited
 */
export function afterEditing(original, edited) {
  const lines = splitLines(original.replace(/^\ufeff/, ""));
  const endings = lines.map(endingOf).filter(Boolean);
  let text = original.startsWith(BYTE_ORDER_MARK) ? BYTE_ORDER_MARK : "";
  /** How many lines of the original have been dealt with. */
  let at = 0;
  let lastEnding = endings[0] ?? "\n";
  /** @param {string} line @param {string} [ending] */
  const write = (line, ending = lastEnding) => {
    // After a CR, an empty line's LF would read as the rest of a CRLF. So that line ends in CR too.
    const wouldJoin = line === "\n" && lastEnding === "\r" && ending === "\n";
    if (!wouldJoin) lastEnding = ending;
    text += line.endsWith("\n") ? line.slice(0, -1) + lastEnding : line;
  };
  const plain = splitLines(forEditing(original));
  for (const { removed, added, same } of compare(plain, splitLines(edited))) {
    // A change that was too large to search may hold lines that did not change. Each of those finds
    // its old place here, by its text.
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

/**
 * Describes what the text box does not show of a text.
 * @param {string} text
 */
export function hiddenFeatures(text) {
  const endings = [...new Set(text.match(/\r\n?|\n/g))].map((ending) => ENDING_NAMES[ending]);
  return [
    text.includes("\r") && `${endings.join(" and ")} line ends`,
    text.startsWith(BYTE_ORDER_MARK) && "a byte-order mark",
    hasStrayBytes(text) && "bytes that are not UTF-8, shown as \ufffd",
  ].filter((words) => words !== false);
}

/** @param {string} line */
function endingOf(line) {
  return /\r?\n$|\r$/.exec(line.slice(-2))?.[0] ?? "";
}
