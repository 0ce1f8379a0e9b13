// The dashboard on a bad day: races between people, odd channels, outages and large fleets.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  button,
  card,
  dialog,
  figure,
  filesAreKept,
  fleetInRollout,
  link,
  lists,
  openDashboard,
  shows,
} from "./dashboard.js";
import { defer, eventually, Fleet } from "./fleet.js";

const refuse = () => Promise.reject(new Error("does not parse"));

test("a promote is refused if the canaries fail meanwhile, and the next one names their failures", async (t) => {
  const fleet = await Fleet.start(t);
  let fail;
  const failing = new Promise((resolve) => (fail = resolve));
  fleet
    .edge({ id: "canary", labels: { env: "canary" } })
    .follow("waf", ({ version }) => (version === 2 ? failing.then(refuse) : undefined));
  fleet.edge({ id: "other" }).follow("waf", () => {});
  defer(t, fail);
  await fleet.publish("waf", { rule: "1" });
  await fleet.statusBecomes("waf", { acked: 2 });
  await fleet.publish(
    "waf",
    { rule: "2" },
    { rollout: { waves: ["env=canary", "100%"], bake: "1h", on_failure: "pause" } },
  );
  const page = await openDashboard(t, fleet, { at: "channels/waf" });
  await button(page, "Promote").click();
  fail();
  await fleet.becomes("channels/waf/rollout", { state: "paused" });
  await button(dialog(page), "Promote").click();
  await shows(dialog(page), /has changed since you looked, so nothing was done: it is now paused/);
  await fleet.becomes("channels/waf/rollout", { state: "paused", wave: 0 });

  await button(page, "Cancel").click();
  await shows(card(page, "Rollout of version 2"), /paused/);
  await button(page, "Promote").click();
  await shows(dialog(page), /1 edge rejected this version[^]*does not parse\s+canary/);
  await button(page, "Promote anyway").click();
  await fleet.becomes("channels/waf/rollout", { wave: 1 });
  const { stderr } = await fleet.run("rollout", "promote", "waf");
  assert.match(stderr, /promoting past 1 edge[^]*does not parse/);
});

test("an abort is refused if someone promotes meanwhile, and a healthy wave reads as aborted", async (t) => {
  const { fleet } = await fleetInRollout(t);
  const page = await openDashboard(t, fleet, { at: "channels/waf" });
  await button(page, "Abort").click();
  await fleet.cli("rollout", "promote", "waf");
  await button(page, "Abort and roll back").click();
  await shows(dialog(page), /nothing was done: it is now at the wave env=early/);
  await fleet.becomes("channels/waf", { version: 2 });

  await button(page, "Cancel").click();
  await shows(card(page, "Rollout of version 2"), /env=canary\s+passed/);
  await button(page, "Abort").click();
  await button(page, "Abort and roll back").click();
  await shows(card(page, "Rollout of version 2"), /env=early\s+aborted/);
  assert.doesNotMatch(await card(page, "Rollout of version 2").innerText(), /failed/);
  assert.match(await fleet.cli("rollout", "status", "waf"), /env=early +aborted/);
});

test("search finds channels and edges by any part, in any case", async (t) => {
  const fleet = await Fleet.start(t);
  for (const channel of ["ops.Billing:prod", "waf"]) await fleet.publish(channel, { a: "1" });
  for (const id of ["NYC-1", "ams-1"]) fleet.edge({ id }).follow("waf", () => {});
  await fleet.statusBecomes("waf", { acked: 2 });
  const page = await openDashboard(t, fleet);
  await page.keyboard.type("/billing\n");
  await lists(page.locator(".name"), ["ops.Billing:prod"]);
  await page.keyboard.type("/nyc\n");
  await lists(page.locator(".name"), ["NYC-1"]);
  await page.visit("channels?search=nothing");
  await shows(card(page, "By name"), /No channel matches/);
  assert.match(
    await fleet.cli("channels", "--search", "billing"),
    /^CHANNEL.*\nops\.Billing:prod.*\n$/,
  );
  assert.match(await fleet.cli("edges", "--search", "nyc"), /^EDGE.*\nNYC-1.*\n$/);
});

test("a deleted channel and the oldest version held read as what they are", async (t) => {
  const fleet = await Fleet.start(t, [], ["--history-versions", "2"]);
  for (const a of "12345") await fleet.publish("c", { a });
  const { version } = (await fleet.get("channels/c/versions")).versions.at(-1);
  assert.ok(version > 1);
  const page = await openDashboard(t, fleet, { at: `channels/c/diff?to=${version}` });
  await shows(page.getByRole("main"), /is the oldest that the history holds[^]*a\s+added/);

  await fleet.call("DELETE", "channels/c");
  await page.visit("channels/c/history");
  await shows(page.getByRole("main"), /This channel was deleted, as version 6/);
  await assert.rejects(fleet.cli("history", "c"), /c was deleted, as version 6/);
  await page.visit("channels/never");
  await page.getByRole("heading", { name: "Not found" }).waitFor();
});

