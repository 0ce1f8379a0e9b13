import assert from "node:assert/strict";
import { test } from "node:test";
import { deferred, messages, running, storageOf, upTo } from "./messages.js";
import { ack, edgeOf, scriptedRelay, update } from "./scripted-relay.js";

test("an edge that saw the name unpublished runs what was sent while it slept", async (t) => {
  const stored = deferred();
  const storage = storageOf();
  const noting = { ...storage, setItem: (...item) => stored.resolve(storage.setItem(...item)) };
  const options = { startAt: "now", atMostOnce: true };
  const before = await running(t, { storage: noting, options, known: null });
  before.peer.send({ type: "current", channel: "c", version: 0 });
  await stored;
  await before.edge.close();

  // The center knows nothing of the edge, and takes it for new.
  const { send, next, calls } = await running(t, { storage, options, known: { joined: 2 } });
  send(messages(2, upTo(2)));
  await next("ack");
  assert.deepEqual(calls, [1, 2]);
});

test("an at-most-once edge without its storage repeats nothing that it may have begun", async (t) => {
  const setup = { storage: storageOf(), options: { atMostOnce: true }, known: { cursor: 1 } };
  const { send, next, calls } = await running(t, setup);
  send(messages(2, upTo(2)));
  const { outcome, output } = (await next("ack")).results.spans.at(-1);
  assert.equal(outcome, "unknown");
  assert.match(output, /lost its cursor/);
  send(messages(3, upTo(3)));
  await next("ack");
  assert.deepEqual(calls, [3]);
});

test("following a message channel runs nothing, so it is never acked", async (t) => {
  const relay = await scriptedRelay(t);
  const seen = [];
  edgeOf(t, [relay]).edge.follow("c", ({ version }) => void seen.push(version));
  const peer = await relay.accept();
  peer.send(update(0, 1, { last: "7" }));
  assert.deepEqual(await peer.next(), ack(1));
  for (const snapshot of [messages(2, [8]), messages(3, [], { last: 8 })]) {
    peer.send(snapshot);
    const { type, reason } = await peer.next();
    assert.equal(type, "nack");
    assert.match(reason, /runMessages/);
  }
  assert.deepEqual(seen, [1, 2, 3]);
});
