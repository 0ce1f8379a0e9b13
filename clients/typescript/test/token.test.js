// Trading a refused token, enrolling, and renewing on a wrong clock.
import assert from "node:assert/strict";
import { json } from "node:stream/consumers";
import { test } from "node:test";
import { Edge } from "../dist/index.js";
import { Routes } from "../dist/routes.js";
import { TokenKeeper } from "../dist/token-keeper.js";
import { parseToken } from "../dist/token.js";
import { deferred } from "./messages.js";
import { edgeOf, scriptedRelay, token, tokenWith } from "./scripted-relay.js";

const HOUR_MS = 3_600_000;
const DAY_MS = 24 * HOUR_MS;
const image = tokenWith({ role: "enroll" });
const own = tokenWith({ edge: "e", labels: { site: "oslo" } });
const refusal = (code, channel) => ({ type: "error", code, channel, message: code });
const bearer = ({ headers }) => headers.authorization.replace("Bearer ", "");

function storageOf(items = new Map()) {
  return { items, getItem: (name) => items.get(name), setItem: (...item) => items.set(...item) };
}

/** Answers the next trade with a token, or with a status and a code. */
async function trade(relay, answer, code) {
  const { request, response, query } = await relay.next("token");
  const { secret } = await json(request);
  if (code) response.writeHead(answer).end(JSON.stringify({ error: refusal(code) }));
  else response.end(JSON.stringify({ token: answer }));
  return { offered: bearer(request), secret, query };
}

function start(t, relay, options, channels = ["c"]) {
  const started = edgeOf(t, [relay], options);
  for (const channel of channels) started.edge.follow(channel, () => {});
  return started;
}

for (const [code, channels] of [
  ["token_revoked", ["c"]],
  ["token_expired", ["c"]],
  ["forbidden", ["c"]],
  ["forbidden", ["c", "d"]],
]) {
  test(`a token is traded for its successor after ${code}, with ${channels}`, async (t) => {
    const relay = await scriptedRelay(t);
    const labels = [];
    const { errors } = start(t, relay, { onLabels: (each) => labels.push(each) }, channels);
    (await relay.accept()).send(refusal(code, "c"));
    const { offered, query } = await trade(relay, own);
    assert.deepEqual([offered, query, bearer(await relay.accept())], [token, { edge: "e" }, own]);
    assert.deepEqual([errors, labels], [[code], [{}, { site: "oslo" }]]);
  });
}

test("a successor whose key is not endorsed is not used", async (t) => {
  const relay = await scriptedRelay(t);
  const { errors } = start(t, relay);
  (await relay.accept()).send(refusal("token_revoked"));
  await trade(relay, tokenWith({ update_key: "A".repeat(43) }));
  assert.deepEqual([bearer(await relay.accept()), errors], [token, ["token_revoked", "bad_token"]]);
});

test("an edge enrols once, with a secret that outlives a lost reply and a new image", async (t) => {
  const relay = await scriptedRelay(t);
  const storage = storageOf();
  const first = start(t, relay, { token: image, storage });
  const { secret } = await json((await relay.next("token")).request);
  await first.edge.close();
  const second = start(t, relay, { token: image, storage });
  assert.equal((await trade(relay, own)).secret, secret);
  assert.equal(bearer(await relay.accept()), own);
  await second.edge.close();

  const newImage = tokenWith({ role: "enroll", jti: "new" });
  start(t, relay, { token: newImage, storage });
  const peer = await relay.accept();
  assert.equal(bearer(peer), own);
  peer.send(refusal("unauthorized"));
  assert.deepEqual(await trade(relay, own), { offered: newImage, secret, query: { edge: "e" } });
});

test("enrolment needs an id and a storage", () => {
  for (const options of [{ id: "e" }, { storage: storageOf() }]) {
    const make = () => new Edge({ relays: ["http://127.0.0.1:1"], token: image, ...options });
    assert.throws(make, /needs an `id` and a `storage`/);
  }
});

