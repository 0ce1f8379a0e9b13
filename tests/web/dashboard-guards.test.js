// The editor on channels that are secret, validate their values, or enforce a policy.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  button,
  card,
  edit,
  link,
  lists,
  openDashboard,
  publishDraft,
  review,
  shows,
} from "./dashboard.js";
import { Fleet } from "./fleet.js";

test("a secret is read only when asked for, and its draft is never stored", async (t) => {
  const fleet = await Fleet.start(t, []);
  await fleet.publish("vault", { password: "hunter-1", other: "hunter-2" });
  await fleet.call("PATCH", "channels/vault/settings", { secret: true });
  const reads = async () =>
    (await fleet.get("events?type=secret.read")).events.map(({ details, count }) => [
      details.key,
      count,
    ]);
  const page = await openDashboard(t, fleet, { at: "channels/vault/diff" });
  await shows(page.getByRole("article").first(), /Secret: reading it is recorded/);
  assert.doesNotMatch(await page.content(), /hunter/);

  const box = await edit(page, "vault", "other");
  await button(page, "Type a new value instead").click();
  await box.fill("hunter-3");
  await review(page);
  await shows(page.getByRole("main"), /never stored[^]*Reveal and compare/);
  assert.doesNotMatch(await page.content(), /hunter/);
  assert.deepEqual(await reads(), []);

  await edit(page, "vault", "password");
  await button(page, "Reveal").click();
  assert.equal(await box.inputValue(), "hunter-1");
  await box.fill("hunter-4");
  await review(page);
  await shows(card(page, "Changes"), /2 changed/);
  const stored = await page.evaluate(() => {
    dispatchEvent(new Event("pagehide"));
    return JSON.stringify([sessionStorage, localStorage]);
  });
  assert.doesNotMatch(stored, new RegExp(`draft:|hunter|${btoa("hunter")}`));
  await publishDraft(page);
  assert.deepEqual(await reads(), [["password", 1]]);
  assert.equal(String(await fleet.value("vault", "other")), "hunter-3");
});

test("a value that does not parse is refused, and the editor opens at the fault", async (t) => {
  const fleet = await Fleet.start(t, []);
  await fleet.publish("c", { "app.json": '{\r\n  "a": 1\r\n}\r\n' });
  await fleet.call("PATCH", "channels/c/settings", { validate: true });
  const page = await openDashboard(t, fleet);
  const box = await edit(page, "c", "app.json");
  await box.fill('{\n  "a": ?\n}\n');
  await review(page);
  await button(page, "Publish…").click();
  await shows(page.getByRole("alert"), /app\.json.*line 2/);
  await link(page, "Go to the fault").click();
  await page.locator("textarea:focus").waitFor();
  await page.keyboard.press("Delete");
  await page.keyboard.type("2");
  await review(page);
  await publishDraft(page);
  assert.equal(String(await fleet.value("c", "app.json")), '{\r\n  "a": 2\r\n}\r\n');
});

test("only an admin is offered a way past an enforced policy, and history shows its use", async (t) => {
  const fleet = await Fleet.start(t, []);
  await fleet.publish("c", { a: "1" });
  const policy = { rollout_policy: { waves: ["10%", "100%"] }, enforce_policy: true };
  await fleet.call("PATCH", "channels/c/settings", policy);
  const openReview = async (token) => {
    const page = await openDashboard(t, fleet, { token });
    await (await edit(page, "c", "a")).fill("2");
    await review(page);
    return page;
  };
  const publisher = await openReview(await fleet.token({ role: "publisher" }));
  await lists(publisher.locator(".radios label"), [
    "By the channel's enforced policy: 10% → 100%, bake 30s, gate 95%",
  ]);
  const admin = await openReview(fleet.adminToken);
  await admin.getByLabel("skipping the policy").check();
  await publishDraft(admin);
  await shows(card(admin, "Recent versions").locator('[data-key="2"]'), /skipped the policy/);
});
