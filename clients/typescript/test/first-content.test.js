// An edge that has applied nothing tries again, and falls back to an earlier version.
import assert from "node:assert/strict";
import { test } from "node:test";
import { deferred, messages, running } from "./messages.js";
import { ack, atVersionOne, edgeOf, scriptedRelay, update } from "./scripted-relay.js";

const newest = update(0, 5, { a: "5" });
const earlier = update(0, 3, { a: "3" });
const nack = { ...ack(5), type: "nack", reason: "no" };
const NONE = { error: { code: "no_fallback", message: "none" } };

/** An edge that has rejected version 5, and has asked for a fallback. */
async function rejecting(t, accepts, options) {
  const relay = await scriptedRelay(t);
  const { edge, errors } = edgeOf(t, [relay], options);
  const seen = [];
  const following = edge.follow("c", async ({ version, fallback }) => {
    seen.push(fallback ? `fallback ${version}` : version);
    if (!(await accepts(version, seen.length))) throw new Error("no");
  });
  const peer = await relay.accept();
  peer.send(newest);
  assert.deepEqual(await peer.next(), nack);
  return { relay, peer, errors, seen, following, ...(await relay.next("fallback")) };
}

test("a first failure is tried again, and its nack is withdrawn", async (t) => {
  const { peer, response, errors } = await rejecting(t, (_, tries) => tries > 1);
  response.writeHead(404).end(JSON.stringify(NONE));
  const { type, snapshot } = await peer.next();
  peer.send(newest);
  assert.deepEqual([type, snapshot, await peer.next()], ["subscribe", true, ack(5)]);
  assert.deepEqual(errors, ["rejected"]);
});

test("the fallback is acked beside the nack, on every connection, and the own version stays", async (t) => {
  const { relay, peer, query, response, following } = await rejecting(t, (each) => each !== 5);
  assert.deepEqual(query, { version: "5", packs: "true" });
  response.end(JSON.stringify(earlier));
  while ((await peer.next()).type !== "ack");
  assert.deepEqual([await peer.next(), await peer.next()], [ack(3), nack]);
  assert.deepEqual([following.version, following.content.text("a")], [3, "3"]);

  peer.drop();
  const again = await relay.accept();
  assert.equal(again.subscription.version, 5);
  assert.deepEqual([await again.next(), await again.next()], [ack(3), nack]);
  again.send(update(5, 6, { a: "6" }));
  assert.deepEqual(await again.next(), ack(6));
});

test("the two take turns, and a rejected fallback is never nacked", async (t) => {
  let fallbacks = 0;
  const accepts = (version) => version === 3 && ++fallbacks === 2;
  const { peer, response, seen } = await rejecting(t, accepts);
  response.end(JSON.stringify(earlier));
  for (let answer; (answer = await peer.next()).type !== "ack";) assert.deepEqual(answer, nack);
  assert.deepEqual([await peer.next(), await peer.next()], [ack(3), nack]);
  assert.deepEqual(seen.slice(seen.indexOf("fallback 3")), ["fallback 3", 5, "fallback 3", 5]);
});

for (const [code, offered] of [
  ["bad_signature", { ...earlier, sig: newest.sig }],
  ["bad_digest", { ...earlier, changes: newest.changes }],
  ["bad_message", update(0, 6, { a: "6" })],
  ["bad_message", update(2, 3, { a: "3" })],
]) {
  test(`a fallback from ${offered.from} to ${offered.version} is not applied: ${code}`, async (t) => {
    const failed = deferred();
    const onError = (error) => error.code !== "rejected" && failed.resolve(error.code);
    const { response, following } = await rejecting(t, (version) => version !== 5, { onError });
    response.end(JSON.stringify(offered));
    assert.deepEqual([await failed, following.version], [code, 0]);
  });
}

test("a fallback does not go back behind the version that an earlier run accepted", async (t) => {
  const { digest, sig } = update(0, 4, { a: "4" });
  const stored = { format: 1, version: 4, digest, sig, entries: [{ key: "a", base64: btoa("4") }] };
  const getItem = (name) => (name.endsWith("content") ? JSON.stringify(stored) : undefined);
  const relay = await scriptedRelay(t);
  const { edge } = edgeOf(t, [relay], { storage: { getItem, setItem() {} } });
  const following = edge.follow("c", ({ version }) => assert.equal(version, 3));
  await relay.accept();
  (await relay.next("fallback")).response.end(JSON.stringify(earlier));
  await relay.next("fallback");
  assert.equal(following.version, 0);
});

test("an edge that has applied a version, or runs messages, asks for no fallback", async (t) => {
  const fetched = t.mock.method(globalThis, "fetch");
  const { peer } = await atVersionOne(t, { handler: ({ version }) => assert.equal(version, 1) });
  for (const version of [2, 3]) {
    peer.send(update(0, version, { a: "2" }));
    assert.equal((await peer.next()).type, "nack");
  }
  const { send, next } = await running(t, { handle: () => assert.fail() });
  for (const version of [1, 2]) {
    send(messages(version, [1]));
    await next("nack");
  }
  assert.ok(!fetched.mock.calls.some(({ arguments: [url] }) => /fallback/.test(url)));
});
