// Drives the Chromium that is installed, and serves pages to it.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { after } from "node:test";
import { build } from "esbuild";
import { chromium } from "playwright-core";
import { defer, PATIENCE_MS, ROOT } from "./fleet.js";

let launching;
after(async () => (await launching)?.close());

function launch(...flags) {
  return chromium.launch({
    executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"]).toString().trim(),
    args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", ...flags],
  });
}

/**
 * A page with storage of its own. An uncaught error or a breach of its policy fails the test.
 * `trusts` is the fingerprint of a certificate to accept.
 */
export async function newPage(t, { trusts, ...options } = {}) {
  const browser = await (trusts
    ? launch(`--ignore-certificate-errors-spki-list=${trusts}`)
    : (launching ??= launch()));
  if (trusts) defer(t, () => browser.close());
  const context = await browser.newContext(options);
  context.setDefaultTimeout(PATIENCE_MS);
  const page = await context.newPage();
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => {
    if (/Content Security Policy|Trusted/.test(message.text())) faults.push(message.text());
  });
  defer(t, () => context.close());
  t.after(() => assert.deepEqual(faults, []));
  return page;
}

/** Opens an application's page, on an origin other than the relays', that runs `script`. */
export async function openApplication(t, script = "") {
  const server = createServer((request, response) => {
    const isScript = request.url === "/app.js";
    response.setHeader("content-type", isScript ? "text/javascript" : "text/html");
    response.end(isScript ? script : '<!doctype html><script type="module" src="app.js"></script>');
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  defer(t, () => server.close());
  const page = await newPage(t);
  await page.goto(`http://127.0.0.1:${server.address().port}/`);
  return page;
}

/** Opens a page that has the client, bundled, as `window.deltafan`. */
export async function openClient(t) {
  const contents = 'import * as all from "@deltafan/client"; window.deltafan = all;';
  const stdin = { contents, resolveDir: ROOT };
  const { outputFiles } = await build({ stdin, bundle: true, format: "esm", write: false });
  return openApplication(t, outputFiles[0].text);
}
