// How a blob is made from blocks, whatever happens to the responses.
import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { refuse, serve, TWO, VALUE, withBlobs, withPackBlob } from "./blob-updates.js";
import { LONG_MS, longTimers, watchBodies } from "./pacing.js";
import { blobRecord, copy, frame, insert, number, sha256 } from "./packs.js";
import { ack, atVersionOne, edgeOf, scriptedRelay, update } from "./scripted-relay.js";

const asked = ({ query }) => [Number(query.offset), query.base];

test("a record's own block is the first, and may be the only one", async (t) => {
  const { relay, peer, following } = await atVersionOne(t);
  const block = frame([[...copy(1), ...insert("2")]]);
  peer.send(withBlobs(1, 2, { a: "12" }, [blobRecord("a", "12", { base: "a", block })]));
  assert.deepEqual([await peer.next(), relay.blobRequests], [ack(2), []]);

  const records = [blobRecord("b", "12-13!", { base: "a", block: frame([copy(2)]) })];
  peer.send(withBlobs(2, 3, { a: "12", b: "12-13!" }, records));
  const add = [...number(4 * 2 + 2), 0, 0, 1];
  for (const [offset, steps] of [
    [2, [...insert("-"), ...add]],
    [5, insert("!")],
  ]) {
    const next = await relay.next("blobs");
    assert.deepEqual([next.hash, ...asked(next)], [sha256("12-13!"), offset, sha256("12")]);
    assert.match(next.request.headers.authorization, /^Bearer /);
    next.response.end(frame([steps]));
  }
  assert.deepEqual([await peer.next(), following.content.text("b")], [ack(3), "12-13!"]);
});

test("cut responses cost no more than the zstd block that each was cut in", async (t) => {
  const write = watchBodies(t);
  const { relay, peer, errors } = await atVersionOne(t);
  const value = Array.from({ length: 150_000 }, (_, n) => n).join();
  peer.send(withBlobs(1, 2, { a: value }));
  const [blockBytes, cutBytes] = [2 ** 17, 300_000];
  let [sentBytes, cuts] = [0, 0];
  for (; ; cuts++) {
    const { query, response } = await relay.next("blobs");
    // One step, so that every cut falls inside it. Its head takes 4 bytes.
    assert.equal(Number(query.offset), cuts * (2 * blockBytes - 4) + Number(cuts === 3));
    const steps = insert(value.slice(Number(query.offset)));
    const length = Math.ceil(steps.length / blockBytes);
    const body = frame(
      Array.from({ length }, (_, n) => steps.slice(n * blockBytes, (n + 1) * blockBytes)),
    );
    sentBytes += Math.min(body.length, cutBytes);
    await write(response, body.subarray(0, cutBytes));
    // A proxy may end a body early as if it were whole.
    if (cuts === 1 || body.length <= cutBytes) response.end();
    else response.destroy();
    if (body.length <= cutBytes) break;
  }
  assert.deepEqual([await peer.next(), cuts, errors], [ack(2), 3, []]);
  assert.ok(sentBytes < value.length + cuts * blockBytes);
});

test("only silence times a response out, and what came is kept", async (t) => {
  const pass = longTimers(t);
  const write = watchBodies(t);
  const { relay, peer, errors } = await atVersionOne(t, {
    timeoutMs: LONG_MS,
    heartbeatMs: 80 * LONG_MS,
  });
  peer.send(TWO);
  const { response } = await relay.next("blobs");
  for (const byte of frame([insert(VALUE.slice(0, 12)), []]).subarray(0, -3)) {
    await pass(0.9 * LONG_MS);
    await write(response, Buffer.of(byte));
  }
  await pass(LONG_MS);
  const next = await relay.next("blobs");
  serve(next);
  assert.deepEqual([next.query.offset, await peer.next(), errors], ["12", ack(2), []]);
});

for (const [name, block] of Object.entries({
  "a patch of another base": frame([[...copy(1), ...insert(VALUE.slice(1))]]),
  "a step past the base": frame([copy(2)]),
  "a block that adds nothing": frame([[]]),
  "a block that ends inside a step": frame([insert(VALUE).slice(0, 9)]),
  "a block over 4 MiB": Buffer.concat([frame([insert("a"), []]), Buffer.alloc(2 ** 22)]),
  "a bomb": frame([number(4 * 2 ** 32), ...Array(2 ** 15).fill(2 ** 17)]),
  "endless steps": frame(Array(2 ** 15).fill(2 ** 17), { repeated: 4 }),
})) {
  test(`after ${name}, the value is fetched whole`, async (t) => {
    const { relay, peer, errors } = await atVersionOne(t);
    peer.send(TWO);
    const first = await relay.next("blobs");
    first.response.end(block);
    const second = await relay.next("blobs");
    assert.deepEqual([first, second].map(asked), [
      [0, sha256("1")],
      [0, undefined],
    ]);
    serve(second);
    assert.deepEqual([await peer.next(), errors], [ack(2), []]);
  });
}

