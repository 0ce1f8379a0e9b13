// `deltafan retry`: the relay withdraws a nack, and sends that version again as a snapshot.
import assert from "node:assert/strict";
import { test } from "node:test";
import { deferred, messages, running } from "./messages.js";
import { ack, atVersionOne, update } from "./scripted-relay.js";

test("a rejected version that comes again is applied once more, and answered afresh", async (t) => {
  const reasons = ["first", "second"];
  const handler = ({ version }) => version === 2 && reasons[0] && assert.fail(reasons.shift());
  const { peer, seen } = await atVersionOne(t, { handler });
  const answers = [];
  while (answers.length < 3) {
    peer.send(update(0, 2, { a: "2" }));
    answers.push(await peer.next());
  }
  const nack = (reason) => ({ ...ack(2), type: "nack", reason });
  assert.deepEqual(
    [answers, seen],
    [
      [nack("first"), nack("second"), ack(2)],
      [1, 2, 2, 2],
    ],
  );
});

test("a withdrawn nack is not repeated while the handler tries again", async (t) => {
  const busy = deferred();
  let tries = 0;
  const handler = ({ version }) => version === 2 && (tries++ ? busy : assert.fail());
  const { peer } = await atVersionOne(t, { handler });
  peer.send(update(1, 2, { a: "2" }));
  await peer.next();
  // The gap makes the edge subscribe, after the probe has been dealt with.
  peer.send(update(0, 2, { a: "2" }), update(2, 2, { a: "2" }, []), update(3, 4, { a: "4" }));
  const { type } = await peer.next();
  busy.resolve();
  assert.deepEqual([type, await peer.next()], ["subscribe", ack(2)]);
});

test("a stuck message is retried at once when its version comes again, but not for a newer", async (t) => {
  const { send, next, calls } = await running(t, { handle: () => assert.fail() });
  t.mock.timers.enable({ apis: ["setTimeout"] });
  const counts = [];
  for (const snapshot of [messages(1, [1]), messages(2, [1, 2]), messages(2, [1, 2])]) {
    send(snapshot);
    await next("nack");
    counts.push(calls.length);
  }
  t.mock.timers.reset();
  assert.deepEqual(counts, [1, 1, 2]);
});