test("a message channel shows messages and each edge's result, and never keys", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge({ id: "willing" }).runMessages("jobs", { onMessage: () => "<b>done</b>" });
  fleet.edge({ id: "stuck" }).runMessages("jobs", { onMessage: refuse });
  await fleet.becomes("fleet", { edges_online: 2 });
  await fleet.send("jobs", "restart <i>now</i>");
  await fleet.becomes("channels/jobs/messages/1/results", { ran: 1, failed: 1 });
  await fleet.send("jobs", "second");
  const page = await openDashboard(t, fleet, { at: "channels/jobs/diff" });
  await shows(page.getByRole("main"), /carries messages/);
  assert.doesNotMatch(await page.getByRole("main").innerText(), /last|\d key/);

  await link(page, "History").click();
  await link(page, "Results of message 1").click();
  await shows(
    card(page, "Message 1"),
    /stuck\s+failed\s+does not parse\s+willing\s+ran\s+<b>done<\/b>/,
  );
  await button(page, "Show the message").click();
  await shows(dialog(page), /restart <i>now<\/i>/);
  await button(page, "Close").click();
  await link(page, "failed 1").click();
  await lists(card(page, "Message 1").locator(".name"), ["stuck"]);
  await button(page, "Cancel the message").click();
  await button(dialog(page), "Cancel the message").click();
  await link(page, "cancelled 1").waitFor();
  await link(page, "Newer").click();
  await card(page, "Message 2").waitFor();
});

test("rolling back to empty or rejected content warns", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge().follow("c", ({ version }) => (version === 1 ? refuse() : undefined));
  await fleet.publish("c", { a: "broken" });
  await fleet.statusBecomes("c", { failed: 1 });
  await fleet.publish("c", { a: null });
  await fleet.publish("c", { a: "good", b: "too" });
  const page = await openDashboard(t, fleet, { at: "channels/c/history" });
  await button(page, "Roll back to version 2").click();
  await shows(dialog(page), /Version 2 is empty, so every edge would lose all 2 keys/);
  await button(page, "Cancel").click();
  await button(page, "Roll back to version 1").click();
  await shows(dialog(page), /1 edge rejected version 1[^]*does not parse/);
  assert.doesNotMatch(await dialog(page).innerText(), /empty/);
  assert.match((await fleet.run("rollback", "c", "--to", "2")).stderr, /version 2 is empty/);
  assert.match((await fleet.run("rollback", "c", "--to", "1")).stderr, /1 edge rejected version 1/);
});

test("a dialog closes on going Back, but cannot be cancelled once the center has the command", async (t) => {
  const fleet = await Fleet.start(t, []);
  for (const a of "12") await fleet.publish("c", { a });
  const page = await openDashboard(t, fleet, { at: "channels/c" });
  await button(page, "Roll back to version 1").click();
  await page.goBack();
  await dialog(page).waitFor({ state: "detached" });
  await page.getByRole("heading", { name: "Fleet" }).waitFor();

  await page.goForward();
  await button(page, "Roll back to version 1").click();
  fleet.center.signal("SIGSTOP");
  await button(page, "Roll back").click();
  await button(page, "Waiting for the center…").waitFor();
  assert.ok(await button(page, "Cancel").isDisabled());
  for (let presses = 0; presses < 3; presses++) await page.keyboard.press("Escape");
  assert.ok(await dialog(page).isVisible());
  fleet.center.signal("SIGCONT");
  await dialog(page).waitFor({ state: "detached" });
  await shows(card(page, "Recent versions"), /restores v1/);
});

test("while the center is hung or away the last figures stay, with their age, even over a reload", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge().follow("c", () => {});
  await fleet.publish("c", { a: "1" });
  await fleet.statusBecomes("c", { acked: 1 });
  const page = await openDashboard(t, fleet, { at: "channels/c" });
  const banner = page.getByRole("status");
  await page.getByRole("img", { name: /^1 of 1 edges acked/ }).waitFor();
  await filesAreKept(page);

  fleet.center.signal("SIGSTOP");
  await page.reload();
  await shows(banner, /not current: last read \d+ s ago/);
  await shows(figure(page, "Acked"), /^1$/);
  const age = await banner.locator("time").innerText();
  await eventually(async () => assert.notEqual(await banner.locator("time").innerText(), age));
  fleet.center.signal("SIGCONT");
  await shows(banner, /^$/);

  await fleet.center.stop();
  await link(page, "Fleet").click();
  await shows(figure(page, "Edges online"), /^1$/);
  await page.reload();
  await shows(figure(page, "Edges online"), /^1$/);
  await link(page, "Edges").click();
  await shows(banner, /page that you asked for will open.*not current/);
  await shows(figure(page, "Edges online"), /^1$/);
  await fleet.center.start();
  await card(page, "By id").waitFor();
  await shows(banner, /^$/);

  await page.visit("channels/c");
  await shows(card(page, "Convergence"), /1 edge answered, but the center has no curve/);
});

