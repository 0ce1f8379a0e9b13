import assert from "node:assert/strict";
import { test } from "node:test";
import { deferred, messages, running, span, storageOf, tell, upTo } from "./messages.js";
import { ack, token } from "./scripted-relay.js";

test("an edge without a cursor runs and answers nothing until the center tells it", async (t) => {
  const { relay, peer, calls, errors } = await running(t, { known: null });
  peer.send(messages(3, upTo(3)));
  const { query, request, response } = await relay.next("cursor");
  assert.deepEqual([query, request.headers.authorization], [{ edge: "e" }, `Bearer ${token}`]);
  response.writeHead(503).end();
  tell(await relay.next("cursor"), { cursor: 2, joined: 1 });
  const results = { cursor: 3, spans: [span(1, 2, "unknown")] };
  assert.deepEqual(await peer.next(), { ...ack(3), results });
  assert.deepEqual({ calls, errors }, { calls: [3], errors: ["no_cursor"] });
});

test("closing does not wait for the center to tell the cursor", async (t) => {
  const { relay, peer, edge, errors } = await running(t, { known: null, timeoutMs: 1e6 });
  peer.send(messages(1, [1]));
  await relay.next("cursor");
  await edge.close();
  assert.deepEqual([await peer.next(), errors], [{ type: "goodbye" }, []]);
});

for (const [startAt, expected, spans] of [
  ["oldest", [1, 2, 3], []],
  ["now", [3], [span(1, 2, "expired")]],
]) {
  test(`a new edge that starts at ${startAt} runs ${expected}`, async (t) => {
    const { send, next, calls } = await running(t, { known: { joined: 2 }, options: { startAt } });
    send(messages(3, upTo(3)));
    assert.deepEqual([(await next("ack")).results.spans, calls], [spans, expected]);
  });
}

for (const [earlier, expected] of [
  [messages(2, upTo(2)), 3],
  [{ type: "current", channel: "c", version: 0 }, 1],
]) {
  test(`an observer that starts now asks nothing, and runs ${expected} first`, async (t) => {
    const first = deferred();
    const setup = { id: undefined, known: null, options: { startAt: "now" } };
    const { peer } = await running(t, { ...setup, handle: first.resolve });
    peer.send(earlier, messages(3, upTo(3)));
    assert.equal(await first, expected);
  });
}

test("a cursor stored by release 0.1 is used, and its past is unknown", async (t) => {
  const storage = storageOf([["deltafan.c.cursor", '{"format":1,"number":2}']]);
  const { send, next, calls } = await running(t, { storage, known: null });
  send(messages(3, upTo(3)));
  assert.deepEqual([(await next("ack")).results.spans, calls], [[span(1, 2, "unknown")], [3]]);
  const { format, number } = JSON.parse(storage.getItem("deltafan.c.cursor"));
  assert.deepEqual({ format, number }, { format: 1, number: 3 });
});

test("a damaged or newer cursor is reported, and the center is asked", async (t) => {
  for (const text of ["{", '{"format":1,"number":1,"spans":[{}]}', '{"format":2,"number":1}']) {
    const storage = storageOf([["deltafan.c.cursor", text]]);
    const { send, next, calls, errors } = await running(t, { storage, known: { cursor: 2 } });
    send(messages(3, upTo(3)));
    await next("ack");
    assert.deepEqual({ calls, errors }, { calls: [3], errors: ["storage"] });
  }
});

test("a cursor above last in a newer version moves back", async (t) => {
  const { send, next, calls } = await running(t);
  send(messages(4, [4]));
  await next("ack");
  send(messages(5, [], { last: 2 }));
  assert.deepEqual((await next("ack")).results, { cursor: 2, spans: [span(1, 2, "expired")] });
  send(messages(6, [3]));
  await next("ack");
  assert.deepEqual(calls, ["missed 3", 4, 3]);
});

test("a relay that is behind moves back neither the center's cursor nor a stored one", async (t) => {
  const storage = storageOf();
  for (const known of [{ cursor: 3 }, null]) {
    const { send, next, calls, edge } = await running(t, { storage, known });
    for (const version of upTo(4)) {
      send(messages(version, upTo(version)));
      await next("ack");
    }
    await edge.close();
    assert.deepEqual(calls, known ? [4] : []);
  }
});
