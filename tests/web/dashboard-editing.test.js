// Editing keys in the dashboard, publishing the draft, and comparing versions.
import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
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
  loseResponse,
  openDashboard,
  publishDraft,
  review,
  shows,
} from "./dashboard.js";
import { Fleet } from "./fleet.js";

const latin1 = (text) => Buffer.from(text, "latin1");

/** Types `text` over the first `old` in the box. */
async function retype(box, old, text) {
  await box.evaluate((element, old) => {
    const at = element.value.indexOf(old);
    element.focus();
    element.setSelectionRange(at, at + old.length);
  }, old);
  await box.page().keyboard.type(text);
}

test("keys are added, edited and deleted in a draft, which goes out with a note and a plan", async (t) => {
  const fleet = await Fleet.start(t);
  const [canary, other] = ["canary", "other"].map((env) =>
    fleet.edge({ id: env, labels: { env } }).follow("waf", () => {}),
  );
  await fleet.publish("waf", { "rules/Main.conf": "keep\nlimit 10\n", gone: "x", stays: "y" });
  await fleet.statusBecomes("waf", { acked: 2 });
  const page = await openDashboard(t, fleet, { at: "channels/waf/keys" });
  await page.getByLabel("Key contains").pressSequentially("main");
  await lists(page.locator("a.key"), ["rules/Main.conf"]);
  await link(page, "rules/Main.conf").click();
  await retype(page.getByLabel("Value"), "10", "20/s");

  await (await edit(page, "waf", "gone")).waitFor();
  await button(page, "Delete").click();
  await page.visit("channels/waf/keys");
  await button(page, "Add a key").click();
  await page.keyboard.type("new <b>?&#\n");
  await page.getByLabel("Value").fill("<img src> ü");
  await review(page);
  await page.reload();
  await shows(card(page, "Changes"), /1 added · 1 changed · 1 deleted/);
  await lists(page.locator("del, ins"), ["-x", "+<img src> ü", "-limit 10", "+limit 20/s"]);
  await lists(page.locator("mark"), ["10", "20/s"]);
  assert.equal((await fleet.get("channels/waf")).version, 1);

  await page.getByLabel("Note for the history").fill("Raise the limit");
  await page.getByLabel("In waves of my own").check();
  await page.getByLabel("Waves", { exact: true }).fill("canaries");
  await page.getByLabel("Bake").fill("1h");
  await button(page, "Publish…").click();
  await shows(page.getByRole("alert"), /"canaries" is not a wave/);
  await page.getByLabel("Waves", { exact: true }).fill("env=canary, 100%");
  await button(page, "Publish…").click();
  await shows(dialog(page), /env=canary adds 1 edge\s+100% adds 1 edge/);
  await button(page, "Publish").click();
  await shows(card(page, "Rollout of version 2"), /env=canary\s+baking/);
  await shows(card(page, "Recent versions"), /v2[^]*Raise the limit/);
  const texts = (edge) =>
    ["rules/Main.conf", "gone", "new <b>?&#"].map((key) => edge.content.text(key));
  assert.deepEqual(texts(canary), ["keep\nlimit 20/s\n", undefined, "<img src> ü"]);
  assert.deepEqual(texts(other), ["keep\nlimit 10\n", "x", undefined]);
  assert.equal(await link(page, "Draft").count(), 0);
});

test("an edit leaves every other byte as it was", async (t) => {
  const files = {
    windows: ["a=1\r\nb=1\r\n", "a=1\r\nb=2\r\nnew\r\n"],
    mixed: ["a=1\nb=1\r\nc=1\rd=1\n\r\nend", "a=1\nb=2\r\nnew\r\nc=1\rd=1\n\r\nend"],
    marked: ["\xef\xbb\xbfb=1\n", "\xef\xbb\xbfb=2\nnew\n"],
    legacy: ["caf\xe9 \xc3\xa9 b=1\n\xff\xc3", "caf\xe9 \xc3\xa9 b=2\nnew\n\xff\xc3"],
  };
  const fleet = await Fleet.start(t, []);
  const before = Object.entries(files).map(([key, [old]]) => [key, latin1(old)]);
  await fleet.publish("c", {
    ...Object.fromEntries(before),
    undone: "b=1\r\n",
    binary: Buffer.of(0, 1),
  });
  const page = await openDashboard(t, fleet);
  for (const key of Object.keys(files)) await retype(await edit(page, "c", key), "b=1", "b=2\nnew");
  const box = await edit(page, "c", "undone");
  await retype(box, "1", "2");
  await retype(box, "2", "1");

  await edit(page, "c", "binary");
  await shows(card(page, "Editor"), /This value is binary/);
  const [chooser] = await Promise.all([
    page.waitForEvent("filechooser"),
    button(page, "Replace from a file").click(),
  ]);
  await chooser.setFiles({
    name: "new",
    mimeType: "text/plain",
    buffer: Buffer.of(0, 13, 10, 255),
  });
  await shows(card(page, "Editor"), /changed in the draft/);
  await review(page);
  await shows(card(page, "Changes"), /0 added · 5 changed[^]*\+caf\\xe9 é b=2/);
  await publishDraft(page);
  for (const [key, [, now]] of Object.entries(files))
    assert.deepEqual(await fleet.value("c", key), latin1(now), key);

  await edit(page, "c", "binary");
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    button(page, "Download").click(),
  ]);
  assert.deepEqual(await readFile(await download.path()), Buffer.of(0, 13, 10, 255));
});

