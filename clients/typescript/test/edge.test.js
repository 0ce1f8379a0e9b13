import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:net";
import { test } from "node:test";
import { Edge } from "../dist/index.js";
import {
  ack,
  atVersionOne,
  edgeOf,
  emptyVersion,
  scriptedRelay,
  token,
  update,
} from "./scripted-relay.js";

test("a probe, an old snapshot and unknown messages change nothing", async (t) => {
  const { peer, seen } = await atVersionOne(t);
  peer.send(update(1, 2, { a: "2" }));
  assert.deepEqual(await peer.next(), ack(2));
  peer.send({ type: "novelty" }, update(2, 2, { a: "2" }, []), update(0, 1, { a: "1" }));
  assert.deepEqual([await peer.next(), await peer.next()], [ack(2), ack(2)]);
  assert.deepEqual(seen, [1, 2]);
});

test("a gap makes the edge subscribe again and repeat its answer", async (t) => {
  const { peer, seen } = await atVersionOne(t);
  peer.send(update(2, 3, { a: "3" }));
  const { digest, sig } = update(0, 1, { a: "1" });
  assert.deepEqual(await peer.next(), { type: "subscribe", channel: "c", version: 1, digest, sig });
  assert.deepEqual(await peer.next(), ack(1));
  assert.deepEqual(seen, [1]);
});

test("a delta whose digest does not come out is replaced by a snapshot", async (t) => {
  const { peer, following } = await atVersionOne(t);
  peer.send(update(1, 2, { a: "2" }, [{ key: "a", value: "garbled" }]));
  assert.equal((await peer.next()).snapshot, true);
  assert.equal(following.content.text("a"), "1");
});

test("an update that the center did not sign is never applied", async (t) => {
  const { relay, peer, seen, errors } = await atVersionOne(t);
  peer.send({ ...update(1, 2, { a: "forged" }), sig: update(1, 2, { a: "2" }).sig });
  assert.equal((await relay.accept()).subscription.version, 1);
  assert.deepEqual({ seen, errors }, { seen: [1], errors: ["bad_signature"] });
});

test("an update whose deletion mark was altered is never applied", async (t) => {
  for (const altered of [
    { ...emptyVersion(2, true), deleted: undefined },
    { ...emptyVersion(2, false), deleted: true },
    { ...emptyVersion(2, false), empty_sig: emptyVersion(1, false).empty_sig },
    { ...update(1, 2, { a: "2" }), deleted: true },
    { ...emptyVersion(2, false), empty_sig: undefined },
    { ...emptyVersion(2, true), empty_sig: undefined },
  ]) {
    const { relay, peer, seen, errors } = await atVersionOne(t);
    peer.send(altered);
    const { subscription } = await Promise.race([relay.accept(), peer.next()]);
    assert.deepEqual({ seen, errors }, { seen: [1], errors: ["bad_signature"] });
    assert.equal(subscription.version, 1);
  }
});

test("only a signed update says that a channel was deleted", async (t) => {
  const marks = [];
  const { peer } = await atVersionOne(t, { handler: ({ deleted }) => marks.push(deleted) });
  peer.send({ type: "error", channel: "c", code: "deleted", message: "" });
  peer.send({ type: "current", channel: "c", version: 0 }, { ...emptyVersion(1, true), from: 1 });
  assert.deepEqual(await peer.next(), ack(1));
  for (const version of [2, 3]) {
    peer.send(emptyVersion(version, version === 3));
    assert.deepEqual(await peer.next(), ack(version));
  }
  assert.deepEqual(marks, [false, false, true]);
});

test("nothing of an update is applied if the connection breaks between its parts", async (t) => {
  const { relay, peer, following } = await atVersionOne(t);
  const part = (changes, more) => ({ ...update(1, 2, { a: "1", b: "xy" }, changes), more });
  const first = part([{ key: "b", value: "x" }], true);
  peer.send(first);
  peer.drop();

  const second = await relay.accept();
  assert.equal(second.subscription.version, 1);
  assert.deepEqual(await second.next(), ack(1));
  second.send(first, part([{ key: "b", base64: "eQ==", append: true }], false));
  assert.deepEqual(await second.next(), ack(2));
  assert.equal(following.content.text("b"), "xy");
});