test("among 300 channels the worst comes first, and each count leads to its list", async (t) => {
  const fleet = await Fleet.start(t);
  const channels = Array.from({ length: 300 }, (_, n) => `site.${100 + n}`);
  await Promise.all(channels.map((channel) => fleet.publish(channel, { a: "1" })));
  const edges = ["up", "down"].flatMap((name) =>
    [0, 1, 2, 3, 4].map((part) => {
      const edge = fleet.edge({ id: `${name}-${part}`, labels: { pop: name } });
      for (const channel of channels.slice(60 * part, 60 * part + 60)) {
        edge.follow(channel, name === "up" && channel === "site.399" ? refuse : () => {});
      }
      return edge;
    }),
  );
  await fleet.becomes("status", { acked: 599, failed: 1 });
  await Promise.all(edges.slice(5).map((edge) => edge.close()));
  await fleet.becomes("fleet", { edges_online: 5 });
  await Promise.all(channels.map((channel) => fleet.publish(channel, { a: "2" })));
  await fleet.becomes("status", { acked: 299, failed: 1, offline: 300 });
  assert.match(await fleet.cli("status", "--prefix", "site."), /RATE\nsite\.399 /);
  assert.equal(
    (await fleet.cli("edges", "--offline")).match(/^\w+-\d/gm).join(),
    "down-0,down-1,down-2,down-3,down-4",
  );

  const page = await openDashboard(t, fleet);
  await shows(card(page, "Not converged").locator(".name").first(), /^site\.399$/);
  await link(figure(page, "Edges offline"), "5").click();
  await lists(card(page, "By id").locator(".name"), [
    "down-0",
    "down-1",
    "down-2",
    "down-3",
    "down-4",
  ]);
  await page.goBack();
  await link(page.locator('[data-key="Ack rate"]'), "1").click();
  await lists(card(page, "By id").locator(".name"), ["up-4"]);
  await page.goBack();
  await link(page, "List them all").click();
  await link(page, "Next page").click();
  await shows(card(page, "Worst first").locator(".name").first(), /^site\.149$/);
  await link(page, "Previous page").click();
  await page.locator('[data-key="site.399"] [data-title="Failed"] a').click();
  await lists(card(page, "Edges").locator(".name"), ["up-4"]);
  const group = card(page, "Why edges lag").locator('[data-key="offline pop=down"]');
  await shows(group, /pop=down\s+down-4\s+offline\s+1/);
  await link(group, "1").click();
  await lists(card(page, "Edges").locator(".name"), ["down-4"]);
});

test("a next page opens at its top and leads back, and long names push nothing out of view", async (t) => {
  const fleet = await Fleet.start(t);
  const id = "e".repeat(191);
  const channel = "c".repeat(191);
  await Promise.all(
    Array.from({ length: 110 }, (_, n) => fleet.publish(`d.${100 + n}`, { a: "1" })),
  );
  fleet.edge({ id, labels: { pop: "ams" } }).follow(channel, refuse);
  await fleet.publish(channel, { [id]: id }, { message: id });
  await fleet.statusBecomes(channel, { failed: 1 });
  const page = await openDashboard(t, fleet, { at: "channels" });
  const first = card(page, "By name").locator(".name").first();
  for (const name of [/^d\.149$/, /^d\.199$/]) {
    await link(page, "Next page").click();
    await shows(first, name);
    assert.equal(await page.evaluate(() => scrollY), 0);
  }
  await link(page, "Previous page").click();
  await shows(first, /^d\.149$/);

  const ofChannel = ["", "/edges", "/history", "/diff", "/keys", `/keys?key=${id}`];
  for (const at of [
    "",
    "channels",
    "edges",
    `edges/${id}`,
    ...ofChannel.map((tab) => `channels/${channel}${tab}`),
  ]) {
    await page.evaluate(() => (document.title = ""));
    await page.visit(at);
    await page.waitForFunction(() => document.title !== "");
    for (const width of [1280, 360]) {
      await page.setViewportSize({ width, height: 720 });
      const hidden = await page.evaluate(() =>
        [...document.querySelectorAll("body :is(a, button, input, td, h1, h2, h3)")]
          .filter((element) => element.getBoundingClientRect().right > innerWidth)
          .map((element) => element.outerHTML.slice(0, 80)),
      );
      assert.deepEqual(hidden, [], `${at} at ${width} pixels`);
    }
  }
});
