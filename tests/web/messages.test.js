// What the TypeScript client does with messages and at its stop, as the real center reports it.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { defer, eventually, Fleet, memoryStorage } from "./fleet.js";

/** Waits until the only edge has this outcome and output for a message of `jobs`. */
function resultBecomes(fleet, number, outcome, output = null) {
  const edges = [{ edge: "edge-1", outcome, output }];
  return fleet.becomes(`channels/jobs/messages/${number}/results`, { edges });
}

async function fleetWithJobs(t, ...bodies) {
  const fleet = await Fleet.start(t);
  for (const body of bodies) await fleet.send("jobs", body);
  return fleet;
}

/** Handlers that note each body in `ran`, and throw on "bad". */
function worker() {
  const ran = [];
  const onMessage = ({ text }) => {
    ran.push(text);
    if (text === "bad") throw new Error("no such unit");
    return `did ${text}`;
  };
  return { ran, onMessage };
}

for (const transport of ["websocket", "sse", "pull"]) {
  const transports = [transport];

  describe(`over ${transport}`, { concurrency: 3 }, () => {
    test("`deltafan results` shows each message's own output, with no lone surrogate", async (t) => {
      const fleet = await fleetWithJobs(t, "one", "two", "odd");
      fleet.edge({ transports }).runMessages("jobs", {
        onMessage: ({ text }) => (text === "odd" ? "half \ud83d" : `did ${text}`),
      });
      await resultBecomes(fleet, 3, "ran", "half \ufffd");
      assert.match(await fleet.cli("results", "jobs", "1"), /1 ran[^]*edge-1 +ran +did one\n/);
      assert.match(await fleet.cli("results", "jobs", "2"), /1 ran[^]*edge-1 +ran +did two\n/);
    });

    test("a message that uses up maxAttempts is failed for good, and the next runs", async (t) => {
      const fleet = await fleetWithJobs(t, "bad", "next");
      const { ran, onMessage } = worker();
      fleet.edge({ transports }).runMessages("jobs", { onMessage }, { maxAttempts: 2 });
      await resultBecomes(fleet, 2, "ran", "did next");
      await resultBecomes(fleet, 1, "failed", "no such unit");
      assert.deepEqual(ran, ["bad", "bad", "next"]);
      await assert.rejects(fleet.cli("status", "jobs", "--version", "1", "--wait", "100"), {
        code: 3,
      });
    });

    test("a cancel frees an edge that is stuck on the message", async (t) => {
      const fleet = await fleetWithJobs(t, "bad", "next");
      fleet.edge({ transports }).runMessages("jobs", worker());
      await resultBecomes(fleet, 1, "failed", "no such unit");
      await resultBecomes(fleet, 2, "pending");
      await fleet.cli("cancel", "jobs", "1");
      await resultBecomes(fleet, 2, "ran", "did next");
      await resultBecomes(fleet, 1, "cancelled", "no such unit");
    });

    test("an edge that has lost its storage goes on after what it acked", async (t) => {
      const fleet = await fleetWithJobs(t, "factory-reset");
      const { ran, onMessage } = worker();
      const before = fleet.edge({ transports, storage: memoryStorage() });
      before.runMessages("jobs", { onMessage });
      await fleet.statusBecomes("jobs", { acked: 1 });
      await before.close();

      await fleet.send("jobs", "hello");
      fleet.edge({ transports, storage: memoryStorage() }).runMessages("jobs", { onMessage });
      await resultBecomes(fleet, 2, "ran", "did hello");
      await resultBecomes(fleet, 1, "ran", "did factory-reset");
      assert.deepEqual(ran, ["factory-reset", "hello"]);
    });

    test("`deltafan retry` has an edge try the version that it rejected", async (t) => {
      const fleet = await Fleet.start(t);
      let isFull = true;
      fleet.edge({ transports }).follow("c", () => {
        if (isFull) throw new Error("disk full");
      });
      await fleet.publish("c", { a: "1" });
      await fleet.statusBecomes("c", { failed: 1 });
      isFull = false;
      await fleet.cli("retry", "c", "--wait", "100", "--timeout", "20s");
    });

    test("closing has an ephemeral edge forgotten, and leaves a steady one expected", async (t) => {
      const fleet = await Fleet.start(t);
      const token = await fleet.token({ role: "edge", channels: ["c"], presence: "ephemeral" });
      const edges = [fleet.edge({ transports, id: "pod", token }), fleet.edge({ transports })];
      for (const edge of edges) edge.follow("c", () => {});
      await fleet.publish("c", { a: "1" });
      await fleet.statusBecomes("c", { acked: 2 });
      await Promise.all(edges.map((edge) => edge.close()));
      await fleet.statusBecomes("c", { total: 1, acked: 1 });
      await fleet.publish("c", { a: "2" });
      await fleet.statusBecomes("c", { total: 1, expected: 1, acked: 0 });
    });
  });
}

