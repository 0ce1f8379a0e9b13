// The dashboard and the CLI on who is counted: a promote's reach, sleepers, and edges that have left.
import assert from "node:assert/strict";
import { test } from "node:test";
import { button, card, dialog, figure, link, openDashboard, shows } from "./dashboard.js";
import { defer, Fleet } from "./fleet.js";

/** A canary and nine other edges, with version 2 baking on the canary. */
async function tenEdgesRollingOut(t, waves) {
  const fleet = await Fleet.start(t);
  fleet.edge({ id: "canary", labels: { env: "canary" } }).follow("waf", () => {});
  for (let number = 1; number <= 9; number++)
    fleet.edge({ id: `web-${number}` }).follow("waf", () => {});
  await fleet.publish("waf", { rule: "1" });
  await fleet.statusBecomes("waf", { acked: 10 });
  await fleet.publish("waf", { rule: "2" }, { rollout: { waves, bake: "1h" } });
  await fleet.statusBecomes("waf", { acked: 1, held: 9 });
  return fleet;
}

for (const { name, waves, promise } of [
  {
    name: "the next wave adds nobody",
    waves: ["env=canary", "10%", "100%"],
    promise: /wave 100%.* goes to 9 more edges, after which no edge is held back/,
  },
  {
    name: "the last wave is written as a half",
    waves: ["env=canary", "50%"],
    promise: /goes to 9 more edges, after which no edge is held back/,
  },
]) {
  test(`a promote names the edges that will really get the version when ${name}`, async (t) => {
    const fleet = await tenEdgesRollingOut(t, waves);
    const page = await openDashboard(t, fleet, { at: "channels/waf" });
    await button(page, "Promote").click();
    await shows(dialog(page), promise);
    assert.match(await fleet.cli("rollout", "status", "waf"), promise);
    assert.match((await fleet.run("rollout", "promote", "waf")).stderr, promise);
    await fleet.statusBecomes("waf", { acked: 10 });
  });
}

test("a promote to a middle wave names just that wave's edges", async (t) => {
  const fleet = await tenEdgesRollingOut(t, ["env=canary", "50%", "100%"]);
  const page = await openDashboard(t, fleet, { at: "channels/waf" });
  await button(page, "Promote").click();
  await shows(dialog(page), /The wave 50% opens: the version goes to 4 more edges\./);
  await button(dialog(page), "Promote").click();
  await fleet.statusBecomes("waf", { acked: 5, held: 5 });
});

test("the overview after a rollback has every canary's reason, also those that came late", async (t) => {
  const fleet = await Fleet.start(t);
  await fleet.publish("waf", { rule: "1" });
  let answerLate;
  const rolledBack = new Promise((resolve) => (answerLate = resolve));
  for (const [id, reason] of Object.entries({
    first: "bad syntax",
    second: "no memory",
    third: "no memory",
  })) {
    fleet.edge({ id, labels: { env: "canary" } }).follow("waf", async ({ version }) => {
      if (version !== 2) return;
      if (id !== "first") await rolledBack;
      throw new Error(reason);
    });
  }
  defer(t, answerLate);
  await fleet.statusBecomes("waf", { acked: 3 });
  await fleet.publish("waf", { rule: "2" }, { rollout: { waves: ["env=canary", "100%"] } });
  await fleet.becomes("channels/waf/rollout", { state: "rolled_back" });
  answerLate();

  const page = await openDashboard(t, fleet, { at: "channels/waf" });
  await shows(card(page, "Failures of version 2"), /2 edges\s+no memory[^]*1 edge\s+bad syntax/);
  await shows(card(page, "Rollout of version 2"), /3 failed/);
  assert.match(await fleet.cli("rollout", "status", "waf"), /2 edges failed[^]*1 edge failed/);
});

