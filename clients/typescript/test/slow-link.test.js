import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { setInterval as every } from "node:timers/promises";
import { ack, atVersionOne, edgeOf, scriptedRelay, update } from "./scripted-relay.js";

const TIMEOUT_MS = 1000;
const MESSAGE = JSON.stringify(update(0, 1, { a: "1" }));

/** Writes `text` over at least twice the edge's timeout. */
async function trickle(text, write) {
  for await (const rest of every((2 * TIMEOUT_MS) / text.length + 1, [...text])) {
    write(rest.shift(), rest.length === 0);
    if (rest.length === 0) return;
  }
}

test("a WebSocket message that takes longer than the timeout arrives", async (t) => {
  const relay = await scriptedRelay(t);
  const { edge, errors } = edgeOf(t, [relay], { timeoutMs: TIMEOUT_MS });
  edge.follow("c", () => {});
  const peer = await relay.accept();
  await trickle(MESSAGE, (piece, fin) => peer.socket.send(piece, { fin }));
  assert.deepEqual(errors, []);
  assert.deepEqual(await peer.next(), ack(1));
});

/** Refuses WebSockets, and lets `serve` answer each request for updates. */
async function httpRelay(t, serve) {
  const server = createServer((request, response) => {
    if (request.url.includes("/v1/ws")) response.writeHead(404).end();
    else if (request.method === "POST") response.writeHead(204).end();
    else serve(response, new URL(request.url, "http://relay").searchParams);
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  t.after(() => server.close().closeAllConnections());
  return { url: `http://127.0.0.1:${server.address().port}` };
}

for (const transport of ["sse", "pull"]) {
  const current = 'data: {"type":"current","channel":"c"}\n\n';
  const send = (response) =>
    transport === "sse"
      ? trickle(`data: ${MESSAGE}\n\n`, (piece) => response.write(piece))
      : trickle(MESSAGE, (piece, isLast) => response[isLast ? "end" : "write"](piece));

  test(`a message that takes longer than the timeout is fetched once over ${transport}`, async (t) => {
    let fetches = 0;
    const relay = await httpRelay(t, (response) => fetches++ === 0 && send(response));
    const options = { transports: [transport], timeoutMs: TIMEOUT_MS };
    const first = await new Promise((resolve) => {
      edgeOf(t, [relay], { ...options, onError: resolve }).edge.follow("c", resolve);
    });
    assert.equal(first.version, 1);
  });

  test(`an edge that fell back to ${transport} finishes an update before it returns`, async (t) => {
    let requests = 0;
    const relay = await httpRelay(t, (response) => {
      if (++requests === 1 && transport === "pull") return response.writeHead(304).end();
      if (transport === "sse") response.write(current);
      void send(response);
    });
    const options = { transports: ["websocket", transport], returnAfterMs: TIMEOUT_MS };
    const first = await new Promise((resolve) => {
      const onError = (error) => requests > 0 && resolve(error);
      edgeOf(t, [relay], { ...options, onError }).edge.follow("c", resolve);
    });
    assert.equal(first.version, 1);
  });

  test(`heartbeatMs reaches the relay over ${transport}`, async (t) => {
    const queries = new EventTarget();
    const relay = await httpRelay(t, (response, query) => {
      if (query.get("wait") === "0") response.writeHead(304).end();
      else queries.dispatchEvent(new MessageEvent("query", { data: query }));
    });
    edgeOf(t, [relay], { transports: [transport], heartbeatMs: 120_000 }).edge.follow(
      "c",
      () => {},
    );
    const [{ data }] = await once(queries, "query");
    const expected = transport === "sse" ? ["120", null] : [null, "55"];
    assert.deepEqual([data.get("heartbeat"), data.get("wait")], expected);
  });
}

test("heartbeatMs stretches a WebSocket's pings and patience", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout", "setInterval"] });
  const { peer, errors } = await atVersionOne(t, { heartbeatMs: 120_000 });
  assert.match(peer.url, /heartbeat=120&/);
  let pings = 0;
  peer.socket.on("message", (data) => (pings += Number(JSON.parse(data).type === "ping")));
  for (const version of [2, 3]) {
    t.mock.timers.tick(119_000);
    peer.send(update(version - 1, version, { a: `${version}` }));
    assert.deepEqual(await peer.next(), ack(version));
  }
  assert.deepEqual({ pings, errors }, { pings: 1, errors: [] });
  t.mock.timers.tick(145_000);
  await once(peer.socket, "close");
  assert.deepEqual(errors, ["timeout"]);
});
