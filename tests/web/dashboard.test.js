import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { test } from "node:test";
import { newPage } from "./browser.js";
import {
  button,
  card,
  figure,
  fleetInRollout,
  link,
  lists,
  openDashboard,
  shows,
} from "./dashboard.js";
import { BIN_DIR, defer, eventually, Fleet } from "./fleet.js";

/** Presses Tab until `target` has the focus. */
async function tabTo(page, target) {
  await target.waitFor();
  for (let presses = 0; presses < 60; presses++) {
    if (await target.evaluate((element) => element === document.activeElement)) return;
    await page.keyboard.press("Tab");
  }
  assert.fail(`Tab never reached ${target}`);
}

test("the form says why a token is refused, and signing out forgets a good one", async (t) => {
  const fleet = await Fleet.start(t);
  const page = await newPage(t);
  await page.goto(`${fleet.center.url}/#/channels`);
  const submit = async (token) => {
    await page.getByLabel("Token").fill(token);
    await page.keyboard.press("Enter");
  };
  await submit("秘密");
  await shows(page.getByRole("alert"), /not a deltafan token/);
  await submit(fleet.edgeToken);
  await shows(page.getByRole("alert"), /edge/);
  await submit(` ${fleet.adminToken} `);
  await page.getByRole("heading", { name: "Channels" }).waitFor();

  await button(page, "Sign out").click();
  await page.reload();
  await page.getByLabel("Token").waitFor();
});

test("a link signs in and leaves the address, until its token is revoked", async (t) => {
  const fleet = await Fleet.start(t);
  const { id, token } = await fleet.call("POST", "tokens", { role: "viewer" });
  const page = await openDashboard(t, fleet, { token });
  assert.equal(page.url(), `${fleet.center.url}/#/`);
  await page.reload();
  await page.getByRole("heading", { name: "Fleet" }).waitFor();
  await fleet.call("DELETE", `tokens/${id}`);
  await shows(page.getByRole("alert"), /revoked/);
});

