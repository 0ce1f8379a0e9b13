import assert from "node:assert/strict";
import { test } from "node:test";
import { crashed, deferred, messages, running, span, storageOf, upTo } from "./messages.js";
import { edgeOf } from "./scripted-relay.js";

const failOn = (bad) => (what) => [what].flat().includes(bad) && assert.fail(`no ${bad}`);
const isTwo = (what) => [what].flat().includes(2);

/** Runs one snapshot to its ack, and probes for the ack that repeats every output. */
async function acked(t, snapshot, setup) {
  const run = await running(t, setup);
  run.send(snapshot);
  await run.next("ack");
  run.peer.send({ ...snapshot, from: snapshot.version, changes: [] });
  return { ...run, ...(await run.next("ack")).results };
}

test("a message that fails maxAttempts times, across a restart, is passed", async (t) => {
  const setup = { storage: storageOf(), handle: failOn(2), options: { maxAttempts: 2 } };
  const first = await running(t, setup);
  first.send(messages(3, upTo(3)));
  await first.next("nack");
  await first.edge.close();
  const { calls, spans, errors } = await acked(t, messages(3, upTo(3)), setup);
  assert.deepEqual(
    [first.calls, calls],
    [
      [1, 2],
      [2, 3],
    ],
  );
  assert.deepEqual(
    { spans, errors },
    { spans: [span(2, 2, "failed", "no 2")], errors: ["rejected"] },
  );
});

test("a message that failed is retried by itself, and then acked", async (t) => {
  let tries = 0;
  const { calls, spans } = await acked(t, messages(2, upTo(2)), {
    handle: () => assert.ok(tries++),
  });
  assert.deepEqual({ calls, spans }, { calls: [1, 1, 2], spans: [] });
});

test("a message is run again after one interruption, and is unknown after two", async (t) => {
  const snapshot = messages(3, upTo(3));
  const once = await crashed(t, snapshot, isTwo);
  const storage = await crashed(t, snapshot, isTwo, { storage: once });
  const { calls, spans, errors } = await acked(t, snapshot, { storage });
  assert.deepEqual([calls, spans, errors], [[3], [span(2, 2, "unknown")], ["interrupted"]]);
});

test("a gap whose onMissed was interrupted twice is unknown", async (t) => {
  const [snapshot, isMissed] = [messages(3, [3]), (what) => what === "missed 2"];
  const once = await crashed(t, snapshot, isMissed);
  const storage = await crashed(t, snapshot, isMissed, { storage: once });
  const { calls, spans } = await acked(t, snapshot, { storage });
  assert.deepEqual([calls, spans], [[3], [span(1, 2, "unknown")]]);
});

test("a message that was interrupted and then expired is unknown, and made up for", async (t) => {
  const storage = await crashed(t, messages(3, upTo(3)), isTwo);
  const { calls, spans } = await acked(t, messages(4, [], { last: 3 }), { storage });
  assert.deepEqual([calls, spans], [["missed 2"], [span(2, 2, "unknown"), span(3, 3, "expired")]]);
});

test("a handler that throws was not interrupted", async (t) => {
  const storage = storageOf();
  for (let starts = 0; starts < 3; starts++) {
    const { send, peer, edge } = await running(t, { storage, handle: failOn(1) });
    send(messages(1, [1]));
    assert.deepEqual([(await peer.next()).type, (await peer.next()).type], ["results", "nack"]);
    await edge.close();
  }
});

test("at most once, an interruption and a failure are both final", async (t) => {
  const [snapshot, options] = [messages(4, upTo(4)), { atMostOnce: true }];
  const storage = await crashed(t, snapshot, isTwo, { options });
  const { calls, spans } = await acked(t, snapshot, { storage, options, handle: failOn(3) });
  assert.deepEqual(
    [calls, spans],
    [
      [3, 4],
      [span(2, 2, "unknown"), span(3, 3, "failed", "no 3")],
    ],
  );
});

test("at most once, nothing runs while the storage fails", async (t) => {
  const storage = { getItem() {}, setItem: () => assert.fail("full") };
  const { send, next, calls } = await running(t, { storage, options: { atMostOnce: true } });
  send(messages(1, [1]));
  assert.match((await next("nack")).reason, /cannot store/);
  assert.deepEqual(calls, []);
});

test("a batch has one output, and ends at its size or at a gap", async (t) => {
  const setup = { options: { batchSize: 2 }, handle: (what) => what[0] === 1 && "both" };
  const { send, next, calls } = await running(t, setup);
  send(messages(5, [1, 2, 3, 5]));
  assert.deepEqual((await next("results")).results.spans, [span(1, 2, "ran", "both")]);
  await next("ack");
  assert.deepEqual(calls, [[1, 2], [3], "missed 1", [5]]);
});

