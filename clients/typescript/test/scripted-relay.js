// A relay that says whatever a test tells it to, including what a real one never would.
import assert from "node:assert/strict";
import { generateKeyPairSync, sign } from "node:crypto";
import { on, once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { WebSocketServer } from "ws";
import { Content, Edge } from "../dist/index.js";

const { publicKey, privateKey } = generateKeyPairSync("ed25519");
const claims = { update_key: publicKey.export({ format: "jwk" }).x };
export const tokenWith = (more) =>
  `e30.${Buffer.from(JSON.stringify({ ...claims, ...more })).toString("base64url")}.c2ln`;
export const token = tokenWith({});

/** Each version that a test has signed, with its digest. */
const signedPositions = new Set();

/** Checks that an ack has a digest of its version, and takes that out, so that tests need not spell it. */
function withoutDigest(message) {
  if (message?.type !== "ack") return message;
  const { digest, ...rest } = message;
  assert.ok(signedPositions.has(`${message.version} ${digest}`), `an ack has the digest ${digest}`);
  return rest;
}

/** A signed update, by default of channel `c`, that leads to `content`. Without `changes` it sets every key. */
export function update(from, version, content, changes, channel = "c") {
  const { digest } = Content.from(Object.entries(content));
  const signed = Buffer.from(`deltafan/1\n${channel}\n${version}\n${digest}`);
  const sig = sign(null, signed, privateKey).toString("base64url");
  signedPositions.add(`${version} ${digest}`);
  changes ??= Object.entries(content).map(([key, value]) => ({ key, value }));
  return { type: "update", channel, from, version, digest, sig, changes };
}

/** A version without keys as the center signs it, which deleted the channel or only emptied it. */
export function emptyVersion(version, deleted) {
  const signed = Buffer.from(`deltafan/empty/1\nc\n${version}\n${deleted ? "deleted" : "emptied"}`);
  const empty_sig = sign(null, signed, privateKey).toString("base64url");
  return { ...update(0, version, {}), deleted, empty_sig };
}

export async function scriptedRelay(t, options = {}) {
  const { refusesWebSockets = false, beforeAckResponse } = options;
  const { tellTime = (response) => response.end(JSON.stringify({ now_ms: Date.now() })) } = options;
  const http = createServer().listen(0, "127.0.0.1");
  const server = new WebSocketServer({ server: http, verifyClient: () => !refusesWebSockets });
  await once(http, "listening");
  const resources = ["blobs", "events", "updates", "acks", "cursor", "fallback", "token"];
  const queues = Object.fromEntries(resources.map((name) => [name, on(http, name)]));
  const blobRequests = [];
  http.on("request", async (request, response) => {
    const { pathname, searchParams } = new URL(request.url, "http://relay");
    if (pathname === "/v1/time") return tellTime(response);
    const [resource = "token", hash] = pathname.split("/").slice(4);
    searchParams.delete("release");
    searchParams.delete("instance");
    searchParams.delete("checks_expiry");
    const query = Object.fromEntries(searchParams);
    if (resource === "blobs") blobRequests.push(hash);
    if (resource !== "acks") return http.emit(resource, { hash, query, request, response });
    http.emit(resource, withoutDigest(await json(request).catch(() => undefined)));
    await beforeAckResponse?.();
    response.writeHead(204).end();
  });
  const peers = on(server, "peer");
  server.on("connection", (socket, { url, headers }) => {
    const messages = on(socket, "message");
    const next = async () => {
      const message = JSON.parse((await messages.next()).value[0]);
      return message.type === "ping" ? next() : withoutDigest(message);
    };
    const encode = (message) => (Buffer.isBuffer(message) ? message : JSON.stringify(message));
    const send = (...all) => all.forEach((message) => socket.send(encode(message)));
    server.emit("peer", { url, headers, socket, next, send, drop: () => socket.close() });
  });
  t.after(() => {
    for (const socket of server.clients) socket.terminate();
    http.close().closeAllConnections();
  });
  return {
    url: `http://127.0.0.1:${http.address().port}`,
    /** The hash of each block that was asked for. */
    blobRequests,
    /** The next request for a resource, which the test answers. For `acks`, the next body. */
    next: async (resource) => (await queues[resource].next()).value[0],
    /** The next connection, with the subscription that opened it. */
    async accept() {
      const [peer] = (await peers.next()).value;
      return { ...peer, subscription: await peer.next() };
    },
  };
}

export function edgeOf(t, relays, options = {}) {
  const errors = [];
  const edge = new Edge({
    relays: relays.map(({ url }) => url),
    token,
    id: "e",
    transports: ["websocket"],
    onError: ({ code }) => errors.push(code),
    ...options,
  });
  t.after(() => edge.close());
  return { edge, errors };
}

export const ack = (version) => ({ type: "ack", channel: "c", version });

/** An edge that has applied and acked version 1, `a` = `1`. */
export async function atVersionOne(t, { handler, ...options } = {}) {
  const relay = await scriptedRelay(t);
  const { edge, errors } = edgeOf(t, [relay], options);
  const seen = [];
  const following = edge.follow("c", async (update) => {
    seen.push(update.version);
    await handler?.(update);
  });
  const peer = await relay.accept();
  peer.send(update(0, 1, { a: "1" }));
  assert.deepEqual(await peer.next(), ack(1));
  return { relay, peer, edge, errors, seen, following };
}
