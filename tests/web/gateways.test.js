import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { newPage } from "./browser.js";
import { eventually, Fleet } from "./fleet.js";

test("the dashboard says that a Nacos client has received a version, not applied it", async (t) => {
  const channel = "nacos.public.DEFAULT_GROUP";
  const fleet = await Fleet.start(t, []);
  const relay = await fleet.addRelay("eu", "--nacos", "127.0.0.1:0");
  await fleet.publish(channel, { a: "1" });
  const md5 = createHash("md5").update("1").digest("hex");
  const poll = async () => {
    const response = await fetch(`http://${relay.addresses.nacos}/nacos/v1/cs/configs/listener`, {
      method: "POST",
      body: new URLSearchParams({
        password: fleet.edgeToken,
        "Listening-Configs": `a\x02DEFAULT_GROUP\x02${md5}\x01`,
      }),
    });
    assert.equal(await response.text(), "");
  };
  const page = await newPage(t);
  const shows = (pattern) =>
    eventually(async () => {
      await poll();
      assert.match(await page.locator("body").innerText(), pattern);
    });

  await page.goto(`${fleet.center.url}/#token=${fleet.adminToken}`);
  await page.getByRole("heading", { name: "Fleet" }).waitFor();
  await page.goto(`${fleet.center.url}/#/channels/${channel}`);
  await shows(/1 only received it/);
  await page.goto(`${fleet.center.url}/#/edges`);
  await shows(/1 received/);
});