test("a relay is left when a value is wrong twice", async (t) => {
  const { relay, peer, errors, seen } = await atVersionOne(t);
  peer.send(TWO);
  serve(await relay.next("blobs"), VALUE.toUpperCase());
  serve(await relay.next("blobs"), VALUE.toUpperCase());
  const second = await relay.accept();
  assert.deepEqual([await second.next(), errors, seen], [ack(1), ["bad_digest"], [1]]);
  second.send(TWO);
  serve(await relay.next("blobs"));
  assert.deepEqual(await second.next(), ack(2));
});

test("after a 404 the edge subscribes again, and keeps what it can use", async (t) => {
  const { relay, peer, errors } = await atVersionOne(t);
  peer.send(TWO);
  serve(await relay.next("blobs"), VALUE.slice(0, 5));
  refuse(await relay.next("blobs"), 404, "no_blob");
  assert.deepEqual([(await peer.next()).version, await peer.next()], [1, ack(1)]);
  peer.send(withBlobs(1, 3, { a: VALUE }));
  const next = await relay.next("blobs");
  serve(next);
  assert.deepEqual([next.query.offset, await peer.next(), errors], ["5", ack(3), []]);
});

test("a 503 is asked again, and after six the next relay goes on", async (t) => {
  const relays = [await scriptedRelay(t), await scriptedRelay(t)];
  const { edge, errors } = edgeOf(t, relays);
  edge.follow("c", () => {});
  (await relays[0].accept()).send(withBlobs(0, 1, { a: VALUE }));
  refuse(await relays[0].next("blobs"), 503, "unavailable");
  serve(await relays[0].next("blobs"), VALUE.slice(0, 5));
  for (let n = 0; n < 6; n++) refuse(await relays[0].next("blobs"), 503, "unavailable");

  const peer = await relays[1].accept();
  const next = await relays[1].next("blobs");
  serve(next);
  assert.deepEqual([peer.subscription.version, next.query.offset], [0, "5"]);
  assert.deepEqual([await peer.next(), errors], [ack(1), ["stalled"]]);
});

test("four blobs are fetched at once, and equal ones once", async (t) => {
  const { relay, peer } = await atVersionOne(t);
  const content = { a: "A", b: "B", c: "A", d: "D", e: "E", f: "F" };
  const valueOf = ({ hash }) => Object.values(content).find((value) => sha256(value) === hash);
  peer.send(withBlobs(1, 2, content));
  const open = [];
  while (open.length < 4) open.push(await relay.next("blobs"));
  assert.deepEqual(open.map(valueOf).sort(), ["A", "B", "D", "E"]);
  for (const each of open) serve(each, valueOf(each));
  serve(await relay.next("blobs"), "F");
  assert.deepEqual([await peer.next(), relay.blobRequests.length], [ack(2), 5]);
});

test("nothing is fetched for an update that is too large, forged or garbled", async (t) => {
  const large = { a: "a".repeat(600), b: "b".repeat(600) };
  const named = withPackBlob(0, 2, { a: VALUE }, [1]);
  for (const [code, message] of [
    ["too_large", withBlobs(0, 2, large)],
    ["too_large", withBlobs(0, 2, { a: VALUE }, [blobRecord("a", VALUE, { size: 2 ** 50 })])],
    ["too_large", withPackBlob(0, 2, large, Array(1001).fill(0))],
    ["bad_digest", withBlobs(0, 2, { a: VALUE }, [blobRecord("a", "another")])],
    ["bad_signature", { ...named, sig: update(0, 3, {}).sig }],
    ["bad_message", { ...named, pack_blob: { sha256: "../acks", bytes: 1 } }],
  ]) {
    const { relay, peer, errors } = await atVersionOne(t, { maxUpdateBytes: 1000 });
    peer.send(message);
    await relay.accept();
    assert.deepEqual([errors, relay.blobRequests], [[code], []]);
  }
});

test("leaving a channel ends its download", async (t) => {
  const { relay, peer, following } = await atVersionOne(t);
  peer.send(TWO);
  const { response } = await relay.next("blobs");
  await Promise.all([once(response, "close"), following.stop()]);
});
