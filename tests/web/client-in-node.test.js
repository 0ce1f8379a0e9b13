import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { connect } from "node:net";
import { describe, test } from "node:test";
import { Content, readSnapshot } from "@deltafan/client";
import { defer, eventually, Fleet, memoryStorage } from "./fleet.js";

for (const transport of ["websocket", "sse", "pull"]) {
  const transports = [transport];

  describe(`over ${transport}`, { concurrency: 3 }, () => {
    test("values arrive byte for byte, and the ack carries the handler's result", async (t) => {
      const fleet = await Fleet.start(t);
      const values = { "规则/é": "\ufeffa\r\n", empty: "", large: randomBytes(700_000), gone: "x" };
      await fleet.publish("c", values);
      const edge = fleet.edge({ transports, labels: { env: "canary" } });
      const following = edge.follow("c", ({ changes }) => `${changes.length} changed`);
      await fleet.statusBecomes("c", { acked: 1 });
      for (const [key, value] of Object.entries(values)) {
        assert.ok(Buffer.from(value).equals(following.content.get(key)), key);
      }

      await fleet.publish("c", { gone: null });
      await fleet.statusBecomes("c", { version: 2, acked: 1 });
      assert.equal(following.content.get("gone"), undefined);
      await eventually(async () => {
        const [row] = (await fleet.get("channels/c/edges")).edges;
        assert.deepEqual([row.result, row.labels], ["1 changed", { env: "canary" }]);
      });
      assert.deepEqual(edge.errors, []);
    });

    test("a handler that throws nacks with its reason, and the next version arrives", async (t) => {
      const fleet = await Fleet.start(t);
      const seen = [];
      fleet.edge({ transports }).follow("c", ({ content, changes }) => {
        seen.push(changes.map(({ key }) => key).sort());
        if (content.text("a") === "bad") throw new Error("a is bad");
      });
      await fleet.publish("c", { a: "bad" });
      const { reasons } = await fleet.statusBecomes("c", { failed: 1 });
      assert.equal(reasons[0].reason, "a is bad");
      await fleet.publish("c", { a: "good", b: "" });
      await fleet.statusBecomes("c", { version: 2, acked: 1 });
      assert.deepEqual(seen, [["a"], ["a", "b"]]);
    });

    test("the edge moves to another relay when its own is killed", async (t) => {
      const fleet = await Fleet.start(t, ["eu", "us"]);
      const following = fleet.edge({ transports }).follow("c", () => {});
      await fleet.publish("c", { a: "1" });
      await fleet.statusBecomes("c", { acked: 1 });
      await fleet.relays[0].stop();
      await fleet.publish("c", { a: "2" });
      await fleet.statusBecomes("c", { version: 2, total: 1, acked: 1 });
      assert.equal(following.content.text("a"), "2");
    });

    test("a failing message holds back the later ones, and its retry takes the nack back", async (t) => {
      const fleet = await Fleet.start(t);
      for (const body of ["same", "same", "flaky", "last"]) {
        await fleet.call("POST", "channels/purges/messages", body);
      }
      const ran = [];
      let broken = true;
      fleet.edge({ transports }).runMessages("purges", {
        onMessage({ number, text }) {
          if (text === "flaky" && broken) throw new Error("the cache is down");
          ran.push(`${number} ${text}`);
        },
      });
      await fleet.statusBecomes("purges", { failed: 1 });
      assert.deepEqual(ran, ["1 same", "2 same"]);
      broken = false;
      await fleet.statusBecomes("purges", { version: 4, acked: 1 });
      assert.deepEqual(ran, ["1 same", "2 same", "3 flaky", "4 last"]);
    });
  });
}

