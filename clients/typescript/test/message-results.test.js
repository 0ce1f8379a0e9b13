import assert from "node:assert/strict";
import { test } from "node:test";
import { Ledger } from "../dist/messages/ledger.js";
import { deferred, messages, running, span, storageOf, tell, upTo } from "./messages.js";
import { ack, edgeOf, scriptedRelay } from "./scripted-relay.js";

const ran = (number) => span(number, number, "ran", `out ${number}`);
const handle = (number) => `out ${number}`;

test("an output is sent once, and again after a probe, a reconnect and a restart", async (t) => {
  const [storage, snapshot] = [storageOf(), messages(2, upTo(2))];
  const { relay, edge, peer } = await running(t, { storage, handle });
  const acked = (...spans) => ({ ...ack(2), result: "out 2", results: { cursor: 2, spans } });
  peer.send(snapshot);
  const results = { cursor: 1, spans: [ran(1)] };
  assert.deepEqual(await peer.next(), { type: "results", channel: "c", version: 2, results });
  assert.deepEqual(await peer.next(), acked(ran(2)));
  peer.send({ ...snapshot, from: 2, changes: [] });
  assert.deepEqual(await peer.next(), acked(ran(1), ran(2)));
  peer.drop();
  assert.deepEqual(await (await relay.accept()).next(), acked(ran(1), ran(2)));
  await edge.close();

  const again = await running(t, { storage });
  again.send(snapshot);
  assert.deepEqual([await again.peer.next(), again.calls], [acked(ran(1), ran(2)), []]);
});

test("every ack repeats what did not run, and never has an earlier message's output", async (t) => {
  const { send, next } = await running(t, { handle });
  send(messages(2, [2]));
  await next("ack");
  send(messages(4, [2], { last: 3, cancelled: [3] }));
  const spans = [span(1, 1, "expired"), span(3, 3, "cancelled")];
  assert.deepEqual(await next("ack"), { ...ack(4), results: { cursor: 3, spans } });
});

test("an ack stays under 16 KiB and valid, whatever the outputs", async (t) => {
  const base = 2 ** 52;
  const numbers = upTo(80).map((number) => base + 2 * number);
  const snapshot = messages(1, numbers);
  const { peer, next } = await running(t, { handle: () => `\ud800${"\0".repeat(5000)}` });
  peer.send(snapshot);
  await next("ack");
  peer.send({ ...snapshot, from: 1, changes: [] });
  const repeated = await next("ack");
  assert.ok(Buffer.byteLength(JSON.stringify(repeated)) < 15 * 1024);
  assert.equal(repeated.results.spans.length, 32);
  assert.equal(repeated.results.spans.at(-1).output, `\ufffd${"\0".repeat(1021)}`);
});

test("past 32 spans, old outputs go first, and then the oldest spans become unknown", () => {
  const ledger = new Ledger();
  const failed = upTo(32).map((number) => span(2 * number, 2 * number, "failed", "no"));
  for (const { last } of failed) {
    ledger.record(last - 1, "ran", "ok");
    ledger.record(last, "failed", "no");
  }
  assert.deepEqual(ledger.results.spans, failed);
  ledger.record(65, "ran", "out 65");
  assert.deepEqual(ledger.results.spans, [span(2, 4, "unknown"), ...failed.slice(2), ran(65)]);
});

test("the newest 4 KiB of output are kept, and neighbours without any are joined", () => {
  const ledger = new Ledger();
  for (const number of upTo(9)) ledger.record(number, "failed", String(number).repeat(1000));
  const kept = ledger.results.spans.map(({ first, last, output }) => [first, last, output?.[0]]);
  assert.deepEqual(kept, [[1, 5, undefined], ...[6, 7, 8, 9].map((n) => [n, n, String(n)])]);
});

test("over HTTP, results wait as one, and lose no output by it", async (t) => {
  const [slow, done] = [deferred(), deferred()];
  const relay = await scriptedRelay(t, { beforeAckResponse: () => slow });
  const { edge } = edgeOf(t, [relay], { transports: ["pull"] });
  const onMessage = ({ number }) => (number === 20 && done.resolve(), handle(number));
  edge.runMessages("c", { onMessage });
  (await relay.next("updates")).response.end(JSON.stringify(messages(20, upTo(20))));
  tell(await relay.next("cursor"));
  await done;
  slow.resolve();
  const [first, second] = [await relay.next("acks"), await relay.next("acks")];
  assert.deepEqual([first.type, second.type], ["results", "ack"]);
  assert.deepEqual([...first.results.spans, ...second.results.spans], upTo(20).map(ran));
});
