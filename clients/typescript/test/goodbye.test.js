import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { deferred, upTo } from "./messages.js";
import { ack, atVersionOne, edgeOf, scriptedRelay, update } from "./scripted-relay.js";

const goodbye = (channel) => ({ type: "goodbye", ...(channel && { channel }) });

/** The goodbyes that a socket gets from now until it closes. */
async function goodbyesOn({ socket }) {
  const all = [];
  socket.on("message", (data) => all.push(JSON.parse(data)));
  await once(socket, "close");
  return all.filter(({ type }) => type === "goodbye");
}

test("closing says goodbye once, after the answer of a running handler", async (t) => {
  const [begun, busy] = [deferred(), deferred()];
  const handler = ({ version }) => version === 2 && (begun.resolve(), busy);
  const { peer, edge } = await atVersionOne(t, { handler });
  peer.send(update(1, 2, { a: "2" }));
  await begun;
  const [said] = await Promise.all([goodbyesOn(peer), edge.close(), edge.close(), busy.resolve()]);
  assert.deepEqual([await peer.next(), said], [ack(2), [goodbye()]]);
});

test("the 64 channels that were stopped last get a goodbye, but only at the close", async (t) => {
  const { peer, edge } = await atVersionOne(t);
  const said = goodbyesOn(peer);
  const channels = upTo(70).map((number) => `c${number}`);
  for (const channel of channels) {
    const following = edge.follow(channel, () => {});
    await peer.next();
    await following.stop();
    assert.deepEqual(await peer.next(), { type: "unsubscribe", channel });
  }
  await edge.close();
  assert.deepEqual(await said, [...channels.slice(-64).map(goodbye), goodbye()]);
});

test("an edge that reconnects says no goodbye", async (t) => {
  const { peer } = await atVersionOne(t);
  peer.send({ type: "error", code: "draining", message: "" });
  assert.deepEqual(await goodbyesOn(peer), []);
});

test("an observer says no goodbye", async (t) => {
  const relay = await scriptedRelay(t);
  const { edge } = edgeOf(t, [relay], { id: undefined });
  edge.follow("c", () => {});
  const [said] = await Promise.all([goodbyesOn(await relay.accept()), edge.close()]);
  assert.deepEqual(said, []);
});

/** An edge whose request for `c` is open, and which has posted an ack. */
async function overHttp(t, transport, { beforeAckResponse, ...options }) {
  const relay = await scriptedRelay(t, { beforeAckResponse });
  const { edge } = edgeOf(t, [relay], { transports: [transport], ...options });
  edge.follow("c", () => {});
  const text = JSON.stringify(update(0, 1, { a: "1" }));
  if (transport === "pull") (await relay.next("updates")).response.end(text);
  const { response } = await relay.next(transport === "pull" ? "updates" : "events");
  if (transport === "sse") response.write(`data: ${text}\n\n`);
  assert.deepEqual(await relay.next("acks"), ack(1));
  return { relay, edge, response };
}

for (const transport of ["sse", "pull"]) {
  test(`over ${transport}, the request ends without waiting for the goodbye`, async (t) => {
    let ended;
    const setup = { beforeAckResponse: () => ended, timeoutMs: 1e6 };
    const { relay, edge, response } = await overHttp(t, transport, setup);
    ended = once(response, "close");
    await edge.close();
    assert.deepEqual(await relay.next("acks"), goodbye("c"));
  });
}

test("over HTTP, a stopped channel gets a goodbye, and one that a clone took gets none", async (t) => {
  const [superseded, posts] = [deferred(), []];
  const setup = { onError: superseded.resolve, beforeAckResponse: () => posts.push("post") };
  const { relay, edge, response } = await overHttp(t, "sse", setup);
  const following = edge.follow("d", () => {});
  await relay.next("events");
  await following.stop();
  response.end('data: {"type":"error","channel":"c","code":"superseded","message":""}\n\n');
  await superseded;
  await edge.close();
  assert.deepEqual([await relay.next("acks"), posts.length], [goodbye("d"), 2]);
});

test("closing does not wait for a relay that never takes the goodbye", async (t) => {
  let hang;
  const { relay, edge } = await overHttp(t, "sse", {
    beforeAckResponse: () => hang,
    timeoutMs: 1000,
  });
  hang = deferred();
  await edge.close();
  assert.deepEqual(await relay.next("acks"), goodbye("c"));
});