test("a draft is refused if someone has published meanwhile, and is kept", async (t) => {
  const fleet = await Fleet.start(t, []);
  const token = await fleet.token({ role: "publisher", name: "maria" });
  await fleet.publish("c", { mine: "1", shared: "1" });
  const page = await openDashboard(t, fleet);
  for (const key of ["mine", "shared"]) await (await edit(page, "c", key)).fill("draft");
  await review(page);
  await page.getByLabel("Note for the history").fill("My note");
  await button(page, "Publish…").click();
  await dialog(page).waitFor();
  await fleet.publish("c", { shared: "hers", theirs: "2" }, { token });
  await button(page, "Publish").click();
  await shows(dialog(page), /Someone has published meanwhile.*draft is kept/);
  await button(page, "Cancel").click();
  await shows(
    card(page, "Someone has published meanwhile"),
    /by maria[^]*replace theirs:\s+shared\s+Move/,
  );
  assert.equal(String(await fleet.value("c", "mine")), "1");
  assert.ok(await button(page, "Publish…").isDisabled());

  await button(page, "Move the draft onto version 2").click();
  await lists(page.locator("del"), ["-1", "-hers"]);
  await publishDraft(page);
  await shows(card(page, "Recent versions"), /v3[^]*My note/);
  const values = await Promise.all(
    ["mine", "shared", "theirs"].map((key) => fleet.value("c", key)),
  );
  assert.deepEqual(values.map(String), ["draft", "draft", "2"]);
});

test("a publish whose response is lost says so, and trying again makes no second version", async (t) => {
  const { page } = await dashboardWithDraft(t, { serviceWorkers: "block" });
  await review(page);
  await button(page, "Publish…").click();
  await loseResponse(page, "c/versions");
  await button(page, "Publish").click();
  await shows(dialog(page), /did not say whether this happened/);
  await button(page, "Publish").click();
  await lists(card(page, "Recent versions").locator(".name"), ["v2", "v1"]);
});

test("the policy is the default, and guards are named before they are overruled", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge().follow("c", () => {});
  await fleet.publish("c", { a: "1", b: "1", c: "1" });
  await fleet.statusBecomes("c", { acked: 1 });
  await fleet.call("PATCH", "channels/c/settings", {
    size_guard: 2,
    rollout_policy: { waves: ["50%", "100%"], bake: "1h" },
  });
  const page = await openDashboard(t, fleet);
  for (const key of ["a", "b"]) {
    await edit(page, "c", key);
    await button(page, "Delete").click();
  }
  await (await edit(page, "c", "c")).fill("much longer");
  await review(page);
  assert.ok(await page.getByLabel("By the channel's policy: 50% → 100%, bake 1h").isChecked());
  await page.getByLabel("skipping the policy").check();
  await button(page, "Publish…").click();
  await shows(dialog(page), /1 edge at once[^]*remove 2 of the channel's 3 keys\.[^]*size guard/);
  await button(page, "Publish anyway").click();
  await fleet.becomes("channels/c", { version: 2, keys: 1, rollout: null });
});

test("signing out takes the draft away", async (t) => {
  const { page } = await dashboardWithDraft(t);
  await button(page, "Sign out").click();
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
});

test("any two versions compare, with the change marked in a long line, and any file on request", async (t) => {
  const fleet = await Fleet.start(t, []);
  const json = (limit) =>
    JSON.stringify(
      Array.from({ length: 7000 }, (_, id) => ({ id, limit: id === 4000 ? limit : 5 })),
    );
  const long = (word) => `${"a line of a long file\n".repeat(20_000)}${word}\n`;
  await fleet.publish("c", { json: json(5), long: long("old"), ends: "a\nb\n" });
  await fleet.publish("c", { json: json(77) });
  await fleet.publish("c", { long: long("new"), ends: "a\r\nb\n" });
  const page = await openDashboard(t, fleet, { at: "channels/c/history" });
  await page.getByLabel("From version").fill("1");
  await page.getByLabel("to version", { exact: true }).fill("3");
  await button(page, "Compare").click();
  const diff = (key) => page.locator(`article[data-key="${key}"]`);
  await lists(diff("json").locator("mark"), ["5", "77"]);
  assert.ok((await diff("json").innerText()).length < 1500);
  await lists(diff("ends").locator("mark"), ["␍"]);
  await button(diff("long"), "Load and compare").click();
  await shows(diff("long"), /@@ line 19998 @@[^]*-old\s+\+new/);

  await page.visit("channels/c/diff?from=1&to=9");
  await shows(page.getByRole("main"), /does not hold both/);
});

test("a small file after many large ones has its text, in the dashboard and the CLI", async (t) => {
  const fleet = await Fleet.start(t, []);
  const large = Array.from({ length: 34 }, (_, n) => [`large-${n}`, "x".repeat(250 << 10)]);
  await fleet.publish("c", { ...Object.fromEntries(large), small: "ok" });
  const page = await openDashboard(t, fleet, { at: "channels/c/diff" });
  await link(page, "Next page").click();
  await shows(page.locator('article[data-key="small"]'), /\+ok/);
  assert.match(await fleet.cli("diff", "c"), /small \(2 B\)\n.*\n +\+ok/);
});

test("a draft hides a private key until asked, and does not skip a policy that was set later", async (t) => {
  const { fleet, page } = await dashboardWithChannel(t, { "tls.key": "none" });
  await (await edit(page, "c", "tls.key")).fill("-----BEGIN PRIVATE KEY-----\nabc");
  await review(page);
  await shows(card(page, "Changes"), /It holds a private key/);
  assert.equal(await page.locator("ins").count(), 0);
  await button(page, "Reveal and compare").click();
  await shows(card(page, "Changes"), /\+abc/);

  await fleet.call("PATCH", "channels/c/settings", { rollout_policy: { waves: ["50%", "100%"] } });
  await page.reload();
  assert.ok(await page.getByLabel("By the channel's policy").isChecked());
});
