// A version that has been withdrawn never reaches the handler, and its fix does not wait behind it.
import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { serve, withBlobs } from "./blob-updates.js";
import { blobRecord, sha256, string } from "./packs.js";
import { ack, atVersionOne, edgeOf, scriptedRelay, update } from "./scripted-relay.js";

/** The value of `a` in a version that needs a download. All have one size. */
const large = (version) => `a value that stands for large one ${version % 10}`;
const largeUpdate = (from, version) => withBlobs(from, version, { a: large(version) });

/** Expects the edge to ask for the difference from `own`, and to repeat its ack of `applied`. */
async function asks(peer, own, applied = own) {
  const { type, version } = await peer.next();
  assert.deepEqual([type, version, await peer.next()], ["subscribe", own, ack(applied)]);
}

test("a small fix ends the download of a mistake", async (t) => {
  const { relay, peer, seen } = await atVersionOne(t);
  peer.send(largeUpdate(1, 2));
  const { response } = await relay.next("blobs");
  const closed = once(response, "close");
  peer.send(update(2, 3, { a: "fix" }));
  await asks(peer, 1);
  peer.send(update(1, 3, { a: "fix" }));
  assert.deepEqual([await peer.next(), seen], [ack(3), [1, 3]]);
  await closed;
});

test("a newer version that needs the same blob lets its download run", async (t) => {
  const { relay, peer, seen } = await atVersionOne(t);
  peer.send(largeUpdate(1, 2));
  const request = await relay.next("blobs");
  const content = { a: large(2), b: "3" };
  peer.send(update(2, 3, content));
  await asks(peer, 1);
  const records = [blobRecord("a", large(2)), [...string("b"), 1, ...string("3")]];
  peer.send(withBlobs(1, 3, content, records), update(3, 3, content, []));
  assert.equal((await peer.next()).type, "receiving");
  serve(request, large(2));
  assert.deepEqual([await peer.next(), seen, relay.blobRequests.length], [ack(3), [1, 3], 1]);
});

test("an edge that large versions outpace starts over twice, skips one, and then applies", async (t) => {
  const { relay, peer, seen } = await atVersionOne(t);
  const requestFor = async (version) => {
    const request = await relay.next("blobs");
    assert.equal(request.hash, sha256(large(version)));
    return request;
  };
  /** Publishes `version`, and replies to the edge's question. */
  const publish = async (version, own) => {
    peer.send(largeUpdate(version - 1, version));
    await asks(peer, own, 1);
    peer.send(largeUpdate(own, version));
  };
  const finishLate = async (request, version) => {
    // Its reply to a probe shows that the edge has read the newer version before the download ends.
    peer.send(update(version + 1, version + 1, { a: large(version + 1) }, []));
    assert.equal((await peer.next()).type, "receiving");
    serve(request, large(version));
    await asks(peer, version, 1);
    peer.send(largeUpdate(version, version + 1));
  };

  peer.send(largeUpdate(1, 2));
  await requestFor(2);
  await publish(3, 1);
  await requestFor(3);
  await publish(4, 1);
  const fourth = await requestFor(4);
  await publish(5, 1);
  await finishLate(fourth, 4);
  const fifth = await requestFor(5);
  await publish(6, 4);
  await finishLate(fifth, 5);
  assert.deepEqual([await peer.next(), seen], [ack(5), [1, 5]]);
  serve(await requestFor(6), large(6));
  assert.deepEqual(await peer.next(), ack(6));
});

test("a version is withheld no longer once probes show that the newer one will not come", async (t) => {
  const { relay, peer, seen } = await atVersionOne(t);
  peer.send(largeUpdate(1, 2));
  const request = await relay.next("blobs");
  peer.send(largeUpdate(2, 3));
  await asks(peer, 1);
  serve(request, large(2));
  await asks(peer, 2, 1);

  const probe = update(2, 2, { a: large(2) }, []);
  peer.send(probe);
  assert.deepEqual([await peer.next(), seen], [ack(1), [1]]);
  peer.send(probe);
  assert.deepEqual([await peer.next(), await peer.next()], [ack(1), ack(2)]);
});

test("a version that waits for the handler is skipped while its fix is being fetched", async (t) => {
  const relay = await scriptedRelay(t);
  const seen = [];
  let release;
  const released = new Promise((resolve) => (release = resolve));
  edgeOf(t, [relay]).edge.follow("c", async ({ version }) => {
    seen.push(version);
    await released;
  });
  const peer = await relay.accept();
  peer.send(update(0, 1, { a: "1" }), update(1, 2, { a: "mistake" }), largeUpdate(2, 3));
  const request = await relay.next("blobs");
  release();
  assert.deepEqual(await peer.next(), ack(1));
  serve(request, large(3));
  assert.deepEqual([await peer.next(), seen], [ack(3), [1, 3]]);
});

test("a stored version does not come back after a restart if its fix could not be stored", async (t) => {
  const items = new Map();
  const storage = {
    getItem: (name) => items.get(name),
    setItem(name, text) {
      if (text.length > 1000) throw new Error("the storage is full");
      items.set(name, text);
    },
  };
  const { relay, peer, edge } = await atVersionOne(t, { storage });
  peer.send(update(1, 2, { a: "fix".repeat(1000) }));
  assert.deepEqual(await peer.next(), ack(2));
  await edge.close();

  const seen = [];
  edgeOf(t, [relay], { storage }).edge.follow("c", ({ version }) => seen.push(version));
  assert.deepEqual([(await relay.accept()).subscription.version, seen], [0, []]);
});
