// The dashboard says what a command will do, and what has really happened.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  button,
  card,
  dialog,
  figure,
  fleetInRollout,
  link,
  lists,
  loseResponse,
  openDashboard,
  shows,
} from "./dashboard.js";
import { Fleet } from "./fleet.js";

test("a promote or an abort whose response is lost happens once, and trying again learns so", async (t) => {
  const { fleet } = await fleetInRollout(t);
  const page = await openDashboard(t, fleet, { at: "channels/waf", serviceWorkers: "block" });
  for (const { command, opener, verb, rollout } of [
    { command: "promote", opener: "Promote", verb: "Promote", rollout: { wave: 1 } },
    {
      command: "abort",
      opener: "Abort",
      verb: "Abort and roll back",
      rollout: { rollback_version: 3 },
    },
  ]) {
    await page.reload();
    await button(page, opener).click();
    await loseResponse(page, `rollout/${command}`);
    await button(dialog(page), verb).click();
    await shows(dialog(page), /did not say whether this happened/);
    await button(dialog(page), verb).click();
    await dialog(page).waitFor({ state: "detached" });
    await fleet.becomes("channels/waf/rollout", rollout);
  }
});

test("a lost response stays in doubt while the center turns the repeat away", async (t) => {
  const fleet = await Fleet.start(t, []);
  for (const a of "12") await fleet.publish("c", { a });
  const page = await openDashboard(t, fleet, { at: "channels/c", serviceWorkers: "block" });
  await button(page, "Roll back to version 1").click();
  await loseResponse(page, "rollback");
  await button(page, "Roll back").click();
  await shows(dialog(page), /did not say whether this happened/);
  assert.ok(await page.getByLabel("Note for the history").isDisabled());

  const error = { code: "unavailable", message: "nothing was changed, because the store is down" };
  await page.route("**/rollback", (route) => route.fulfill({ status: 503, json: { error } }), {
    times: 1,
  });
  await Promise.all([page.waitForResponse("**/rollback"), button(page, "Roll back").click()]);
  await shows(dialog(page), /did not say whether this happened/);
  await button(page, "Roll back").click();
  await dialog(page).waitFor({ state: "detached" });
  await lists(card(page, "Recent versions").locator(".name"), ["v3", "v2", "v1"]);
});

test("the question before a rollback lists the versions that it undoes, with their authors", async (t) => {
  const fleet = await Fleet.start(t, []);
  await fleet.publish("c", { a: "1" });
  for (const name of ["bob", "alice"]) {
    const token = await fleet.token({ role: "publisher", name });
    await fleet.publish("c", { [name]: "1" }, { token, message: `<b>${name}</b>` });
  }
  const page = await openDashboard(t, fleet, { at: "channels/c/history" });
  await button(page, "Roll back to version 1").click();
  await lists(dialog(page).getByRole("listitem"), [
    "Version 3 by alice: “<b>alice</b>”",
    "Version 2 by bob: “<b>bob</b>”",
  ]);
});

test("a deleted channel has the figures of its status, and leads to its edges and events", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge({ id: "empties" }).follow("c", () => {});
  fleet.edge({ id: "keeps" }).follow("c", ({ version }) => {
    if (version === 2) throw new Error("the files stay");
  });
  await fleet.publish("c", { a: "1" });
  await fleet.statusBecomes("c", { acked: 2 });
  await fleet.call("DELETE", "channels/c");
  await fleet.statusBecomes("c", { acked: 1, failed: 1 });

  const page = await openDashboard(t, fleet, { at: "channels/c" });
  await shows(page.getByRole("main"), /This channel was deleted, as version 2/);
  await shows(figure(page, "Acked"), /^1$/);
  await shows(card(page, "Failures"), /the files stay\s+keeps/);
  const tabs = page.getByRole("navigation", { name: "This channel" });
  await lists(tabs.getByRole("link"), ["Overview", "Edges", "Events"]);
  await link(figure(page, "Failed"), "1").click();
  await lists(card(page, "Edges").locator(".name"), ["keeps"]);
  await link(tabs, "Events").click();
  await shows(card(page, "Newest first"), /channel\.deleted.* deleted c/);
});

test("the results of a deleted channel's messages still open", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge({ id: "worker" }).runMessages("jobs", { onMessage: () => {} });
  await fleet.becomes("fleet", { edges_online: 1 });
  for (const body of ["first", "second"]) await fleet.send("jobs", body);
  await fleet.becomes("channels/jobs/messages/2/results", { ran: 1 });
  await fleet.call("DELETE", "channels/jobs");

  const page = await openDashboard(t, fleet, { at: "channels/jobs" });
  await link(page, "Messages").click();
  await shows(card(page, "Message 2"), /worker\s+ran/);
  await link(page, "Older").click();
  await shows(card(page, "Message 1"), /worker\s+ran/);
});