test("the link that `deltafan dev` prints opens a fleet with something to see", async (t) => {
  const dev = spawn(join(BIN_DIR, "deltafan"), ["dev", "--http", "127.0.0.1:0"]);
  defer(t, () => dev.kill() && once(dev, "exit"));
  let printed = "";
  for (const output of [dev.stdout, dev.stderr]) output.on("data", (chunk) => (printed += chunk));
  await eventually(() => assert.match(printed, /The fleet is ready/));

  const page = await newPage(t);
  await page.goto(/http:\S+#token=\S+/.exec(printed)[0]);
  await shows(figure(page, "Relays connected"), /^2 of 2$/);
  await page.getByRole("link", { name: "geoip" }).click();
  await card(page, "Failures").waitFor();
  await page.getByRole("img", { name: /edges acked within/ }).waitFor();
});

test("the fleet page follows relays and ack rates, and keeps them through an outage", async (t) => {
  const fleet = await Fleet.start(t, ["eu", "us"]);
  fleet.edge().follow("flags", () => {});
  await fleet.publish("flags", { a: "1" });
  const page = await openDashboard(t, fleet);
  await shows(card(page, "Channels"), /flags\s+v1[^]*100%/);
  await shows(card(page, "Relays"), /eu-1\s+eu\s+connected\s+(QUIC|TCP)\s+\d\S+\s+1\s/);
  await fleet.relays[1].stop("SIGTERM");
  await shows(card(page, "Relays"), /us-2\s+us\s+lost/);

  await fleet.center.stop();
  await shows(page.getByRole("status"), /did not answer.*not current/);
  await shows(card(page, "Channels"), /flags/);
  await fleet.center.start();
  await shows(page.getByRole("status"), /^$/);
});

test("a channel's figures, curve, regions and failures follow the answers", async (t) => {
  const fleet = await Fleet.start(t, ["eu", "us"]);
  const [eu, us] = fleet.relays.map(({ url }) => [url]);
  let release;
  const held = new Promise((resolve) => (release = resolve));
  await fleet.publish("c", { a: "1" });
  fleet.edge({ id: "quick", relays: eu }).follow("c", () => {});
  fleet.edge({ id: "slow", relays: eu }).follow("c", () => held);
  for (const id of ["full-1", "full-2"]) {
    fleet.edge({ id, relays: us }).follow("c", () => Promise.reject(new Error("disk full")));
  }
  let page;
  try {
    page = await openDashboard(t, fleet, { at: "channels/c" });
    await shows(figure(page, "Ack rate"), /^25%$/);
    await shows(card(page, "Failures"), /2 edges\s+disk full\s+full-\d\s+full-\d/);
  } finally {
    release();
  }
  await shows(figure(page, "Ack rate"), /^50%$/);
  await shows(card(page, "Regions"), /eu\s+2\s+100%\s+us\s+2\s+0%/);
  await page.getByRole("img", { name: /^2 of 4 edges acked within/ }).waitFor();

  await page.getByRole("link", { name: "List failed edges" }).click();
  await shows(
    card(page, "Why edges lag"),
    /disk full\s+full-\d\s+full-\d\s+failed\s+2[^]*us-2[^]*failed\s+2/,
  );
  assert.deepEqual(await card(page, "Edges").locator(".name").allInnerTexts(), [
    "full-1",
    "full-2",
  ]);
});

test("promote admits the next wave, and abort brings every edge back", async (t) => {
  const { fleet, rules } = await fleetInRollout(t);
  const page = await openDashboard(t, fleet, { at: "channels/waf" });
  const rollout = card(page, "Rollout of version 2");
  await shows(rollout, /env=canary\s+baking[^]*env=early\s+waiting/);
  assert.deepEqual(rules(), ["new", "old", "old"]);

  await button(page, "Promote").click();
  await button(page.getByRole("dialog"), "Promote").click();
  await shows(rollout, /env=canary\s+passed[^]*env=early\s+baking/);
  assert.deepEqual(rules(), ["new", "new", "old"]);

  await button(page, "Abort").click();
  await button(page, "Abort and roll back").click();
  await shows(rollout, /Version 3 restored/);
  await eventually(() => assert.deepEqual(rules(), ["old", "old", "old"]));
});

test("a rollout that fails by itself leaves its reasons on the channel's page", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge().follow("waf", ({ content }) => {
    if (content.text("rule") === "broken") throw new Error("line 1 does not parse");
  });
  await fleet.publish("waf", { rule: "sound" });
  await fleet.statusBecomes("waf", { acked: 1 });
  await fleet.publish("waf", { rule: "broken" }, { rollout: { waves: ["50%", "100%"] } });
  const page = await openDashboard(t, fleet, { at: "channels/waf" });
  await shows(card(page, "Failures of version 2"), /1 edge\s+line 1 does not parse/);
  await page.getByRole("link", { name: "See how version 2 fared" }).click();
  await shows(figure(page, "Failed"), /^1$/);
});

test("a version that was rejected reads the same in status, history and the list of edges", async (t) => {
  const fleet = await Fleet.start(t);
  const edges = ["a", "b"].map((id) => fleet.edge({ id }));
  for (const edge of edges) {
    edge.follow("waf", ({ content }) => {
      if (content.text("rule") === "broken") throw new Error("line 1 does not parse");
      return "loaded";
    });
  }
  await fleet.publish("waf", { rule: "sound" });
  await fleet.statusBecomes("waf", { acked: 2 });
  await fleet.publish("waf", { rule: "broken" });
  await fleet.statusBecomes("waf", { failed: 2 });
  await fleet.publish("waf", { rule: "mended" });
  await fleet.statusBecomes("waf", { acked: 2 });

  const page = await openDashboard(t, fleet, { at: "channels/waf/history" });
  await shows(card(page, "Versions").locator('[data-key="3"]'), /\s0\s+100%/);
  await shows(card(page, "Versions").locator('[data-key="2"]'), /\s2\s+0%/);
  await page.getByRole("link", { name: "v2", exact: true }).click();
  await shows(figure(page, "Ack rate"), /^0%$/);
  await shows(figure(page, "Failed"), /^2$/);
  await shows(card(page, "Failures"), /2 edges\s+line 1 does not parse/);
  await page.getByRole("link", { name: "List failed edges" }).click();
  await shows(
    card(page, "Edges"),
    /failed 2[^]*a\s+failed[^]*not parse[^]*b\s+failed[^]*not parse/,
  );

  await edges[0].close();
  await fleet.becomes("edges/a", { online: false });
  await fleet.cli("forget", "a");
  await shows(card(page, "Failures"), /since forgotten 1 edge[^]*2 edges\s+line 1 does not parse/);
  assert.deepEqual(await card(page, "Edges").locator(".name").allInnerTexts(), ["b"]);
});