test("parts without end are cut off at the size limit", async (t) => {
  const { relay, peer, errors } = await atVersionOne(t, { maxUpdateBytes: 1000 });
  peer.send(...Array(5).fill({ ...update(1, 2, { b: "x".repeat(300) }), more: true }));
  await relay.accept();
  assert.deepEqual(errors, ["too_large"]);
});

test("versions that pass while the handler is busy are merged, and acked after it", async (t) => {
  let release;
  const busy = new Promise((resolve) => (release = resolve));
  const { peer, seen } = await atVersionOne(t, { handler: ({ version }) => version === 2 && busy });
  peer.send(update(1, 2, { a: "2" }), update(2, 3, { a: "3" }), update(3, 4, { a: "4" }));
  peer.send(update(4, 4, { a: "4" }, []));
  assert.deepEqual(await peer.next(), ack(1));
  release();
  assert.deepEqual([await peer.next(), await peer.next()], [ack(2), ack(4)]);
  assert.deepEqual(seen, [1, 2, 4]);
});

test("a damaged or newer local copy is reported and not used", async (t) => {
  const items = new Map();
  const storage = { getItem: (name) => items.get(name), setItem: items.set.bind(items) };
  await (await atVersionOne(t, { storage })).edge.close();
  const saved = items.get("deltafan.c.content");
  const newer = saved.replace('"format":1', '"format":2');

  for (const damaged of ["", "\0\0\0", saved.slice(0, 50), saved.replace("MQ==", "Mg=="), newer]) {
    items.set("deltafan.c.content", damaged);
    const relay = await scriptedRelay(t);
    const { edge, errors } = edgeOf(t, [relay], { storage });
    edge.follow("c", () => {});
    assert.equal((await relay.accept()).subscription.version, 0);
    assert.deepEqual(errors, ["storage"]);
  }
});

test("a stale relay is left for another, but not when all are stale", async (t) => {
  const relays = [await scriptedRelay(t), await scriptedRelay(t)];
  edgeOf(t, relays).edge.follow("c", () => {});
  const stale = { type: "error", code: "stale", message: "no center" };
  (await relays[0].accept()).send(stale);
  const second = await relays[1].accept();
  second.send(stale, update(0, 1, { a: "1" }));
  assert.deepEqual(await second.next(), ack(1));
});

for (const transport of ["websocket", "sse", "pull"]) {
  test(`a server that accepts and says nothing is timed out over ${transport}`, async (t) => {
    const server = createServer((socket) => socket.resume()).listen(0, "127.0.0.1");
    await once(server, "listening");
    t.after(() => server.close());
    const url = `http://127.0.0.1:${server.address().port}`;
    const error = await new Promise((onError) => {
      const { edge } = edgeOf(t, [{ url }], { transports: [transport], timeoutMs: 100, onError });
      edge.follow("c", () => {});
    });
    assert.equal(error.code, "timeout");
  });
}

test("a relay that goes silent after the handshake is left for the next", async (t) => {
  const relays = [await scriptedRelay(t), await scriptedRelay(t)];
  const { edge, errors } = edgeOf(t, relays, { timeoutMs: 500 });
  edge.follow("c", () => {});
  await relays[1].accept();
  assert.equal(errors[0], "timeout");
});

test("options that cannot work are refused at once, with the cause", () => {
  const good = { relays: ["http://127.0.0.1:1"], token: `\ufeff${token}\r\n` };
  assert.throws(() => new Edge({ ...good, relays: [] }), /at least one relay/);
  assert.throws(() => new Edge({ ...good, relays: ["localhost:7410"] }), /http:\/\//);
  assert.throws(() => new Edge({ ...good, token: "secret" }), /not a deltafan token/);
  assert.throws(() => new Edge({ ...good, id: "two words" }), /edge id/);
  assert.throws(() => new Edge({ ...good, labels: { a: "1,b=2" } }), /comma/);
  assert.throws(() => new Edge({ ...good, transports: ["ws"] }), /websocket, sse, pull/);
  assert.throws(() => new Edge({ ...good, heartbeatMs: NaN }), /heartbeatMs/);
  assert.throws(() => new Edge(good).follow("../x", () => {}), /channel name/);
});
