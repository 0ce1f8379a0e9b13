// What the editor and the diffs do to text, on many small inputs from a fixed seed.
import assert from "node:assert/strict";
import { test } from "node:test";
import { fromText, toText } from "../../crates/deltafan-center/dashboard/text/bytes.js";
import { afterEditing, forEditing } from "../../crates/deltafan-center/dashboard/text/editing.js";
import { compare } from "../../crates/deltafan-center/dashboard/text/lines.js";

// Node 20 lacks this, which every supported browser has.
Map.groupBy ??= (items, keyOf) =>
  items.reduce(
    (map, item) => map.set(keyOf(item), [...(map.get(keyOf(item)) ?? []), item]),
    new Map(),
  );

let seed = 1;
const below = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
const listOf = (choices) => Array.from({ length: below(12) }, () => choices[below(choices.length)]);

function longestCommon(left, right) {
  let row = Array(right.length + 1).fill(0);
  for (const item of left) {
    const next = [0];
    right.forEach((other, at) =>
      next.push(item === other ? row[at] + 1 : Math.max(row[at + 1], next[at])),
    );
    row = next;
  }
  return row.at(-1);
}

test("a comparison gives back both sides, with the fewest changes", () => {
  for (let round = 0; round < 5000; round++) {
    const old = listOf("abc");
    const now = listOf("abc");
    const runs = compare(old, now);
    assert.deepEqual(
      runs.flatMap(({ removed, same }) => [...removed, ...same]),
      old,
    );
    assert.deepEqual(
      runs.flatMap(({ added, same }) => [...added, ...same]),
      now,
    );
    assert.equal(runs.flatMap(({ same }) => same).length, longestCommon(old, now));
  }
});

test("any bytes survive the editor untouched, and any edit reads back as it was typed", () => {
  const pieces = [
    [97],
    [10],
    [13],
    [0xe9],
    [0xc3, 0xa9],
    [0xef, 0xbf, 0xbd],
    [0xed, 0xb2, 0x80],
    [0xf0, 0x9f],
    [0xf0, 0x9f, 0x92, 0xa9],
    [0xef, 0xbb, 0xbf],
    [0xc0, 0x80],
  ];
  for (let round = 0; round < 5000; round++) {
    const bytes = Uint8Array.from(listOf(pieces).flat());
    const text = toText(bytes);
    assert.deepEqual(fromText(afterEditing(text, forEditing(text))), bytes);
    const typed = listOf("a\n").join("");
    assert.equal(forEditing(afterEditing(text, typed)), typed);
  }
});

test("lines keep their own endings through an edit too large to search", () => {
  const lines = Array.from({ length: 6000 }, (_, n) => `line ${n}${n % 3 ? "\n" : "\r\n"}`);
  const kept = lines.filter((_, n) => n % 2 === 0).join("");
  assert.equal(afterEditing(lines.join(""), forEditing(kept)), kept);
});
