// Opens the dashboard, and finds things on it as a person would.
import assert from "node:assert/strict";
import { newPage } from "./browser.js";
import { eventually, Fleet } from "./fleet.js";

/** Signs in, and goes to the address `at`. The page's `visit` goes to another. */
export async function openDashboard(
  t,
  fleet,
  { token = fleet.adminToken, url = fleet.center.url, at, ...options } = {},
) {
  const page = await newPage(t, options);
  page.visit = (address) => page.goto(`${url}/#/${address}`);
  await page.goto(`${url}/#token=${token}`);
  await page.getByRole("heading", { name: "Fleet" }).waitFor();
  if (at) await page.visit(at);
  return page;
}

/** A center without relays, whose channel `c` holds `values`, and its dashboard. */
export async function dashboardWithChannel(t, values, options) {
  const fleet = await Fleet.start(t, []);
  await fleet.publish("c", values);
  return { fleet, page: await openDashboard(t, fleet, options) };
}

/** As `dashboardWithChannel`, with a draft that changes the key `a` from 1 to 2. The editor is open. */
export async function dashboardWithDraft(t, options) {
  const { fleet, page } = await dashboardWithChannel(t, { a: "1" }, options);
  await (await edit(page, "c", "a")).fill("2");
  return { fleet, page };
}

export const card = (page, name) => page.getByRole("region", { name, exact: true });
export const button = (page, name) => page.getByRole("button", { name, exact: true });
export const link = (page, name) => page.getByRole("link", { name, exact: true });
export const dialog = (page) => page.getByRole("dialog");
export const review = (page) => link(page, "Review and publish").click();
export const figure = (page, label) => page.locator(`.figures [data-key="${label}"] .value`);
export const shows = (locator, pattern) =>
  eventually(async () => assert.match(await locator.innerText({ timeout: 2000 }), pattern));
export const lists = (locator, texts) =>
  eventually(async () => assert.deepEqual(await locator.allInnerTexts(), texts));

/** A canary and two other edges, with version 2 baking on the canary. */
export async function fleetInRollout(t) {
  const fleet = await Fleet.start(t);
  const edges = ["canary", "early", "late"].map((env) =>
    fleet.edge({ id: env, labels: { env } }).follow("waf", () => {}),
  );
  await fleet.publish("waf", { rule: "old secret" });
  await fleet.statusBecomes("waf", { acked: 3 });
  const rollout = { waves: ["env=canary", "env=early", "100%"], bake: "1h" };
  await fleet.publish("waf", { rule: "new secret" }, { rollout });
  return { fleet, rules: () => edges.map(({ content }) => content.text("rule").split(" ")[0]) };
}

/** Opens the editor on a key, and gives its box. */
export async function edit(page, channel, key) {
  await page.visit(`channels/${channel}/keys?key=${encodeURIComponent(key)}`);
  await page.getByRole("heading", { name: `Keys / ${key}`, exact: true }).waitFor();
  return page.getByLabel("Value", { exact: true });
}

/** Publishes from the page of a draft, and waits for the channel's overview. */
export async function publishDraft(page) {
  await button(page, "Publish…").click();
  await dialog(page)
    .getByRole("button", { name: /^Publish/ })
    .click();
  await card(page, "Recent versions").waitFor();
}

/** The next call to `path` reaches the center, but its response never reaches the page. */
export function loseResponse(page, path) {
  return page.route(`**/${path}`, (route) => route.fetch().then(() => route.abort()), { times: 1 });
}

/** Waits until a reload would not need the center. */
export function filesAreKept(page) {
  return eventually(async () => {
    const isKept = await page.evaluate(async () => {
      const worker = (await navigator.serviceWorker.getRegistration())?.active;
      return worker?.state === "activated" && (await caches.match("./")) !== undefined;
    });
    assert.ok(isKept);
  });
}
