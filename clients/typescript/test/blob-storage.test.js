// What an edge stores of an unfinished download, and what it makes of that after a restart.
import assert from "node:assert/strict";
import { test } from "node:test";
import { serve, VALUE, withBlobs, withPackBlob } from "./blob-updates.js";
import { blobRecord, sha256 } from "./packs.js";
import { ack, edgeOf, emptyVersion, scriptedRelay, update } from "./scripted-relay.js";

const ONE = withBlobs(0, 1, { a: VALUE });

function memoryStorage() {
  const items = new Map();
  const written = [];
  return {
    items,
    /** Each stretch of a blob that was ever written. */
    written,
    downloads: () => [...items].filter(([name]) => name.includes(".download.")),
    getItem: async (name) => items.get(name),
    removeItem: async (name) => items.delete(name),
    async setItem(name, text) {
      items.set(name, text);
      if (text && name.includes(".download.")) written.push(atob(JSON.parse(text).base64));
    },
  };
}

/** One run of a program, whose relay sends `message`. */
async function run(t, storage, message) {
  const relay = await scriptedRelay(t);
  const { edge, errors } = edgeOf(t, [relay], { storage });
  const following = edge.follow("c", () => {});
  const peer = await relay.accept();
  peer.send(message);
  /** Serves `value` up to each of `ends`, and gives the request that follows. */
  const serveUpTo = async (ends, value = VALUE) => {
    for (const end of ends) serve(await relay.next("blobs"), value.slice(0, end));
    return relay.next("blobs");
  };
  return { relay, peer, edge, errors, following, serveUpTo };
}

async function interrupted(t, storage = memoryStorage()) {
  const { edge, serveUpTo } = await run(t, storage, ONE);
  await serveUpTo([5, 9, 12]);
  await edge.close();
  return storage;
}

test("a download goes on after each restart, and no byte is written twice", async (t) => {
  const storage = await interrupted(t);
  const second = await run(t, storage, ONE);
  await second.serveUpTo([20]);
  await second.edge.close();

  const { peer, errors, following, serveUpTo } = await run(t, storage, ONE);
  const next = await serveUpTo([]);
  serve(next);
  assert.deepEqual([next.query.offset, await peer.next(), errors], ["20", ack(1), []]);
  assert.equal(following.content.text("a"), VALUE);
  assert.deepEqual([storage.written.join(""), storage.downloads()], [VALUE.slice(0, 20), []]);
});

test("records and whole values are not fetched again", async (t) => {
  const storage = memoryStorage();
  const records = [...blobRecord("a", VALUE), ...blobRecord("b", "whole")];
  const message = withPackBlob(0, 1, { a: VALUE, b: "whole" }, records);
  const first = await run(t, storage, message);
  serve(await first.relay.next("blobs"), records);
  const requests = [await first.relay.next("blobs"), await first.relay.next("blobs")];
  const requestFor = (value) => requests.find(({ hash }) => hash === sha256(value));
  const wholeIsWritten = new Promise((resolve) => {
    const { setItem } = storage;
    storage.setItem = (name, text) => {
      if (text.includes(sha256("whole"))) resolve();
      return setItem(name, text);
    };
  });
  serve(requestFor("whole"), "whole");
  await wholeIsWritten;
  serve(requestFor(VALUE), VALUE.slice(0, 5));
  await first.relay.next("blobs");
  await first.edge.close();

  const { relay, peer, serveUpTo } = await run(t, storage, message);
  const next = await serveUpTo([]);
  serve(next);
  assert.deepEqual([next.query.offset, await peer.next()], ["5", ack(1)]);
  assert.deepEqual(relay.blobRequests, [sha256(VALUE)]);
});

test("a blob that the next update does not name makes room for those that it does", async (t) => {
  const storage = await interrupted(t);
  const { edge, serveUpTo } = await run(t, storage, withBlobs(0, 2, { a: "another" }));
  await serveUpTo([3], "another");
  await edge.close();
  const stored = storage.downloads().map(([, text]) => JSON.parse(text).sha256);
  assert.deepEqual(stored, [sha256("another")]);
});

test("records that a newer update replaces are cleared", async (t) => {
  const storage = memoryStorage();
  let message;
  for (const [index, value] of ["old", "new"].entries()) {
    const records = blobRecord("a", value);
    message = withPackBlob(0, index + 1, { a: value }, records);
    const { edge, serveUpTo } = await run(t, storage, message);
    await serveUpTo([5], records);
    await edge.close();
  }
  const stored = storage.downloads().map(([, text]) => JSON.parse(text).sha256);
  assert.deepEqual(stored, [message.pack_blob.sha256]);
});

