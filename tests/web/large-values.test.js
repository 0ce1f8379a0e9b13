// Blobs from the real center and relay.
import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { describe, test } from "node:test";
import { Content } from "@deltafan/client";
import { openClient } from "./browser.js";
import { cuttingProxy } from "./cutting-proxy.js";
import { eventually, Fleet } from "./fleet.js";

/** Two blocks, which do not compress. */
const VALUE = randomBytes(3_000_000);
const CUT_BYTES = 600_000;
const sha256 = (value) => createHash("sha256").update(value).digest("hex");

/** Starts an edge on `c`. It gives the codes of its errors, and the hash of a value that it holds. */
function inNode(fleet, options) {
  const edge = fleet.edge(options);
  const following = edge.follow("c", () => {});
  return { errors: () => edge.errors, hashOf: (key) => sha256(following.content.get(key)) };
}

async function inPage(fleet, options, page) {
  page ??= await openClient(fleet.t);
  await page.evaluate(
    ({ stores, ...options }) => {
      window.errors = [];
      const onError = ({ code }) => window.errors.push(code);
      const storage = stores && localStorage;
      const edge = new window.deltafan.Edge({ ...options, storage, onError });
      window.following = edge.follow("c", () => {});
    },
    { token: fleet.edgeToken, id: "tab", ...options },
  );
  const hashOf = async (key) => {
    const hash = await page.evaluate(async (key) => {
      const value = window.following.content.get(key);
      return [...new Uint8Array(await crypto.subtle.digest("SHA-256", value))];
    }, key);
    return Buffer.from(hash).toString("hex");
  };
  return { page, errors: () => page.evaluate(() => window.errors), hashOf };
}

/** A fleet that has published `values`, and a proxy to its relay. */
async function published(t, values, cutBytes) {
  const fleet = await Fleet.start(t);
  await fleet.publish("c", values);
  return { fleet, proxy: await cuttingProxy(t, fleet.relays[0], cutBytes) };
}

for (const [place, follow, transport] of [
  ["Node", inNode, "websocket"],
  ["Node", inNode, "sse"],
  ["Node", inNode, "pull"],
  ["a page", inPage, "websocket"],
]) {
  const through = ({ url }) => ({ relays: [url], transports: [transport] });

  describe(`in ${place} over ${transport}`, () => {
    test("a large value arrives, its edit is cheap, and a rollback and a rename are free", async (t) => {
      const { fleet, proxy } = await published(t, { a: VALUE });
      const edge = await follow(fleet, through(proxy));
      await fleet.statusBecomes("c", { acked: 1 });
      assert.equal(await edge.hashOf("a"), sha256(VALUE));

      /** Makes a version, and gives the number of blocks that the edge asked for. */
      const cheaply = async (publish, key, value) => {
        const before = await fleet.sentBytes(VALUE.length);
        proxy.blocks.length = 0;
        const { version } = await publish();
        await fleet.statusBecomes("c", { version, acked: 1 });
        assert.equal(await edge.hashOf(key), sha256(value));
        // More than a heartbeat, so that the update itself has been counted.
        const cost = (await fleet.sentBytes(before + 200)) - before;
        t.diagnostic(`version ${version} took ${cost} bytes`);
        assert.ok(cost < 2048, `version ${version} took ${cost} bytes`);
        return proxy.blocks.length;
      };
      const parts = [VALUE.subarray(0, 2_500_000), Buffer.from("edit"), VALUE.subarray(2_500_100)];
      const edited = Buffer.concat(parts);
      await cheaply(() => fleet.publish("c", { a: edited }), "a", edited);
      assert.equal(
        await cheaply(() => fleet.call("POST", "channels/c/rollback", {}), "a", VALUE),
        0,
      );
      assert.equal(await cheaply(() => fleet.publish("c", { a: null, b: VALUE }), "b", VALUE), 0);
      assert.deepEqual(await edge.errors(), []);
    });

    test("many small values come as one blob, and a rollback to them is free", async (t) => {
      const small = () =>
        Object.fromEntries(Array.from({ length: 100 }, (_, n) => [`k${n}`, randomBytes(3000)]));
      const [first, second] = [small(), small()];
      const { fleet, proxy } = await published(t, first);
      const edge = await follow(fleet, through(proxy));
      await fleet.statusBecomes("c", { acked: 1 });
      await fleet.publish("c", second);
      await fleet.statusBecomes("c", { version: 2, acked: 1 });
      assert.equal(await edge.hashOf("k99"), sha256(second.k99));
      await fleet.call("POST", "channels/c/rollback", {});
      await fleet.statusBecomes("c", { version: 3, acked: 1 });
      assert.equal(await edge.hashOf("k99"), sha256(first.k99));
      const packs = proxy.blocks.map(({ since, version }) => `${since} to ${version}`);
      assert.deepEqual([packs, await edge.errors()], [["0 to 1", "1 to 2"], []]);
    });

    test("a download resumes though every connection is cut", async (t) => {
      const { fleet, proxy } = await published(t, { a: VALUE }, CUT_BYTES);
      const edge = await follow(fleet, through(proxy));
      await fleet.statusBecomes("c", { acked: 1 });
      assert.equal(await edge.hashOf("a"), sha256(VALUE));
      const offsets = proxy.blocks.map(({ offset }) => Number(offset));
      assert.ok(new Set(offsets).size >= VALUE.length / CUT_BYTES, `${offsets}`);
      assert.deepEqual(
        offsets,
        offsets.toSorted((left, right) => left - right),
      );
    });
  });
}