test("a wave that lacks only sleeping devices says for whom it waits", async (t) => {
  const fleet = await Fleet.start(t);
  const token = await fleet.token({ role: "edge", channels: ["*"], presence: "intermittent" });
  await fleet.publish("waf", { rule: "1" });
  fleet.edge({ id: "awake", token }).follow("waf", () => {});
  for (const id of ["pump-1", "pump-2", "pump-3"]) await fleet.ackAndVanish("waf", 1, id, token);
  await fleet.statusBecomes("waf", { acked: 4 });

  const waiting = /waits for 3 edges to wake or return:\s+pump-1,?\s+pump-2,?\s+pump-3/;
  const plan = ["--rollout", "100%", "--bake", "1ms"];
  await fleet.cli("put", "waf", "rule", "2", ...plan, "--detach");
  const page = await openDashboard(t, fleet, { at: "channels/waf" });
  await shows(card(page, "Rollout of version 2"), waiting);
  await shows(card(page, "Rollout of version 2"), /3 asleep/);
  assert.match(await fleet.cli("rollout", "status", "waf"), waiting);

  const ungated = /3 sleeping edges of this wave will have it on waking, with no gate/;
  await button(page, "Promote").click();
  await shows(dialog(page), ungated);
  assert.match((await fleet.run("rollout", "promote", "waf")).stderr, ungated);
});

test("every view of a version shows the edges that have left its list", async (t) => {
  const fleet = await Fleet.start(t);
  const token = await fleet.token({ role: "edge", channels: ["*"], presence: "ephemeral" });
  const server = fleet.edge({ id: "server" });
  const pod = fleet.edge({ id: "pod", token });
  for (const edge of [server, pod]) {
    edge.follow("waf", () => {});
    edge.runMessages("jobs", { onMessage: () => {} });
  }
  await fleet.publish("waf", { rule: "1" });
  await fleet.statusBecomes("waf", { acked: 2 });
  await fleet.send("jobs", "restart");
  await fleet.statusBecomes("jobs", { acked: 2 });
  await fleet.publish("waf", { rule: "2" }, { rollout: { waves: ["100%"], bake: "1h" } });
  await fleet.statusBecomes("waf", { version: 2, acked: 2 });
  assert.doesNotMatch(await fleet.cli("status", "waf"), /left/);
  await pod.close();
  for (const channel of ["waf", "jobs"]) await fleet.statusBecomes(channel, { left: 1 });

  const left = /1 left the list/;
  for (const command of [
    "status waf",
    "status --prefix waf",
    "history waf",
    "channels",
    "channels show waf",
    "rollout status waf",
    "results jobs 1",
  ]) {
    assert.match(await fleet.cli(...command.split(" ")), left, command);
  }
  const page = await openDashboard(t, fleet);
  await shows(page.locator('[data-key="Ack rate"]'), /2 left the list/);
  await shows(card(page, "Channels"), left);
  await link(page, "waf").click();
  await shows(figure(page, "Left"), /^1$/);
  await shows(card(page, "Rollout of version 2"), left);
  await shows(card(page, "Recent versions"), left);
  await page.visit("channels/waf/edges");
  await shows(card(page, "Edges"), left);
  await page.visit("channels/jobs/messages/1");
  await shows(card(page, "Message 1"), left);
});

test("an id that has other labels on each channel shows them by channel", async (t) => {
  const fleet = await Fleet.start(t);
  for (const [channel, env] of Object.entries({ waf: "canary", geo: "prod" })) {
    fleet.edge({ id: "web-1", labels: { env } }).follow(channel, () => {});
    await fleet.publish(channel, { a: "1" });
    await fleet.statusBecomes(channel, { acked: 1 });
  }
  const shown = await fleet.cli("edges", "show", "web-1");
  for (const labels of [/env=canary/, /env=prod/]) assert.match(shown, labels);
  const page = await openDashboard(t, fleet, { at: "edges/web-1" });
  await shows(card(page, "Channels"), /geo[^]*env=prod[^]*waf[^]*env=canary/);
});
