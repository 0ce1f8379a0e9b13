// Packs from the real center and relay.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { build } from "esbuild";
import { openApplication } from "../../../tests/web/browser.js";
import { Fleet, ROOT } from "../../../tests/web/fleet.js";

/** About 1 MB that compresses to several parts, and to more than one kind of block. */
const RULES = Array.from(
  { length: 14_000 },
  (_, n) => `deny ${createHash("sha256").update(`${n}`).digest("hex")};\n`,
).join("");

/** `follow` starts an edge, which acks only content that has the signed digest. */
async function assertCheapEdit(t, follow) {
  const fleet = await Fleet.start(t);
  await fleet.publish("c", { rules: RULES });
  await follow(fleet);
  await fleet.statusBecomes("c", { acked: 1 });
  const before = await fleet.sentBytes(RULES.length / 3);
  assert.ok(before < RULES.length * 0.75, `the snapshot took ${before} bytes`);

  await fleet.publish("c", { rules: `${RULES.slice(0, 500_000)}edit${RULES.slice(500_100)}` });
  await fleet.statusBecomes("c", { version: 2, acked: 1 });
  // More than a heartbeat, so that the update itself has been counted.
  const cost = (await fleet.sentBytes(before + 200)) - before;
  t.diagnostic(`the edit took ${cost} bytes`);
  assert.ok(cost < 2048);
}

for (const transport of ["websocket", "sse", "pull"]) {
  test(`an edit of a large value costs under 2 KiB over ${transport}`, (t) =>
    assertCheapEdit(t, (fleet) => {
      fleet.edge({ transports: [transport], heartbeatMs: 60_000 }).follow("c", () => {});
    }));
}

test("an edit of a large value costs a page under 2 KiB", (t) =>
  assertCheapEdit(t, async ({ relays: [relay], edgeToken: token }) => {
    const options = { relays: [relay.url], token, id: "tab", transports: ["websocket"] };
    const contents = `import { Edge } from "@deltafan/client";
      new Edge(${JSON.stringify(options)}).follow("c", () => {});`;
    const stdin = { contents, resolveDir: ROOT };
    const { outputFiles } = await build({ stdin, bundle: true, format: "esm", write: false });
    await openApplication(t, outputFiles[0].text);
  }));