describe("the edge", { concurrency: 3 }, () => {
  for (const transport of ["websocket", "sse", "pull"]) {
    test(`reports drift to an audit over ${transport}, and is repaired`, async (t) => {
      const fleet = await Fleet.start(t);
      let state;
      const apply = ({ content }) => (state = new Map(content));
      fleet
        .edge({ transports: [transport] })
        .follow("c", apply, { readBack: () => Content.from(state) });
      await fleet.publish("c", { a: "1" });
      await fleet.statusBecomes("c", { acked: 1 });
      assert.equal((await fleet.call("POST", "channels/c/audit", {})).matched, 1);
      state.set("stray", "by hand");
      assert.equal((await fleet.call("POST", "channels/c/audit", {})).drifted, 1);
      await eventually(() => assert.deepEqual([...state.keys()], ["a"]));
    });
  }

  for (const transport of ["websocket", "sse"]) {
    test(`backs off when a clone takes its id over ${transport}`, async (t) => {
      const fleet = await Fleet.start(t);
      await fleet.publish("c", { a: "1" });
      const original = fleet.edge({ transports: [transport] });
      const following = original.follow("c", () => {});
      await fleet.statusBecomes("c", { acked: 1 });
      const clone = fleet.edge({ transports: [transport] });
      clone.follow("c", () => {});
      await eventually(() => assert.deepEqual(original.errors, ["superseded"]));
      await fleet.publish("c", { a: "2" });
      await fleet.statusBecomes("c", { version: 2, acked: 1 });
      assert.deepEqual([following.version, original.errors, clone.errors], [1, ["superseded"], []]);
    });
  }

  test("starts from its storage with no relay, and then fetches only the difference", async (t) => {
    const fleet = await Fleet.start(t);
    const storage = memoryStorage();
    await fleet.publish("c", { a: "1", b: "1" });
    const first = fleet.edge({ storage });
    first.follow("c", () => {});
    await fleet.statusBecomes("c", { acked: 1 });
    await first.close();
    await fleet.relays[0].stop("SIGTERM");
    await fleet.publish("c", { b: null });

    const seen = [];
    fleet.edge({ storage }).follow("c", ({ version, snapshot, content }) => {
      seen.push({ version, snapshot, keys: content.size });
    });
    await eventually(() => assert.deepEqual(seen, [{ version: 1, snapshot: true, keys: 2 }]));
    await fleet.relays[0].start();
    await fleet.statusBecomes("c", { version: 2, acked: 1 });
    assert.deepEqual(seen[1], { version: 2, snapshot: false, keys: 1 });
  });

  test("acks an erasure only once its storage has lost the value, even if that is full", async (t) => {
    const fleet = await Fleet.start(t);
    const items = new Map();
    const storage = {
      getItem: (name) => items.get(name),
      setItem(name, text) {
        if (text.length > 5000) throw new Error("over the quota");
        items.set(name, text);
      },
    };
    const holdsSecret = () => [...items.values()].join().includes(btoa("hunter2"));
    await fleet.publish("c", { a: "hunter2" });
    fleet.edge({ storage, onError() {} }).follow("c", () => {});
    await fleet.statusBecomes("c", { acked: 1 });
    assert.ok(holdsSecret());
    await fleet.publish("c", { a: "x".repeat(6000) });
    await fleet.call("POST", "channels/c/erase", { before: 2 });
    await fleet.statusBecomes("c", { version: 3, acked: 1 });
    assert.ok(!holdsSecret());
  });

  test("resumes from its cursor, and is told how many messages expired", async (t) => {
    const fleet = await Fleet.start(t);
    const send = (body, ttl) => fleet.call("POST", `channels/m/messages?ttl=${ttl}`, body);
    const storage = memoryStorage();
    const ran = [];
    const handlers = {
      onMessage: ({ text }) => ran.push(text),
      onMissed: (count) => ran.push(count),
    };
    await send("first", "1h");
    const first = fleet.edge({ storage });
    first.runMessages("m", handlers);
    await fleet.statusBecomes("m", { acked: 1 });
    await first.close();

    await send("brief", "1s");
    await send("brief", "1s");
    await send("lasting", "1h");
    await fleet.becomes("channels/m", { keys: 4 }); // Two messages, one key of expiries, and the newest number.
    // An observer shows when the relay has heard of the expiry.
    const observer = fleet.edge({ id: undefined }).follow("m", () => {});
    const { version } = await fleet.get("channels/m");
    await eventually(() => assert.equal(observer.version, version));
    fleet.edge({ storage }).runMessages("m", handlers);
    await fleet.statusBecomes("m", { total: 1, acked: 1 });
    assert.deepEqual(ran, ["first", 2, "lasting"]);
  });

  test("falls back through a proxy that blocks the better transports, and returns", async (t) => {
    const fleet = await Fleet.start(t);
    const relay = new URL(fleet.relays[0].url);
    let blocked = /\/ws|\/events/;
    const proxy = createServer((incoming, outgoing) => {
      if (blocked.test(incoming.url)) return outgoing.writeHead(403).end("blocked");
      const { method, headers } = incoming;
      const onward = request(new URL(incoming.url, relay), { method, headers }, (answer) =>
        answer.pipe(outgoing.writeHead(answer.statusCode, answer.headers)),
      );
      incoming.pipe(onward).on("error", () => outgoing.destroy());
    });
    proxy.on("upgrade", (incoming, socket) => {
      if (blocked.test(incoming.url)) return socket.destroy();
      const onward = connect(relay.port, relay.hostname);
      const headers = Object.entries(incoming.headers).map(
        ([name, value]) => `${name}: ${value}\r\n`,
      );
      onward.write(`GET ${incoming.url} HTTP/1.1\r\n${headers.join("")}\r\n`);
      socket
        .on("error", () => onward.destroy())
        .pipe(onward)
        .on("error", () => socket.destroy())
        .pipe(socket);
    });
    await once(proxy.listen(0, "127.0.0.1"), "listening");
    defer(t, () => proxy.close().closeAllConnections());

    const edge = fleet.edge({
      relays: [`http://127.0.0.1:${proxy.address().port}`],
      returnAfterMs: 200,
    });
    edge.follow("c", () => {});
    for (const [transport, thenBlocked] of [["pull", /\/ws/], ["sse", /^$/], ["websocket"]]) {
      await eventually(() => assert.equal(edge.routes.at(-1)?.transport, transport));
      const { version } = await fleet.publish("c", { transport });
      await fleet.statusBecomes("c", { version, total: 1, acked: 1 });
      blocked = thenBlocked ?? blocked;
    }
  });

  test("returns to its first relay after that has restarted", async (t) => {
    const fleet = await Fleet.start(t, ["eu", "us"]);
    const edge = fleet.edge({ returnAfterMs: 200 });
    const isOn = ({ url }) => eventually(() => assert.equal(edge.routes.at(-1)?.relay, `${url}/`));
    edge.follow("c", () => {});
    await isOn(fleet.relays[0]);
    await fleet.relays[0].stop();
    await isOn(fleet.relays[1]);
    await fleet.relays[0].start();
    await isOn(fleet.relays[0]);
    await fleet.publish("c", { a: "1" });
    await fleet.statusBecomes("c", { total: 1, acked: 1 });
  });

  test("takes no old content from a relay that is cut off, unless it knows no other", async (t) => {
    const fleet = await Fleet.start(t, ["eu", "us"]);
    const [cutOff] = fleet.relays;
    await fleet.publish("c", { a: "old" });
    const first = fleet.edge();
    first.follow("c", () => {});
    await fleet.statusBecomes("c", { acked: 1 });
    await first.close();
    await cutOff.stop("SIGTERM");
    const deaf = createSocket("udp4").bind(0, "127.0.0.1");
    defer(t, () => deaf.close());
    await once(deaf, "listening");
    await cutOff.start({ center: `127.0.0.1:${deaf.address().port}`, link: "quic" });
    await fleet.publish("c", { a: "new" });
    await eventually(async () => {
      assert.ok((await fetch(`${cutOff.url}/readyz`)).headers.has("deltafan-stale"));
    });

    for (const transport of ["websocket", "sse", "pull"]) {
      const firstValue = (options) =>
        new Promise((resolve) => {
          const edge = fleet.edge({ id: undefined, transports: [transport], ...options });
          edge.follow("c", ({ content }) => resolve(content.text("a")));
        });
      assert.equal(await firstValue({}), "new", transport);
      assert.equal(await firstValue({ relays: [cutOff.url] }), "old", transport);
    }
  });

  test("renews its token and outlives the first, across a rotation of the signing key", async (t) => {
    const fleet = await Fleet.start(t);
    const token = await fleet.token({ role: "edge", edge: "device-1", channels: ["c"], ttl: "4s" });
    await fleet.call("POST", "keys/rotate", {});
    const renewed = [];
    fleet
      .edge({ token, id: undefined, onToken: (text) => renewed.push(text) })
      .follow("c", () => {});
    await eventually(async () => {
      const answer = await fetch(
        `${fleet.relays[0].url}/v1/channels/c/updates?since=0&token=${token}`,
      );
      assert.equal(answer.status, 401);
    });
    await fleet.publish("c", { a: "1" });
    await fleet.statusBecomes("c", { acked: 1 });
    assert.ok(renewed.length > 0 && !renewed.includes(token));
  });

  test("asks for a new token when its own is revoked", async (t) => {
    const fleet = await Fleet.start(t);
    let issued = await fleet.call("POST", "tokens", { role: "edge", channels: ["c"] });
    const edge = fleet.edge({ token: () => issued.token });
    edge.follow("c", () => {});
    await fleet.publish("c", { a: "1" });
    await fleet.statusBecomes("c", { acked: 1 });
    await fleet.call("DELETE", `tokens/${issued.id}`);
    await eventually(() => assert.ok(edge.errors.includes("token_revoked"), edge.errors.join()));
    issued = { token: fleet.edgeToken };
    await fleet.publish("c", { a: "2" });
    await fleet.statusBecomes("c", { version: 2, acked: 1 });
  });

  for (const transport of ["websocket", "sse", "pull"]) {
    test(`keeps its other channels when one is forbidden or deleted, over ${transport}`, async (t) => {
      const fleet = await Fleet.start(t);
      const token = await fleet.token({ role: "edge", channels: ["app.*"] });
      const edge = fleet.edge({ token, transports: [transport] });
      let last;
      edge.follow("secret", () => assert.fail("out of scope"));
      edge.follow("app.kept", () => {});
      edge.follow("app.doomed", (update) => (last = update));
      for (const channel of ["secret", "app.doomed"]) await fleet.publish(channel, { a: "1" });
      await fleet.statusBecomes("app.doomed", { acked: 1 });
      await fleet.call("DELETE", "channels/app.doomed");
      await eventually(() => assert.deepEqual([last.deleted, last.content.size], [true, 0]));
      await fleet.publish("app.kept", { a: "1" });
      await fleet.statusBecomes("app.kept", { acked: 1 });
      assert.deepEqual([edge.errors, edge.routes.length], [["forbidden"], 1]);
    });
  }
});

test("a public snapshot is read with the published key, and with no other", async (t) => {
  const fleet = await Fleet.start(t);
  const { keys } = await fleet.get("keys");
  const source = { url: fleet.relays[0].url, channel: "flags", keys };
  await fleet.publish("flags", { dark: "on" });
  await assert.rejects(readSnapshot(source), { name: "DeltafanError" });

  await fleet.call("PATCH", "channels/flags/settings", { public: true });
  const previous = await eventually(() => readSnapshot(source));
  assert.equal(previous.content.text("dark"), "on");
  assert.equal(await readSnapshot({ ...source, previous }), previous);
  const otherKey = Buffer.alloc(32, 9).toString("base64url");
  await assert.rejects(readSnapshot({ ...source, keys: [otherKey] }), { code: "bad_signature" });

  await fleet.publish("flags", { dark: "off" });
  await eventually(async () => {
    assert.equal((await readSnapshot({ ...source, previous })).content.text("dark"), "off");
  });
});
