// The dashboard as it is deployed: over TLS, below a proxy's prefix, and on centers that take turns.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { test } from "node:test";
import {
  button,
  card,
  edit,
  figure,
  filesAreKept,
  link,
  lists,
  openDashboard,
  publishDraft,
  review,
  shows,
} from "./dashboard.js";
import { BIN_DIR, eventually, Fleet, Server, temporaryDirectory } from "./fleet.js";
import { makeCertificate, startNginx, startPostgres } from "./services.js";

test("over the center's own TLS, a value is edited, and a reload outlasts the center", async (t) => {
  const { cert, key, fingerprint } = await makeCertificate(t);
  const flags = [];
  const fleet = await Fleet.start(t, [], flags);
  await fleet.publish("c", { a: "1" });
  await fleet.center.stop();
  flags.push("--tls-cert", cert, "--tls-key", key);
  await fleet.center.start();
  const url = fleet.center.url.replace("http", "https");
  await eventually(() => fleet.cli("--url", url, "--ca-file", cert, "get", "c", "a"));

  const page = await openDashboard(t, fleet, { url, trusts: fingerprint });
  await (await edit(page, "c", "a")).fill("2");
  await review(page);
  await publishDraft(page);
  await filesAreKept(page);
  await fleet.center.stop();
  await page.reload();
  await shows(page.getByRole("status"), /not current/);
  await lists(card(page, "Recent versions").locator(".name"), ["v2", "v1"]);
});

test("below a prefix of nginx, everything stays below it, and no key is taken for another", async (t) => {
  const fleet = await Fleet.start(t);
  fleet.edge().follow("ops:waf", () => {});
  await fleet.publish("ops:waf", { "rules/50% ü?.conf": "1", "a/b": "plain", "a//b": "odd" });
  const proxy = await startNginx(
    t,
    `location / { return 418; }
     location /deltafan/ { proxy_pass ${fleet.center.url}/; proxy_http_version 1.1; client_max_body_size 0; }`,
  );
  const page = await openDashboard(t, fleet, { url: `${proxy}/deltafan` });
  const strays = [];
  page.on("response", (response) => response.status() === 418 && strays.push(response.url()));
  await edit(page, "ops:waf", "a//b");
  await shows(page.getByRole("alert"), /would be altered as part of an address/);
  const box = await edit(page, "ops:waf", "rules/50% ü?.conf");
  assert.equal(await box.inputValue(), "1");
  await box.fill("2");
  await review(page);
  await publishDraft(page);
  await shows(figure(page, "Ack rate"), /^100%$/);
  assert.equal(String(await fleet.value("ops:waf", "rules/50% ü?.conf")), "2");

  await filesAreKept(page);
  await fleet.center.stop();
  await page.reload();
  await shows(page.getByRole("status"), /proxy before the center answered 502.*not current/);
  await shows(figure(page, "Ack rate"), /^100%$/);
  assert.deepEqual(strays, []);
});

test("a standby's takeover costs neither the session nor the draft", async (t) => {
  const store = await startPostgres(t);
  const directory = await temporaryDirectory(t);
  const fleet = new Fleet();
  const keys = join(directory, "keys");
  const made = JSON.parse(
    execFileSync(join(BIN_DIR, "deltafan"), ["init", "--keys", keys, "--json"]),
  );
  const center = (name, lease) =>
    new Server(t, "deltafan-center", ({ http, quic }) => [
      ...["--data", join(directory, name), "--keys", keys, "--store", store],
      ...["--http", http, "--quic", quic, "--lease", lease],
    ]).start();
  const active = await center("first", "3s");
  fleet.center = active;
  await active.ready();
  fleet.adminToken = (await readFile(made.admin_token_file, "utf8")).trim();
  await fleet.publish("c", { a: "1" });
  const standby = await center("second", "30s");
  fleet.center = standby;
  await standby.ready();

  const page = await openDashboard(t, fleet);
  await (await edit(page, "c", "a")).fill("2");
  await link(page, "Overview").click();
  await card(page, "Recent versions").waitFor();
  // Frozen, the standby cannot take over before the page has been seen without a center.
  standby.signal("SIGSTOP");
  await active.stop();
  await shows(page.getByRole("status"), /not current/);
  await lists(card(page, "Recent versions").locator(".name"), ["v1"]);
  standby.signal("SIGCONT");
  await page.reload();
  await eventually(async () =>
    assert.match(await (await fetch(`${standby.url}/readyz`)).text(), /active/),
  );
  await link(page, "Draft").click();
  await lists(page.locator("del, ins"), ["-1", "+2"]);
  await publishDraft(page);
  assert.equal(String(await fleet.value("c", "a")), "2");
  await button(page, "Sign out").waitFor();
});