test("a server that is away lowers the ack rate and is named, unlike a device that sleeps", async (t) => {
  const fleet = await Fleet.start(t);
  const token = await fleet.token({ role: "edge", channels: ["c"], presence: "intermittent" });
  fleet.edge({ id: "live" }).follow("c", () => {});
  await fleet.publish("c", { a: "1" });
  await fleet.ackAndVanish("c", 1, "dead");
  await fleet.ackAndVanish("c", 1, "asleep", token);
  await fleet.publish("c", { a: "2" });

  const page = await openDashboard(t, fleet);
  await shows(page.locator(".figures"), /0 converged[^]*50%\s+0\sfailed · 0\spending · 1\saway/);
  await page.getByRole("link", { name: "c", exact: true }).click();
  await shows(page.locator(".notice"), /^1 expected edge is away:\s+dead\s+Start/);
  await shows(figure(page, "Ack rate"), /^50%$/);
  await figure(page, "Offline").getByRole("link", { name: "2" }).click();
  await shows(card(page, "Edges"), /asleep\s+intermittent\s+offline[^]*dead\s+offline/);
  await card(page, "Edges").getByRole("link", { name: "dead" }).click();
  await shows(page.getByRole("main"), /offline\s+steady[^]*counts against waits/);

  await fleet.cli("forget", "dead");
  await page.goto(`${fleet.center.url}/#/channels/c`);
  await shows(figure(page, "Ack rate"), /^100%$/);
  assert.equal(await page.locator(".notice").count(), 0);
});

test("an edge is idle before the first publish, and shows no old result while pending", async (t) => {
  const fleet = await Fleet.start(t);
  let release;
  const held = new Promise((resolve) => (release = resolve));
  fleet.edge().follow("c", ({ version }) => (version > 1 ? held : "loaded the first"));
  defer(t, release);
  const page = await openDashboard(t, fleet, { at: "edges" });
  await shows(card(page, "By id"), /edge-1\s+1 idle/);
  await page.getByRole("link", { name: "edge-1" }).click();
  await shows(card(page, "Channels"), /c\s+idle\s+none\s+none\s+Nothing is published/);
  assert.equal(await card(page, "Channels").getByRole("link").count(), 0);

  await fleet.publish("c", { a: "1" });
  await shows(card(page, "Channels"), /acked[^]*loaded the first/);
  await fleet.publish("c", { a: "2" });
  await page.goto(`${fleet.center.url}/#/channels/c/edges`);
  await shows(card(page, "Edges"), /edge-1\s+pending\s+v1/);
  assert.doesNotMatch(await page.getByRole("main").innerText(), /loaded the first/);
});

