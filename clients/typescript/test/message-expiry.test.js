// The center's clock starts at 0 in these tests, decades from the device's own.
import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate } from "node:timers/promises";
import { deferred, messages, running, span, upTo } from "./messages.js";

const HOUR_MS = 3_600_000;

const timeIs = (nowMs) => (response) => response.end(JSON.stringify({ now_ms: nowMs }));

test("expired messages that the relay still holds make one gap, and stay out of batches", async (t) => {
  const setup = { tellTime: timeIs(HOUR_MS), options: { batchSize: 10 } };
  const { send, next, calls } = await running(t, setup);
  const expiries = { 1: 2 * HOUR_MS, 2: HOUR_MS, 4: 1, 5: 2 * HOUR_MS };
  send(messages(1, [1, 2, 4, 5], { expiries }));
  assert.deepEqual((await next("ack")).results.spans, [span(2, 4, "expired")]);
  assert.deepEqual(calls, [[1], "missed 3", [5]]);
});

test("nothing begins until the relay knows the time", async (t) => {
  let questions = 0;
  const tellTime = (response) =>
    ++questions < 3 ? response.writeHead(503).end() : timeIs(HOUR_MS)(response);
  const { send, next, calls, errors } = await running(t, { tellTime });
  send(messages(1, upTo(2), { expiries: { 1: 1, 2: 2 * HOUR_MS } }));
  await next("ack");
  assert.deepEqual(calls, ["missed 1", 2]);
  assert.ok(errors.includes("no_time"));
});

test("a message that expires while the device is suspended is not begun", async (t) => {
  const realNow = Date.now;
  let sleptMs = 0;
  t.mock.method(Date, "now", () => realNow() + sleptMs);
  const { send, next, calls } = await running(t, {
    tellTime: (response) => timeIs(sleptMs)(response),
    handle: () => (sleptMs = 2 * HOUR_MS),
  });
  send(messages(1, upTo(3), { expiries: { 1: HOUR_MS, 2: HOUR_MS, 3: 3 * HOUR_MS } }));
  await next("ack");
  assert.deepEqual(calls, [1, "missed 1", 3]);
});

test("a message that fails is not tried again after its time", async (t) => {
  const realNow = Date.now;
  let passedMs = 0;
  t.mock.method(Date, "now", () => realNow() + passedMs);
  const handle = (what) => {
    if (what !== 1) return;
    passedMs = 2 * HOUR_MS;
    throw new Error("no");
  };
  const tellTime = (response) => timeIs(passedMs)(response);
  const { send, next, calls } = await running(t, { tellTime, handle });
  send(messages(1, upTo(2), { expiries: { 1: HOUR_MS, 2: 3 * HOUR_MS } }));
  assert.deepEqual((await next("ack")).results.spans, [span(1, 1, "failed")]);
  assert.deepEqual(calls, [1, "missed 1", 2]);
});

test("a relay that tells no time carries messages only while it has the center", async (t) => {
  const askedTwice = deferred();
  let headers = { "deltafan-stale": "true" };
  let questions = 0;
  const tellTime = (response) => {
    response.writeHead(404, headers).end();
    if (++questions === 2) askedTwice.resolve();
  };
  const { send, next, calls } = await running(t, { tellTime });
  send(messages(1, [1], { expiries: { 1: HOUR_MS } }));
  await askedTwice;
  assert.deepEqual(calls, []);
  headers = {};
  await next("ack");
  assert.deepEqual(calls, [1]);
});

test("a late reply to a replaced question counts if it shows a later time", async (t) => {
  const questions = [deferred(), deferred()];
  let asked = 0;
  const tellTime = (response) =>
    asked < 2 ? questions[asked++].resolve(response) : timeIs(2 * HOUR_MS)(response);
  const { relay, peer, send, next, calls } = await running(t, { tellTime });
  send(messages(1, [1]));
  await next("ack");
  const replaced = await questions[0];
  peer.drop();
  const second = await relay.accept();
  second.send(messages(1, [1]));
  const newest = await questions[1];

  // The edge shows no sign of having read a reply, except that it parses it.
  const parse = t.mock.method(JSON, "parse");
  const reply = async (response, nowMs) => {
    timeIs(nowMs)(response);
    const isRead = ({ result }) => result?.now_ms === nowMs;
    while (!parse.mock.calls.some(isRead)) await setImmediate();
  };
  await reply(newest, 0);
  await reply(replaced, 2 * HOUR_MS);

  second.send(messages(2, upTo(3), { expiries: { 2: HOUR_MS, 3: 3 * HOUR_MS } }));
  while (!calls.includes(3)) await second.next();
  assert.deepEqual(calls, [1, "missed 1", 3]);
});
