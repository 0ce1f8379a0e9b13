// What an edge does with updates that name blobs, and with those that come meanwhile.
import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { Content } from "../dist/index.js";
import { probe, RECEIVING, serve, TWO, VALUE, withBlobs, withPackBlob } from "./blob-updates.js";
import { blobRecord, frame, insert, sha256, string } from "./packs.js";
import {
  ack,
  atVersionOne,
  edgeOf,
  emptyVersion,
  scriptedRelay,
  update,
} from "./scripted-relay.js";

/** An edge at version 1 that has asked for the blob of version 2. */
async function downloading(t, options) {
  const edge = await atVersionOne(t, options);
  edge.peer.send(TWO);
  return { ...edge, request: await edge.relay.next("blobs") };
}

test("a rename and a rollback fetch nothing, until the channel is deleted", async (t) => {
  const { relay, peer, request, following } = await downloading(t);
  serve(request);
  assert.deepEqual(await peer.next(), ack(2));
  const renamed = [[...string("a"), 0], blobRecord("b", VALUE, { base: "a" })];
  for (const [index, message] of [
    withBlobs(2, 3, { b: VALUE }, renamed),
    update(3, 4, { b: "4" }),
    withBlobs(4, 5, { b: VALUE }),
    withPackBlob(5, 6, { b: "4" }, [1]),
    withPackBlob(6, 7, { b: VALUE }, [1]),
  ].entries()) {
    peer.send(message);
    assert.deepEqual(await peer.next(), ack(3 + index));
  }
  assert.deepEqual([following.content.text("b"), relay.blobRequests.length], [VALUE, 1]);

  peer.send(emptyVersion(8, true), withBlobs(8, 9, { b: VALUE }));
  assert.equal((await relay.next("blobs")).hash, sha256(VALUE));
});

test("records that are a blob are fetched first, and then the blobs that they name", async (t) => {
  const { relay, peer, following } = await atVersionOne(t);
  const records = [...blobRecord("a", VALUE), ...string("b"), 1, ...string("small")];
  const message = withPackBlob(1, 2, { a: VALUE, b: "small" }, records);
  peer.send(message);
  const { hash, query, response } = await relay.next("blobs");
  assert.equal(hash, message.pack_blob.sha256);
  assert.deepEqual(query, { edge: "e", offset: "0", since: "1", version: "2" });
  response.end(frame([insert(records)]));
  serve(await relay.next("blobs"));
  assert.deepEqual([await peer.next(), following.content.text("a")], [ack(2), VALUE]);
});

test("fetched records whose digest does not come out are replaced by a snapshot", async (t) => {
  const { relay, peer } = await atVersionOne(t);
  const records = blobRecord("a", "another");
  peer.send(withPackBlob(1, 2, { a: VALUE }, records));
  serve(await relay.next("blobs"), records);
  assert.deepEqual([(await peer.next()).snapshot, relay.blobRequests.length], [true, 1]);
});

test("another channel does not wait for a download", async (t) => {
  const { edge, peer } = await downloading(t);
  edge.follow("d", () => {});
  assert.equal((await peer.next()).type, "subscribe");
  peer.send(update(0, 1, { a: "1" }, undefined, "d"));
  assert.deepEqual(await peer.next(), { ...ack(1), channel: "d" });
});

test("probes are answered while a download goes on", async (t) => {
  const { peer, request } = await downloading(t);
  peer.send(probe(2, { a: VALUE }));
  assert.deepEqual(await peer.next(), RECEIVING);
  serve(request);
  assert.deepEqual(await peer.next(), ack(2));
});

test("a rollback or a deletion drops a download", async (t) => {
  for (const newer of [update(2, 3, { a: "1" }), { ...emptyVersion(3, true), from: 2 }]) {
    const { peer, request, seen } = await downloading(t);
    peer.send(newer);
    await once(request.response, "close");
    assert.deepEqual([(await peer.next()).version, await peer.next()], [1, ack(1)]);
    peer.send({ ...newer, from: 0 });
    assert.deepEqual([await peer.next(), seen], [ack(3), [1, 3]]);
  }
});

test("a download outlives a forged rollback, the reconnect, and the update sent again", async (t) => {
  const { relay, peer, request, errors } = await downloading(t);
  serve(request, VALUE.slice(0, 5));
  await relay.next("blobs");
  peer.send({ ...update(2, 3, { a: "1" }), sig: update(0, 1, { a: "1" }).sig });

  const second = await relay.accept();
  assert.deepEqual([second.subscription.version, await second.next()], [1, ack(1)]);
  second.send(TWO, probe(2, { a: VALUE }));
  assert.deepEqual(await second.next(), RECEIVING);
  const next = await relay.next("blobs");
  serve(next);
  assert.deepEqual([next.query.offset, await second.next()], ["5", ack(2)]);
  assert.deepEqual([relay.blobRequests.length, errors], [3, ["bad_signature"]]);
});

test("a download begun over SSE ends over pull, which polls from the newest position", async (t) => {
  const relay = await scriptedRelay(t);
  edgeOf(t, [relay], { transports: ["sse", "pull"] }).edge.follow("c", () => {});
  const pack = frame([blobRecord("a", VALUE)]).toString("base64");
  const event = (message) => `data: ${JSON.stringify(message)}\n\n`;
  const { response } = await relay.next("events");
  response.write(event({ ...update(0, 1, { a: VALUE }), changes: undefined, pack }));
  response.write(event(probe(1, { a: VALUE })));
  assert.deepEqual(await relay.next("acks"), RECEIVING);
  serve(await relay.next("blobs"), VALUE.slice(0, 5));
  await relay.next("blobs");
  response.end();
  (await relay.next("events")).response.writeHead(502).end();

  const poll = async (since, body) => {
    const { query, response } = await relay.next("updates");
    assert.equal(query.since, `${since}`);
    if (Buffer.isBuffer(body)) response.setHeader("content-type", "application/octet-stream");
    if (body) response.end(Buffer.isBuffer(body) ? body : JSON.stringify(body));
    return query;
  };
  await poll(0, withBlobs(0, 1, { a: VALUE }));
  await poll(1, update(1, 2, { a: VALUE, b: "2" }));
  const records = [blobRecord("a", VALUE), [...string("b"), 1, ...string("2")]];
  await poll(0, withBlobs(0, 2, { a: VALUE, b: "2" }, records));
  await poll(2, probe(2, { a: VALUE, b: "2" }));
  assert.deepEqual(await relay.next("acks"), RECEIVING);
  const { digest, audits } = await poll(2, { type: "audit", channel: "c", id: 7 });
  assert.deepEqual([digest, audits], [probe(2, { a: VALUE, b: "2" }).digest, "true"]);
  const nothing = { version: 0, digest: Content.empty.digest };
  assert.deepEqual(await relay.next("acks"), { type: "report", channel: "c", id: 7, ...nothing });
  await poll(2);
  const next = await relay.next("blobs");
  serve(next);
  assert.deepEqual([next.query.offset, await relay.next("acks")], ["5", ack(2)]);
});