test("a message shows its outcomes, and its cancellation is in the history", async (t) => {
  const fleet = await Fleet.start(t);
  const onMessage = () => Promise.reject(new Error("no such unit"));
  fleet.edge({ id: "willing" }).runMessages("jobs", { onMessage() {} });
  fleet.edge({ id: "hasty" }).runMessages("jobs", { onMessage }, { maxAttempts: 1 });
  fleet.edge({ id: "stuck" }).runMessages("jobs", { onMessage });
  await fleet.becomes("fleet", { edges_online: 3 });
  await fleet.send("jobs", "restart");
  const page = await openDashboard(t, fleet, { at: "channels/jobs" });
  await shows(card(page, "Message 1"), /result\s+1 ran\s+2 failed$/);

  await fleet.cli("cancel", "jobs", "1");
  await shows(card(page, "Message 1"), /1 ran\s+1 failed\s+1 cancelled$/);
  await shows(figure(page, "Ack rate"), /^33.3%$/);
  const versions = card(page, "Recent versions");
  await shows(versions.locator('[data-key="2"]'), /cancelled\s+message 1/);
  await shows(versions.locator('[data-key="1"]'), /message 1 sent\s+2\s+33.3%/);
});

test("a viewer sees its own channels, without values or commands", async (t) => {
  const { fleet } = await fleetInRollout(t);
  await fleet.publish("billing", { a: "1" });
  const token = await fleet.token({ role: "viewer", channels: ["waf"] });
  const page = await openDashboard(t, fleet, { token });
  assert.deepEqual(await card(page, "Channels").locator(".name").allInnerTexts(), ["waf"]);
  await page.getByRole("link", { name: "waf" }).click();
  await card(page, "Rollout of version 2").waitFor();
  assert.equal(await page.getByRole("main").getByRole("button").count(), 0);
  await fleet.call("POST", "channels/waf/rollout/abort", {});
  await shows(card(page, "Recent versions"), /restores v1/);
  assert.equal(await page.getByRole("main").getByRole("button").count(), 0);

  await page.getByRole("link", { name: "Diff of version 2" }).click();
  await shows(page.getByRole("article"), /rule\s+changed[^]*does not show values/);
  assert.doesNotMatch(await page.content(), /secret/);
  await page.goto(`${fleet.center.url}/#/channels/billing`);
  await page.getByRole("heading", { name: "Not allowed" }).waitFor();
});

test("history shows author and diff, and a rollback that lost a race changes nothing", async (t) => {
  const fleet = await Fleet.start(t, []);
  const token = await fleet.token({ role: "publisher", name: "release-job" });
  await fleet.publish("c", { conf: "keep\nlimit 1\n", gone: "x" });
  await fleet.publish(
    "c",
    { conf: "keep\nlimit 2\n", gone: null, blob: Buffer.of(0, 255) },
    { token, message: "Raise the limit" },
  );
  const page = await openDashboard(t, fleet, { token, at: "channels/c/history" });
  await shows(card(page, "Versions"), /v2[^]*release-job\s+Raise the limit/);
  await page.getByRole("link", { name: "Diff of version 2" }).click();
  await shows(page.getByRole("main"), /1 added · 1 changed · 1 deleted/);
  await button(page, "Load and compare").click();
  await shows(page.locator('[data-key="blob"]'), /Binary/);
  assert.deepEqual(await page.locator('[data-key="conf"] :is(del, ins)').allInnerTexts(), [
    "-limit 1",
    "+limit 2",
  ]);

  await page.goBack();
  await button(page, "Roll back to version 1").click();
  await fleet.publish("c", { conf: "someone else's" });
  await button(page, "Roll back").click();
  await shows(page.getByRole("alert"), /Someone has published since version 2/);
  assert.equal((await fleet.get("channels/c")).version, 3);
});

