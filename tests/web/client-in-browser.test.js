import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { rm } from "node:fs/promises";
import { test } from "node:test";
import { openApplication, openClient } from "./browser.js";
import { eventually, Fleet } from "./fleet.js";

for (const transport of ["websocket", "sse", "pull"]) {
  test(`a page follows a channel over ${transport}, and resumes from localStorage`, async (t) => {
    const fleet = await Fleet.start(t);
    const page = await openClient(t);
    const options = {
      relays: [fleet.relays[0].url],
      token: fleet.edgeToken,
      id: "tab",
      transports: [transport],
    };
    const follow = () =>
      page.evaluate((options) => {
        window.seen = [];
        const edge = new window.deltafan.Edge({ ...options, storage: localStorage });
        edge.follow("c", ({ version, snapshot, content }) => {
          if (content.text("a") === "bad") throw new Error("the page refuses");
          window.seen.push({ version, snapshot, digest: content.digest });
        });
      }, options);

    const first = await fleet.publish("c", { a: "1", large: randomBytes(400_000) });
    await follow();
    await fleet.statusBecomes("c", { acked: 1 });
    await fleet.publish("c", { a: "bad" });
    const { reasons } = await fleet.statusBecomes("c", { version: 2, failed: 1 });
    assert.equal(reasons[0].reason, "the page refuses");

    await page.reload();
    const third = await fleet.publish("c", { a: "3" });
    await follow();
    await fleet.statusBecomes("c", { version: 3, acked: 1 });
    assert.deepEqual(await page.evaluate(() => window.seen), [
      { version: 1, snapshot: true, digest: first.digest },
      { version: 3, snapshot: false, digest: third.digest },
    ]);
  });
}

test("a page reads a public snapshot from another origin, and sees each new version", async (t) => {
  const fleet = await Fleet.start(t);
  await fleet.publish("flags", { dark: "on" });
  await fleet.call("PATCH", "channels/flags/settings", { public: true });
  const source = { url: fleet.relays[0].url, channel: "flags", ...(await fleet.get("keys")) };
  const page = await openClient(t);
  const read = () =>
    page.evaluate(async (source) => {
      window.previous = await window.deltafan.readSnapshot({
        ...source,
        previous: window.previous,
      });
      return window.previous.content.text("dark");
    }, source);

  assert.equal(await eventually(read), "on");
  await fleet.publish("flags", { dark: "off" });
  await eventually(async () => assert.equal(await read(), "off"));
});

test("a page learns why its token is refused", async (t) => {
  const fleet = await Fleet.start(t);
  const page = await openClient(t);
  const code = await page.evaluate(
    (options) =>
      new Promise((resolve) => {
        const onError = ({ code }) => resolve(code);
        new window.deltafan.Edge({ ...options, transports: ["sse"], onError }).follow(
          "other",
          () => {},
        );
      }),
    { relays: [fleet.relays[0].url], token: await fleet.token({ role: "edge", channels: ["c"] }) },
  );
  assert.equal(code, "forbidden");
});

test("a browser's EventSource outlives a relay that drains and starts, and resumes from its last id", async (t) => {
  const fleet = await Fleet.start(t);
  const [relay] = fleet.relays;
  await fleet.publish("c", { a: "1" });
  const page = await openApplication(t);
  await page.evaluate((url) => {
    window.updates = [];
    window.openings = 0;
    const source = new EventSource(url);
    source.onopen = () => window.openings++;
    source.onmessage = ({ data }) => {
      const { type, from, version } = JSON.parse(data);
      if (type === "update") window.updates.push([from, version]);
    };
  }, `${relay.url}/v1/channels/c/events?since=0&token=${fleet.edgeToken}`);
  await page.waitForFunction(() => window.updates.length === 1);

  await relay.stop("SIGTERM");
  await fleet.publish("c", { b: "2" });
  // With neither a cache nor a center, the relay stays in its starting state.
  await fleet.center.stop("SIGTERM");
  await rm(relay.data, { recursive: true });
  const openings = await page.evaluate(() => window.openings);
  await relay.start();
  await page.waitForFunction((before) => window.openings > before, openings);
  assert.equal((await fetch(`${relay.url}/readyz`)).status, 503);

  await fleet.center.start();
  await page.waitForFunction(() => window.updates.length === 2);
  assert.deepEqual(await page.evaluate(() => window.updates), [
    [0, 1],
    [1, 2],
  ]);
});

test("a canary whose handler chokes on an emoji fails, though the error holds half of it", async (t) => {
  const fleet = await Fleet.start(t);
  const page = await openClient(t);
  await fleet.publish("c", { a: '{"b": 🎉}' });
  await page.evaluate(
    (options) => {
      const edge = new window.deltafan.Edge(options);
      edge.follow("c", ({ content }) => void JSON.parse(content.text("a")));
    },
    { relays: [fleet.relays[0].url], token: fleet.edgeToken, id: "tab" },
  );
  const { reasons } = await fleet.statusBecomes("c", { failed: 1 });
  assert.match(reasons[0].reason, /not valid JSON/);
});

test("a hidden tab, whose repeating timers run once a minute, keeps its connection", async (t) => {
  const fleet = await Fleet.start(t);
  await fleet.publish("c", { a: "1" });
  const page = await openClient(t);
  // On a clock far from the token's, the client would renew it and connect again.
  await page.clock.install({ time: Date.now() });
  await page.clock.pauseAt(Date.now() + 3_600_000);
  await page.evaluate(
    (options) => {
      const { setInterval, WebSocket } = window;
      window.setInterval = (action, ms, ...rest) =>
        setInterval(action, Math.max(ms, 60_000), ...rest);
      Object.assign(window, { errors: [], pongs: 0 });
      window.WebSocket = class extends WebSocket {
        constructor(url) {
          super(url);
          this.addEventListener("message", ({ data }) => (window.pongs += /"pong"/.test(data)));
        }
      };
      const onError = ({ code }) => window.errors.push(code);
      new window.deltafan.Edge({ ...options, onError }).follow("c", () => {});
    },
    { relays: [fleet.relays[0].url], token: fleet.edgeToken, id: "tab" },
  );
  await fleet.statusBecomes("c", { acked: 1 });
  for (let minute = 1; minute <= 6; minute++) {
    await page.clock.runFor(60_000);
    await eventually(async () => assert.equal(await page.evaluate(() => window.pongs), minute + 1));
  }
  assert.deepEqual(await page.evaluate(() => window.errors), []);
});