describe("an edge", { concurrency: 3 }, () => {
  test("with atMostOnce reports a message that it died in as unknown, and goes on", async (t) => {
    const fleet = await fleetWithJobs(t, "reboot", "next");
    const storage = memoryStorage();
    let storedAtTheCrash, release;
    const onMessage = () => {
      storedAtTheCrash = new Map(storage.items);
      return new Promise((resolve) => (release = resolve));
    };
    // A relay of its own, whose death keeps all that this edge does later from the center.
    const doomed = await fleet.addRelay("eu");
    fleet
      .edge({ storage, relays: [doomed.url] })
      .runMessages("jobs", { onMessage }, { atMostOnce: true });
    await eventually(() => assert.ok(storedAtTheCrash));
    defer(t, release);
    await doomed.stop();

    const rebooted = worker();
    const edge = fleet.edge({ storage: memoryStorage(storedAtTheCrash) });
    edge.runMessages("jobs", rebooted, { atMostOnce: true });
    await resultBecomes(fleet, 2, "ran", "did next");
    await resultBecomes(fleet, 1, "unknown");
    assert.deepEqual([rebooted.ran, edge.errors], [["next"], ["interrupted"]]);
  });

  test("that starts now skips earlier messages, and is not blamed for them", async (t) => {
    const fleet = await fleetWithJobs(t, "old");
    const { ran, onMessage } = worker();
    const onMissed = () => ran.push("missed");
    fleet.edge().runMessages("jobs", { onMessage, onMissed }, { startAt: "now" });
    await resultBecomes(fleet, 1, "expired");
    await fleet.statusBecomes("jobs", { held: 1, expected: 0 });
    await fleet.send("jobs", "new");
    await resultBecomes(fleet, 2, "ran", "did new");
    assert.deepEqual(ran, ["new"]);
  });

  test("takes a backlog in batches, and one bad message fails alone", async (t) => {
    const fleet = await fleetWithJobs(t, "a", "b", "c", "d", "bad", "f");
    const batches = [];
    const onBatch = (messages) => {
      const bodies = messages.map(({ text }) => text).join();
      if (bodies.includes("bad")) throw new Error("no such path");
      batches.push(bodies);
      return `purged ${bodies}`;
    };
    fleet.edge().runMessages("jobs", { onBatch }, { batchSize: 3, maxAttempts: 1 });
    await resultBecomes(fleet, 6, "ran", "purged f");
    await resultBecomes(fleet, 5, "failed", "no such path");
    await resultBecomes(fleet, 2, "ran", "purged a,b,c");
    assert.deepEqual(batches, ["a,b,c", "d", "f"]);
  });

  test("without a cursor runs nothing until the center is back", async (t) => {
    const fleet = await fleetWithJobs(t, "one");
    const observer = fleet.edge({ id: undefined }).follow("jobs", () => {});
    await eventually(() => assert.equal(observer.version, 1));
    await fleet.center.stop("SIGTERM");
    const { ran, onMessage } = worker();
    const edge = fleet.edge();
    edge.runMessages("jobs", { onMessage });
    await eventually(() => assert.ok(edge.errors.includes("no_cursor")));
    assert.deepEqual(ran, []);
    await fleet.center.start();
    await resultBecomes(fleet, 1, "ran", "did one");
  });
});