test("a deletion blanks a storage without removeItem, whose items are then used again", async (t) => {
  const storage = await interrupted(t, { ...memoryStorage(), removeItem: undefined });
  const { peer, edge, serveUpTo } = await run(t, storage, emptyVersion(2, true));
  assert.deepEqual(await peer.next(), ack(2));
  const lengths = () => storage.downloads().map(([, text]) => Math.sign(text.length));
  assert.deepEqual(lengths(), [0, 0, 0]);
  peer.send(withBlobs(2, 3, { a: VALUE }));
  await serveUpTo([5]);
  await edge.close();
  assert.deepEqual(lengths(), [1, 0, 0]);
});

for (const [name, damage, offsets] of [
  ["wrong bytes", { base64: btoa("XXXX") }, ["12", "0"]],
  ["bytes past the end", { start: 1000 }, ["5"]],
  ["an absurd size", { sha256: sha256("other"), bytes: 2 ** 40 }, ["5"]],
  ["no bytes", { base64: undefined }, ["5"]],
]) {
  test(`the right value comes out of a storage that has ${name}`, async (t) => {
    const storage = await interrupted(t);
    const [item, text] = storage.downloads()[1];
    storage.items.set(item, JSON.stringify({ ...JSON.parse(text), ...damage }));
    const { relay, peer, errors, following } = await run(t, storage, ONE);
    for (const offset of offsets) {
      const next = await relay.next("blobs");
      assert.equal(next.query.offset, offset);
      serve(next);
    }
    assert.deepEqual([await peer.next(), errors, storage.downloads()], [ack(1), [], []]);
    assert.equal(following.content.text("a"), VALUE);
  });
}

test("bytes that failed the hash are not loaded again", async (t) => {
  const storage = memoryStorage();
  const first = await run(t, storage, ONE);
  serve(await first.serveUpTo([5, 9, 99], VALUE.toUpperCase()), VALUE.slice(0, 3));
  await first.relay.next("blobs");
  await first.edge.close();
  const { peer, serveUpTo } = await run(t, storage, ONE);
  const next = await serveUpTo([]);
  serve(next);
  assert.deepEqual([next.query.offset, await peer.next()], ["3", ack(1)]);
});

test("a full storage is reported once and gets its room back, and the download goes on", async (t) => {
  const storage = memoryStorage();
  const { setItem } = storage;
  storage.setItem = (name, text) => {
    if (text && storage.items.size >= 2) throw new Error("full");
    return setItem(name, text);
  };
  const { peer, errors, serveUpTo } = await run(t, storage, ONE);
  const last = await serveUpTo([5, 9, 12, 15, 20]);
  assert.deepEqual(storage.downloads(), []);
  serve(last);
  assert.deepEqual([await peer.next(), errors], [ack(1), ["storage"]]);
  assert.deepEqual([...storage.items.keys()], ["deltafan.c.content"]);

  peer.send(withBlobs(1, 2, { a: "another" }));
  await serveUpTo([3], "another");
  assert.equal(storage.written.at(-1), "ano");
});

test("a download ends though the storage only throws", async (t) => {
  const broken = () => assert.fail("the disk is gone");
  const storage = { getItem: broken, setItem: broken, removeItem: broken };
  const { peer, errors, serveUpTo } = await run(t, storage, ONE);
  serve(await serveUpTo([5, 9]));
  assert.deepEqual([await peer.next(), new Set(errors)], [ack(1), new Set(["storage"])]);
});

test("what release 0.1 stored still opens", async (t) => {
  const { digest, sig } = update(0, 1, { a: "1" });
  const storage = memoryStorage();
  const entries = '"entries":[{"key":"a","base64":"MQ=="}]';
  storage.items.set(
    "deltafan.c.content",
    `{"format":1,"version":1,"digest":"${digest}","sig":"${sig}","deleted":false,${entries}}`,
  );
  const { peer, errors, following } = await run(
    t,
    storage,
    update(1, 2, { a: "1", b: "2" }, [{ key: "b", value: "2" }]),
  );
  assert.equal(peer.subscription.version, 1);
  assert.deepEqual([await peer.next(), await peer.next(), errors], [ack(1), ack(2), []]);
  assert.equal(following.content.text("a"), "1");
});