test("search, an edge's page and a rollback all work by keyboard alone", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge({ id: "shop:berlin-7" }).follow("prices", ({ content }) => {
    if (content.text("tea") === "free") throw new Error("tea needs a price");
  });
  const good = await fleet.publish("prices", { tea: "3" });
  await fleet.statusBecomes("prices", { acked: 1 });
  await fleet.publish("prices", { tea: "free" });
  const page = await openDashboard(t, fleet);
  const activate = async (target) => {
    await tabTo(page, target);
    await page.keyboard.press("Enter");
  };

  await page.keyboard.type("/berlin\n");
  await activate(page.getByRole("link", { name: "shop:berlin-7" }));
  await shows(card(page, "Channels"), /prices\s+failed\s+v1 \w+\s+v2\s+tea needs a price/);
  await activate(page.getByRole("link", { name: "prices" }));
  const rollback = button(page, "Roll back to version 1");
  await activate(rollback);
  await page.keyboard.press("Escape");

  // The focus is back on the button, and a refresh that adds a row leaves it there.
  await fleet.publish("prices", { coffee: "4" });
  await shows(card(page, "Recent versions"), /v3/);
  await page.keyboard.press("Enter");
  await page.keyboard.type("Tea is not free\n");
  await fleet.becomes("channels/prices", { version: 4, digest: good.digest });
  await shows(card(page, "Recent versions"), /restores v1\s+Tea is not free/);
});

test("long lists come a page at a time, and narrow while one types", async (t) => {
  const fleet = await Fleet.start(t, []);
  await Promise.all(
    Array.from({ length: 60 }, (_, n) => fleet.publish(`device.${100 + n}`, { a: "1" })),
  );
  const page = await openDashboard(t, fleet, { at: "channels" });
  const rowsBecome = (rows) =>
    eventually(async () =>
      assert.equal(await card(page, "By name").locator(".name").count(), rows),
    );
  await rowsBecome(50);
  await page.getByRole("link", { name: "Next page" }).click();
  await rowsBecome(10);
  await page.getByLabel("Name contains").pressSequentially("device.107");
  await rowsBecome(1);
  await page.keyboard.press("Backspace");
  await rowsBecome(10);
});

test("a channel that lags is not hidden by many that have no edges", async (t) => {
  const fleet = await Fleet.start(t);
  await Promise.all(Array.from({ length: 20 }, (_, n) => fleet.publish(`unused.${n}`, { a: "1" })));
  fleet.edge().follow("waf", () => Promise.reject(new Error("no")));
  await fleet.publish("waf", { a: "1" });
  await fleet.statusBecomes("waf", { failed: 1 });
  const page = await openDashboard(t, fleet);
  assert.deepEqual(await card(page, "Not converged").locator(".name").allInnerTexts(), ["waf"]);
  await page.getByRole("link", { name: "List them all" }).click();
  await card(page, "Worst first").waitFor();
  assert.deepEqual(await card(page, "Worst first").locator(".name").allInnerTexts(), ["waf"]);
});