test("a secret is neither used unstored, nor replaced unread, nor shared with a clone", async () => {
  const storage = storageOf();
  const keeper = (more, id = "e") =>
    new TokenKeeper({ source: image, id, storage: { ...storage, ...more }, onError() {} });
  const broken = () => assert.fail("the disk is gone");
  await assert.rejects(keeper({ setItem: broken }).secret(), { code: "storage" });
  const enrolled = keeper();
  const secret = await enrolled.secret();
  await enrolled.renewed(parseToken(own));

  const blind = keeper({ getItem: broken });
  await assert.rejects(blind.secret(), { code: "storage" });
  await blind.renewed(parseToken(own));
  assert.equal(await keeper().secret(), secret);
  const clone = keeper({}, "other");
  assert.equal((await clone.current()).text, image);
  assert.notEqual(await clone.secret(), secret);
});

test("each relay is asked at once, and then a day holds under 110 tries", () => {
  const routes = new Routes(["a", "b", "c"], ["websocket"]);
  assert.deepEqual([routes.refused(0), routes.refused(0), routes.current.relay], [0, 0, "c"]);
  let tries = 0;
  for (let spentMs = 0; spentMs < DAY_MS; spentMs += routes.refused(0)) tries++;
  assert.ok(tries > 36 && tries < 110, `${tries} tries`);
  assert.equal(routes.refused(HOUR_MS), 0);
});

test("a long pause ends for a new token, for a new channel, and for close", async (t) => {
  let paused;
  t.mock.method(Routes.prototype, "refused", () => (paused.resolve(), HOUR_MS));
  const relay = await scriptedRelay(t);
  let source = token;
  const { edge } = start(t, relay, { token: () => source });
  const refuse = async () => {
    paused = deferred();
    const peer = await relay.accept();
    peer.send(refusal("token_revoked"));
    await trade(relay, 401, "token_revoked");
    await paused;
    return bearer(peer);
  };
  await refuse();
  source = own;
  assert.equal(await refuse(), own);
  edge.follow("d", () => {});
  await refuse();
});

test("renewal comes in time, and does not loop, on a clock that reads 1970 or jumps", async (t) => {
  const issuedMs = Date.UTC(2030, 0);
  const clocks = { wallMs: 0, steadyMs: 0 };
  t.mock.method(Date, "now", () => clocks.wallMs);
  t.mock.method(performance, "now", () => clocks.steadyMs);
  const issued = (atMs) =>
    parseToken(tokenWith({ iat: atMs / 1000, exp: (atMs + 6 * HOUR_MS) / 1000 }));
  const keeper = new TokenKeeper({ source: token });
  const isDue = (each) => keeper.renewInMs(each) <= 0;
  const fresh = issued(issuedMs);
  assert.ok(isDue(fresh));
  await keeper.renewed(fresh);
  assert.ok(!isDue(fresh) && !isDue(issued(issuedMs + 1000)));

  for (const [wallMs, steadyMs, expected] of [
    [2 * HOUR_MS, 2 * HOUR_MS, false],
    [-DAY_MS, 5 * HOUR_MS, true],
    [5 * HOUR_MS, 0, true],
    [issuedMs + DAY_MS, 0, true],
  ]) {
    Object.assign(clocks, { wallMs, steadyMs });
    assert.equal(isDue(fresh), expected, `${wallMs} ${steadyMs}`);
  }
  await keeper.renewed(fresh);
  assert.ok(!isDue(fresh));
});

test("a token without expiry is renewed only where the renewal is kept", () => {
  const old = parseToken(tokenWith({ iat: (Date.now() - 41 * DAY_MS) / 1000 }));
  assert.ok(new TokenKeeper({ source: token, storage: storageOf() }).renewInMs(old) <= 0);
  assert.equal(new TokenKeeper({ source: token }).renewInMs(old), Infinity);
});
