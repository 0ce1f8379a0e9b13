/** Comparing two texts, as lists of lines or of words. */

/** @typedef {{ removed: string[], added: string[], same: string[] }} Run A change, and what follows it unchanged. */

/**
 * The search takes the square of this in time and memory. If more edits are needed, everything
 * between the common start and the common end counts as one change.
 */
const MAX_EDITS = 2000;

/**
 * Splits a text into lines, each with its own ending: LF, CRLF or CR.
 * @param {string} text
 * @returns {string[]}
 */
export function splitLines(text) {
  return text.match(/[^\r\n]*(?:\r\n?|\n)|[^\r\n]+/g) ?? [];
}

/**
 * The runs that turn `old` into `now`. The first run changes nothing.
 * @param {string[]} old
 * @param {string[]} now
 * @returns {Run[]}
 */
export function compare(old, now) {
  const shorter = Math.min(old.length, now.length);
  // These count the items that both lists start with, and that both end with.
  let head = 0;
  let tail = 0;
  while (head < shorter && old[head] === now[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === now.at(-1 - tail)) tail++;
  const left = old.slice(head, old.length - tail);
  const right = now.slice(head, now.length - tail);

  /** @type {Run[]} */
  const runs = [{ removed: [], added: [], same: old.slice(0, head) }];
  let x = 0;
  let y = 0;
  const end = { x: left.length, y: right.length, length: tail };
  for (const match of [...matches(left, right), end]) {
    const same = old.slice(head + match.x, head + match.x + match.length);
    runs.push({ removed: left.slice(x, match.x), added: right.slice(y, match.y), same });
    x = match.x + match.length;
    y = match.y + match.length;
  }
  return runs;
}

/**
 * Finds the stretches that both lists have, in order, by Myers's search for the fewest edits.
 * Throughout, `x` is an index into `left` and `y` is an index into `right`.
 * @param {string[]} left @param {string[]} right
 */
function matches(left, right) {
  /**
   * `fronts[edits][inserted]` is the furthest `x` that a path reaches with that many edits, of
   * which that many are insertions.
   * @type {Int32Array[]}
   */
  const fronts = [];
  /**
   * Where the best path stands right after its last edit, and its insertions `before` that edit.
   * @param {number} edits @param {number} inserted
   */
  const stepTo = (edits, inserted) => {
    const byInserting = fronts[edits - 1]?.[inserted - 1] ?? -1;
    const byRemoving = (fronts[edits - 1]?.[inserted] ?? -2) + 1;
    const x = Math.max(byInserting, byRemoving, 0);
    return { x, y: x - edits + 2 * inserted, before: inserted - Number(byInserting >= byRemoving) };
  };
  /**
   * Walks a finished path backwards, and collects the stretches between its edits.
   * @param {number} edits @param {number} inserted
   */
  const pathTo = (edits, inserted) => {
    const found = [];
    for (; edits >= 0; edits--) {
      const { x, y, before } = stepTo(edits, inserted);
      const length = (fronts[edits]?.[inserted] ?? x) - x;
      if (length > 0) found.push({ x, y, length });
      inserted = before;
    }
    return found.reverse();
  };
  for (let edits = 0; edits <= MAX_EDITS; edits++) {
    const front = new Int32Array(edits + 1);
    fronts.push(front);
    for (let inserted = 0; inserted <= edits; inserted++) {
      let { x, y } = stepTo(edits, inserted);
      while (x < left.length && left[x] === right[y]) {
        x++;
        y++;
      }
      front[inserted] = x;
      if (x === left.length && y === right.length) return pathTo(edits, inserted);
    }
  }
  return [];
}