test("keys, values, labels, reasons, notes and searches that look like markup stay text", async (t) => {
  const markup = "<b>bold</b><img src>";
  const fleet = await Fleet.start(t);
  const token = await fleet.token({ role: "publisher", name: markup });
  fleet.edge({ labels: { note: markup } }).follow("c", () => {
    throw new Error(`${markup}\x1b[31m\u202e`);
  });
  await fleet.publish("c", { [markup]: markup }, { token, message: markup });
  await fleet.statusBecomes("c", { failed: 1 });
  const page = await openDashboard(t, fleet, { token });
  await shows(page.getByRole("banner"), /<b>bold<\/b>/);

  const occurrences = {
    "channels/c": 3,
    "channels/c/edges": 4,
    "channels/c/diff": 2,
    [`search?q=${encodeURIComponent(markup)}`]: 1,
    "edges/edge-1": 2,
    "channels/c/keys": 1,
  };
  for (const [at, times] of Object.entries(occurrences)) {
    await page.goto(`${fleet.center.url}/#/${at}`);
    await eventually(async () => {
      assert.equal((await page.getByRole("main").innerText()).split(markup).length - 1, times, at);
    });
    assert.equal(await page.locator("b, main img").count(), 0, at);
  }
  await page.goto(`${fleet.center.url}/#/edges/edge-1`);
  await shows(page.getByRole("main"), /␛\[31m\\u\{202e\}/);
  const { headers } = await fetch(fleet.center.url);
  assert.match(headers.get("content-security-policy"), /default-src 'none'; script-src 'self';/);
});

test("the theme follows the system until it is switched, and is then remembered", async (t) => {
  const fleet = await Fleet.start(t, []);
  const page = await openDashboard(t, fleet, { colorScheme: "dark" });
  const isDark = () =>
    page.evaluate(() => Number(/\d+/.exec(getComputedStyle(document.body).backgroundColor)) < 128);
  assert.equal(await isDark(), true);
  await button(page, "Switch between light and dark").click();
  await page.reload();
  assert.equal(await isDark(), false);
});

test("events say who did what, newest first, within the token's channels", async (t) => {
  const fleet = await Fleet.start(t, []);
  const token = await fleet.token({ role: "publisher", name: "<b>maria</b>", channels: ["waf"] });
  await fleet.publish("billing", { a: "1" });
  for (let a = 1; a <= 55; a++) await fleet.publish("waf", { a: `${a}` }, { token });
  const page = await openDashboard(t, fleet, { token });
  await link(page, "Events").click();
  const events = card(page, "Newest first");
  await shows(events.locator("tbody tr").first(), /<b>maria<\/b> published version 55 of waf/);
  await link(page, "Next page").click();
  await shows(events, /version 1 of waf/);
  assert.doesNotMatch(await events.innerText(), /billing|token\./);
  await link(page, "Trouble").click();
  await shows(events, /holds no such events/);
  await page.visit("channels/waf/events");
  await link(events, "v54").click();
  await shows(page.getByRole("main"), /figures of version 54/);
});

test("an edge that is turned away is listed, and its page says why", async (t) => {
  const fleet = await Fleet.start(t);
  const { id, token } = await fleet.call("POST", "tokens", {
    role: "edge",
    edge: "pump-7",
    channels: ["c"],
  });
  await fleet.publish("c", { a: "1" });
  fleet.edge({ id: "welcome" }).follow("c", () => {});
  await fleet.ackAndVanish("c", 1, "pump-7", token);
  await fleet.call("DELETE", `tokens/${id}`);
  await eventually(async () => {
    const headers = { authorization: `Bearer ${token}` };
    await (
      await fetch(`${fleet.relays[0].url}/v1/channels/c/events?edge=pump-7`, { headers })
    ).body.cancel();
    assert.equal((await fleet.get("edges?refused=true")).edges.length, 1);
  });
  const page = await openDashboard(t, fleet);
  await link(page, "List refused edges").click();
  await lists(card(page, "By id").locator(".name"), ["pump-7"]);
  await link(page, "pump-7").click();
  await shows(page.locator(".notice"), new RegExp(`Turned away[^]*revoked[^]*${id}`));
});

test("the relay tree shows each relay below its parent, and leads to its edges", async (t) => {
  const fleet = await Fleet.start(t, ["us"]);
  const parent = await fleet.addRelay("eu", "--quic", "127.0.0.1:0");
  const child = await fleet.addRelay("at", "--center", parent.addresses.quic);
  await child.ready();
  fleet.edge({ id: "below", relays: [child.url] }).follow("c", () => {});
  fleet.edge({ id: "beside", relays: [fleet.relays[0].url] }).follow("c", () => {});
  await fleet.becomes("fleet", { edges_online: 2 });
  const page = await openDashboard(t, fleet);
  await link(page, "Relays").click();
  const row = (relay) => card(page, "Tree").locator(`[data-key="${relay}"]`);
  await lists(card(page, "Tree").locator(".name"), ["eu-2", "at-3", "us-1"]);
  assert.equal(await row("at-3").locator(".twig").count(), 1);
  await shows(row("eu-2"), /0 \+ 1 below/);
  await link(row("at-3"), "1").click();
  await lists(card(page, "By id").locator(".name"), ["below"]);
  await page.goBack();
  await parent.stop("SIGTERM");
  await shows(row("at-3"), /lost with its parent/);
});
