import assert from "node:assert/strict";
import { test } from "node:test";
import { running, span } from "./messages.js";
import { update } from "./scripted-relay.js";

const FLOOR = 1_800_000_000_000_000;

for (const [number, expected] of [
  [FLOOR + 1, [1, FLOOR + 1]],
  [FLOOR + 3, [1, "missed 2", FLOOR + 3]],
]) {
  test(`numbers that a restore skipped are not missed ones: ${expected}`, async (t) => {
    const { send, next, calls } = await running(t);
    const content = { "0000000000000001": "a", [number]: "b", last: String(number) };
    send(update(0, 2, { ...content, skipped: `2-${FLOOR}` }));
    const { results } = await next("ack");
    assert.deepEqual(calls, expected);
    assert.deepEqual(results.spans, [span(2, number - 1, "expired")]);
  });
}