test("a batch that fails is halved, until the bad message stands alone", async (t) => {
  const { send, next, calls } = await running(t, { options: { batchSize: 4 }, handle: failOn(4) });
  send(messages(4, upTo(4)));
  await next("nack");
  assert.deepEqual(calls, [[1, 2, 3, 4], [1, 2], [3, 4], [3], [4]]);
});

test("with maxAttempts, a batch that fails is run singly, and only the bad message fails", async (t) => {
  const setup = { options: { batchSize: 3, maxAttempts: 1 }, handle: failOn(2) };
  const { calls, spans } = await acked(t, messages(5, upTo(5)), setup);
  assert.deepEqual(calls, [[1, 2, 3], [1], [2], [3], [4, 5]]);
  assert.deepEqual(spans, [span(2, 2, "failed", "no 2")]);
});

test("at most once, a batch that fails is not split", async (t) => {
  const options = { batchSize: 3, atMostOnce: true };
  const setup = { options, storage: storageOf(), handle: failOn(2) };
  const { calls, spans } = await acked(t, messages(3, upTo(3)), setup);
  assert.deepEqual([calls, spans], [[[1, 2, 3]], [span(1, 3, "failed", "no 2")]]);
});

test("a batch that was interrupted is run singly", async (t) => {
  const [snapshot, options] = [messages(5, upTo(5)), { batchSize: 3 }];
  const storage = await crashed(t, snapshot, isTwo, { options });
  const { calls } = await acked(t, snapshot, { storage, options });
  assert.deepEqual(calls, [[1], [2], [3], [4, 5]]);
});

test("a message that failed until it expired keeps its reason, and the rest are expired", async (t) => {
  const { send, next, calls } = await running(t, { handle: failOn(1) });
  send(messages(3, upTo(3)));
  await next("nack");
  send(messages(4, [], { last: 3 }));
  const { results } = await next("ack");
  assert.deepEqual(results.spans, [span(1, 1, "failed", "no 1"), span(2, 3, "expired")]);
  assert.equal(calls.at(-1), "missed 3");
});

test("cancelling the message that an edge is stuck on lets the later ones run", async (t) => {
  const { send, next, calls } = await running(t, { handle: failOn(1) });
  send(messages(2, upTo(2)));
  const { reason } = await next("nack");
  send(messages(3, [2], { cancelled: [1] }));
  assert.deepEqual((await next("results")).results.spans, [span(1, 1, "cancelled", reason)]);
  assert.deepEqual((await next("ack")).results.spans, [span(1, 1, "cancelled")]);
  assert.deepEqual(
    calls.filter((what) => what !== 1),
    [2],
  );
});

test("a gap ends before a cancelled message, however long it is", async (t) => {
  for (const gap of [1, 1e9]) {
    const { calls, spans } = await acked(t, messages(9, [gap + 2], { cancelled: [gap + 1] }));
    assert.deepEqual(calls, [`missed ${gap}`, gap + 2]);
    assert.deepEqual(spans, [span(1, gap, "expired"), span(gap + 1, gap + 1, "cancelled")]);
  }
});

test("a message that a newer version has cancelled or expired is not begun", async (t) => {
  const [begun, busy] = [deferred(), deferred()];
  const { send, next, peer, calls } = await running(t, { handle: () => (begun.resolve(), busy) });
  send(messages(4, upTo(4)));
  await begun;
  const newer = messages(5, [4], { cancelled: [2] });
  // The reply to a probe shows that the version before it was taken.
  peer.send(newer, { ...newer, from: 5, changes: [] });
  await next("results");
  busy.resolve();
  assert.equal((await next("ack")).version, 5);
  assert.deepEqual(calls, [1, "missed 1", 4]);
});

test("message options that cannot work are refused at once, with the cause", (t) => {
  const { edge } = edgeOf(t, [{ url: "http://127.0.0.1:1" }]);
  const [onMessage, onBatch] = [() => {}, () => {}];
  for (const [handlers, options, message] of [
    [{}, {}, /onMessage or onBatch/],
    [{ onMessage, onBatch }, {}, /onMessage or onBatch/],
    [{ onMessage }, { batchSize: 2 }, /needs onBatch/],
    [{ onBatch }, { batchSize: 1.5 }, /batchSize must/],
    [{ onMessage }, { maxAttempts: 0 }, /maxAttempts must/],
    [{ onMessage }, { startAt: "newest" }, /startAt must/],
    [{ onMessage }, { atMostOnce: "no" }, /true or false/],
    [{ onMessage }, { atMostOnce: true }, /storage/],
    [{ onMessage }, { atMostOnce: true, maxAttempts: 2 }, /one attempt/],
    [{ onMessage }, { atmostonce: true }, /no option atmostonce/],
  ]) {
    assert.throws(() => edge.runMessages("c", handlers, options), { name: "TypeError", message });
  }
});
