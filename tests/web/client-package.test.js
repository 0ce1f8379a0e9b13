import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";
import { Fleet, ROOT, temporaryDirectory } from "./fleet.js";

const APPLICATION = `
import { Edge, type TransportName, type Update } from "@deltafan/client";

declare const process: { argv: [string, string, string, string] };
const [, , relay, token] = process.argv;
const transports: TransportName[] = ["websocket", "sse", "pull"];

for (const transport of transports) {
  const edge = new Edge({ relays: [relay], token, id: transport, transports: [transport] });
  const update = await new Promise<Update>((resolve) => edge.follow("c", resolve));
  console.log(transport, update.content.text("greeting"));
  await edge.close();
}
`;

test("the packed client installs, type-checks, follows a channel and lets Node exit", async (t) => {
  const project = await temporaryDirectory(t);
  const run = async (program, ...flags) => {
    const { stdout } = await promisify(execFile)(program, flags, { cwd: project, timeout: 60_000 });
    return stdout;
  };
  await writeFile(join(project, "package.json"), '{"type":"module"}');
  await writeFile(join(project, "app.ts"), APPLICATION);
  // Other tests are reading dist/, which packing would otherwise rebuild.
  const packed = await run("npm", "pack", "--ignore-scripts", join(ROOT, "clients/typescript"));
  await run("npm", "install", "--prefer-offline", "--no-audit", "--no-fund", `./${packed.trim()}`);
  await run(join(ROOT, "node_modules/.bin/tsc"), "--strict", "--module", "nodenext", "app.ts");

  const fleet = await Fleet.start(t);
  await fleet.publish("c", { greeting: "hello" });
  const printed = await run(process.execPath, "app.js", fleet.relays[0].url, fleet.edgeToken);
  assert.equal(printed, "websocket hello\nsse hello\npull hello\n");
  await fleet.statusBecomes("c", { acked: 3 });

  const { version } = JSON.parse(await readFile(join(ROOT, "clients/typescript/package.json")));
  const { edges } = await fleet.get("channels/c/edges");
  assert.deepEqual(
    new Set(edges.map(({ release }) => release)),
    new Set([`typescript/${version}`]),
  );
});
