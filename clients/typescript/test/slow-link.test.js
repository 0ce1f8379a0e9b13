import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { LONG_MS, longTimers, watchBodies } from "./pacing.js";
import { ack, atVersionOne, edgeOf, scriptedRelay, update } from "./scripted-relay.js";

const MESSAGE = JSON.stringify(update(0, 1, { a: "1" }));
const inPieces = (text) => text.match(/.{1,20}/gs);

test("heartbeatMs stretches a WebSocket's pings and patience", async (t) => {
  const pass = longTimers(t);
  const { peer, errors } = await atVersionOne(t, { heartbeatMs: LONG_MS });
  assert.match(peer.url, /heartbeat=1000&/);
  let pings = 0;
  peer.socket.on("message", (data) => (pings += Number(JSON.parse(data).type === "ping")));
  for (const version of [2, 3]) {
    await pass(LONG_MS - 1000);
    peer.send(update(version - 1, version, { a: `${version}` }));
    assert.deepEqual(await peer.next(), ack(version));
  }
  assert.deepEqual({ pings, errors }, { pings: 1, errors: [] });
  const closed = once(peer.socket, "close");
  await pass(LONG_MS + 25_000);
  await closed;
  assert.deepEqual(errors, ["timeout"]);
});

test("a WebSocket message that takes longer than the timeout arrives", async (t) => {
  const pass = longTimers(t);
  const relay = await scriptedRelay(t);
  const { edge, errors } = edgeOf(t, [relay], { timeoutMs: LONG_MS });
  edge.follow("c", () => {});
  const peer = await relay.accept();
  for (const piece of inPieces(MESSAGE)) {
    peer.socket.send(piece, { fin: false });
    // The pong shows that the edge has read the piece.
    peer.socket.ping();
    await once(peer.socket, "pong");
    await pass(0.9 * LONG_MS);
    assert.deepEqual(errors, []);
  }
  peer.socket.send("", { fin: true });
  assert.deepEqual(await peer.next(), ack(1));
});

for (const [transport, resource] of [
  ["sse", "events"],
  ["pull", "updates"],
]) {
  /** An edge on `transport`, and the response that may bring its first update. */
  async function listening(t, options) {
    const [pass, write] = [longTimers(t), watchBodies(t)];
    const relay = await scriptedRelay(t, { refusesWebSockets: true });
    const { edge, errors } = edgeOf(t, [relay], { transports: [transport], ...options });
    edge.follow("c", () => {});
    if (transport === "pull") (await relay.next(resource)).response.writeHead(304).end();
    const { query, response } = await relay.next(resource);
    if (transport === "sse") await write(response, 'data: {"type":"current","channel":"c"}\n\n');

    /** Sends version 1, and gives the errors from before its last byte. */
    async function trickle(pauseMs, split = inPieces) {
      for (const piece of split(transport === "sse" ? `data: ${MESSAGE}\n` : MESSAGE)) {
        await write(response, piece);
        await pass(pauseMs);
      }
      const before = [...errors];
      response[transport === "sse" ? "write" : "end"]("\n");
      assert.deepEqual(await relay.next("acks"), ack(1));
      return before;
    }
    return { query, trickle };
  }

  test(`a message that takes longer than the timeout arrives over ${transport}`, async (t) => {
    const { trickle } = await listening(t, { timeoutMs: LONG_MS });
    assert.deepEqual(await trickle(0.9 * LONG_MS), []);
  });

  test(`an edge that fell back to ${transport} finishes an update before it returns`, async (t) => {
    const transports = ["websocket", transport];
    const { trickle } = await listening(t, { transports, returnAfterMs: 2 * LONG_MS });
    // The pause finds an event with its line whole, but without the blank one after it.
    assert.deepEqual(await trickle(2 * LONG_MS, (text) => [text]), ["disconnected"]);
  });

  test(`heartbeatMs reaches the relay over ${transport}`, async (t) => {
    const { query } = await listening(t, { heartbeatMs: 120_000 });
    const expected = transport === "sse" ? ["120", undefined] : [undefined, "55"];
    assert.deepEqual([query.heartbeat, query.wait], expected);
  });
}