/** A fleet whose proxy lets the first block of `VALUE` through, and not the second. */
async function stalling(t) {
  const { fleet, proxy } = await published(t, { a: VALUE });
  proxy.stallsAt = 1;
  return { fleet, proxy, stalled: () => eventually(() => assert.ok(proxy.blocks[1])) };
}

test("a page goes on with a download after a reload, and then has room for the content", async (t) => {
  const { fleet, proxy, stalled } = await stalling(t);
  const options = { relays: [proxy.url], stores: true };
  const { page } = await inPage(fleet, options);
  await stalled();
  await page.reload();
  proxy.stallsAt = Infinity;
  const edge = await inPage(fleet, options, page);
  await fleet.statusBecomes("c", { acked: 1 });
  const [, stalledBlock, ...blocksAfterReload] = proxy.blocks;
  // The page has started anew, so it picks another instance. All else in its request is the same.
  const { instance } = blocksAfterReload[0];
  assert.notEqual(instance, stalledBlock.instance);
  assert.deepEqual(blocksAfterReload, [{ ...stalledBlock, instance }]);
  assert.deepEqual([await edge.hashOf("a"), await edge.errors()], [sha256(VALUE), []]);
  assert.deepEqual(await page.evaluate(() => Object.keys(localStorage)), ["deltafan.c.content"]);
});

for (const isRunning of [true, false]) {
  test(`a deletion clears the download of an edge that is ${isRunning ? "running" : "stopped"}`, async (t) => {
    const { fleet, proxy, stalled } = await stalling(t);
    const items = new Map();
    const [getItem, setItem, removeItem] = ["get", "set", "delete"].map((name) =>
      items[name].bind(items),
    );
    const options = { relays: [proxy.url], storage: { getItem, setItem, removeItem } };
    const edge = fleet.edge(options);
    edge.follow("c", () => {});
    await stalled();
    assert.ok(items.has("deltafan.c.download.0"));
    if (!isRunning) await edge.close();
    await fleet.call("DELETE", "channels/c");
    if (!isRunning) inNode(fleet, options);
    await eventually(() => assert.ok(!items.has("deltafan.c.download.0")));
  });
}

test("an audit during a download over pull hears of what is applied", async (t) => {
  const { fleet, proxy } = await published(t, { a: "small" });
  proxy.stallsAt = 0;
  // Drift makes the center say which version the answer was for.
  const readBack = () => Content.from([["a", "by hand"]]);
  fleet.edge({ relays: [proxy.url], transports: ["pull"] }).follow("c", () => {}, { readBack });
  await fleet.statusBecomes("c", { acked: 1 });
  await fleet.publish("c", { a: VALUE });
  await eventually(() => assert.ok(proxy.blocks[0]));
  const { drifted, edges } = await fleet.call("POST", "channels/c/audit", {});
  assert.deepEqual([drifted, edges[0]?.version], [1, 1], JSON.stringify(edges));
});
