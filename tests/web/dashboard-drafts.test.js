// A draft while the world moves on: others publish, the channel goes, and the token ends.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  button,
  card,
  dashboardWithChannel,
  dashboardWithDraft,
  dialog,
  edit,
  link,
  lists,
  openDashboard,
  publishDraft,
  review,
  shows,
} from "./dashboard.js";
import { eventually, Fleet } from "./fleet.js";

const holds = (box, text) => eventually(async () => assert.equal(await box.inputValue(), text));

/** Ends `token` while the page uses it, and waits for the form. */
async function loseToken(fleet, page, token) {
  const { id } = await fleet.call("GET", "whoami", undefined, token);
  await fleet.cli("token", "revoke", id);
  await link(page, "Fleet").click();
  await page.getByRole("heading", { name: "Sign in" }).waitFor();
}

async function signIn(page, token) {
  await page.getByLabel("Token").fill(token);
  await button(page, "Sign in").click();
  await page.getByRole("heading", { name: "Fleet" }).waitFor();
}

test("undoing a change shows what someone else has published since", async (t) => {
  const { fleet, page } = await dashboardWithChannel(t, { a: "old" });
  const box = await edit(page, "c", "a");
  await box.fill("mine");
  await fleet.publish("c", { a: "theirs" });
  await page.reload();
  await shows(page.getByRole("main"), /This key has changed in the channel since your draft/);
  await button(page, "Undo my change").click();
  await holds(box, "theirs");

  await box.fill("mine again");
  await fleet.publish("c", { a: "theirs again" });
  await button(page, "Undo my change").click();
  await holds(box, "theirs again");
  assert.doesNotMatch(await page.getByRole("main").innerText(), /This key has changed/);
});

test("a draft's note and its skip of the policy are confirmed, and end with it", async (t) => {
  const fleet = await Fleet.start(t, []);
  await fleet.publish("c", { a: "1" });
  await fleet.call("PATCH", "channels/c/settings", { rollout_policy: { waves: ["50%", "100%"] } });
  const page = await openDashboard(t, fleet);
  await (await edit(page, "c", "a")).fill("2");
  await review(page);
  await page.getByLabel("skipping the policy").check();
  await page.getByLabel("Note for the history").fill("Emergency");
  await button(page, "Publish…").click();
  await shows(dialog(page), /This skips the channel's policy: 50% → 100%[^]*Emergency/);
  await button(page, "Cancel").click();
  await button(page, "Undo").click();
  await shows(card(page, "Changes"), /None yet/);

  await (await edit(page, "c", "a")).fill("3");
  await review(page);
  assert.ok(await page.getByLabel("By the channel's policy").isChecked());
  assert.equal(await page.getByLabel("Note for the history").inputValue(), "");
});

test("drafts outlast a token for their author, and never pass to someone else", async (t) => {
  const fleet = await Fleet.start(t, []);
  await fleet.publish("plain", { a: "1" });
  await fleet.publish("vault", { password: "hunter-1" });
  await fleet.call("PATCH", "channels/vault/settings", { secret: true });
  const tokenOf = (name) => fleet.token({ role: "publisher", name });
  const first = await tokenOf("alice");
  const page = await openDashboard(t, fleet, { token: first });
  await (await edit(page, "plain", "a")).fill("unpublished");
  const box = await edit(page, "vault", "password");
  await button(page, "Reveal").click();
  await box.fill("hunter-1 and more");

  await loseToken(fleet, page, first);
  await shows(page.getByRole("main"), /holds a draft by alice/);
  const second = await tokenOf("alice");
  await signIn(page, second);
  await holds(await edit(page, "vault", "password"), "hunter-1 and more");
  await holds(await edit(page, "plain", "a"), "unpublished");

  await loseToken(fleet, page, second);
  await signIn(page, await tokenOf("bob"));
  await holds(await edit(page, "plain", "a"), "1");
  await edit(page, "vault", "password");
  await button(page, "Reveal").waitFor();
  assert.equal(await link(page, "Draft").count(), 0);
  assert.doesNotMatch(await page.evaluate(() => JSON.stringify(sessionStorage)), /draft:/);
});

test("a link with another person's token takes no draft along", async (t) => {
  const fleet = await Fleet.start(t, []);
  await fleet.publish("c", { a: "1" });
  const page = await openDashboard(t, fleet, { token: await fleet.token({ role: "publisher" }) });
  await (await edit(page, "c", "a")).fill("unpublished");
  await page.goto(`${fleet.center.url}/#token=${await fleet.token({ role: "publisher" })}`);
  await page.getByRole("heading", { name: "Fleet" }).waitFor();
  await holds(await edit(page, "c", "a"), "1");
});

test("the draft of a deleted channel can be read, edited and published", async (t) => {
  const { fleet, page } = await dashboardWithChannel(t, { a: "1", b: "1" });
  await (await edit(page, "c", "a")).fill("2");
  await fleet.call("DELETE", "channels/c");
  await page.visit("channels/c");
  await shows(page.getByRole("main"), /This channel was deleted/);
  await link(page, "Draft").click();
  await lists(page.locator("del, ins"), ["+2"]);
  await button(page, "Move the draft onto version 2").click();
  await card(page, "The channel was deleted meanwhile").waitFor({ state: "detached" });
  await link(page, "Edit").click();
  await page.getByLabel("Value", { exact: true }).fill("3");
  await review(page);
  await button(page, "Publish…").click();
  await shows(dialog(page), /creates the channel again, with only these keys/);
  await button(page, "Cancel").click();
  await publishDraft(page);
  assert.equal(String(await fleet.value("c", "a")), "3");
});

test("the draft of a channel that now carries messages can be read and discarded", async (t) => {
  const { fleet, page } = await dashboardWithDraft(t);
  await fleet.call("DELETE", "channels/c");
  await fleet.send("c", "hello");
  await review(page);
  await shows(page.getByRole("main"), /now carries messages[^]*\+2/);
  await button(page, "Discard the draft").click();
  await button(page, "Discard").click();
  await link(page, "Draft").waitFor({ state: "detached" });
});
