// First content, enrolment and refusals, against the real servers.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { describe, test } from "node:test";
import { eventually, Fleet, memoryStorage } from "./fleet.js";

const refusalBecomes = (fleet, id, code) =>
  eventually(async () => assert.equal((await fleet.get(`edges/${id}`)).refusal?.code, code));

for (const transport of ["websocket", "sse", "pull"]) {
  const transports = [transport];

  describe(`over ${transport}`, { concurrency: 2 }, () => {
    test("a new edge starts with the last accepted version, large values and all", async (t) => {
      const fleet = await Fleet.start(t);
      const handler = ({ content }) => assert.notEqual(content.text("rule"), "bad");
      const values = { rule: "good", shared: randomBytes(100_000), large: randomBytes(700_000) };
      // So many small values make the pack a blob too.
      for (let key = 0; key < 10; key++) values[key] = randomBytes(40_000);
      fleet.edge({ id: "old" }).follow("c", handler);
      await fleet.publish("c", values);
      await fleet.statusBecomes("c", { acked: 1 });
      await fleet.publish("c", { rule: "bad", large: randomBytes(700_000) });
      await fleet.statusBecomes("c", { version: 2, failed: 1 });

      const following = fleet.edge({ transports }).follow("c", handler);
      await eventually(() => assert.equal(following.version, 1));
      for (const [key, value] of Object.entries(values)) {
        assert.ok(Buffer.from(value).equals(following.content.get(key)), key);
      }
      await fleet.statusBecomes("c", { version: 2, failed: 2, acked: 0 });
      await fleet.becomes("channels/c/status?version=1", { acked: 2 });
      await fleet.publish("c", { rule: "mended" });
      await fleet.statusBecomes("c", { version: 3, acked: 2 });
    });

    test("an edge that starts before its service ends up acked", async (t) => {
      const fleet = await Fleet.start(t);
      await fleet.publish("c", { a: "1" });
      let isUp = false;
      fleet.edge({ transports }).follow("c", () => assert.ok(isUp));
      await fleet.statusBecomes("c", { failed: 1 });
      isUp = true;
      await fleet.statusBecomes("c", { version: 1, acked: 1, failed: 0 });
    });

    test("an edge that was revoked while it was off shows as refused, and is let back in", async (t) => {
      const fleet = await Fleet.start(t);
      const request = { role: "edge", edge: "edge-1", channels: ["c"] };
      const { token, id } = await fleet.call("POST", "tokens", request);
      const options = { token, transports, storage: memoryStorage() };
      await fleet.publish("c", { a: "1" });
      const first = fleet.edge(options);
      first.follow("c", () => {});
      await fleet.statusBecomes("c", { acked: 1 });
      await first.close();
      await fleet.cli("token", "revoke", "--edge", "edge-1");
      const url = `${fleet.relays[0].url}/v1/channels/c/updates?since=0&token=${token}`;
      await eventually(async () => assert.equal((await fetch(url)).status, 401));

      const second = fleet.edge(options);
      second.follow("c", () => {});
      await refusalBecomes(fleet, "edge-1", "token_revoked");
      await eventually(() => assert.equal(second.errors[0], "token_revoked"));
      await fleet.cli("edges", "readmit", "edge-1", "--holding", id);
      await fleet.publish("c", { a: "2" });
      await fleet.statusBecomes("c", { version: 2, acked: 1 });
    });
  });
}

test("a device enrols, keeps its id from a second one, and follows its site when that changes", async (t) => {
  const fleet = await Fleet.start(t);
  const channels = ["shared", "site.{label.site}"];
  const token = await fleet.token({ role: "enroll", channels, labels: { site: "oslo" } });
  for (const site of ["oslo", "bergen"]) await fleet.publish(`site.${site}`, { site });
  let site;
  const edge = fleet.edge({
    token,
    storage: memoryStorage(),
    async onLabels(labels) {
      await site?.stop();
      site = edge.follow(`site.${labels.site}`, () => {});
    },
  });
  edge.follow("shared", () => {});
  await fleet.statusBecomes("site.oslo", { acked: 1 });

  const twin = fleet.edge({ token, storage: memoryStorage() });
  twin.follow("shared", () => {});
  await eventually(() => assert.equal(twin.errors[0], "already_enrolled"));
  await fleet.cli("edges", "label", "edge-1", "site=bergen");
  await fleet.statusBecomes("site.bergen", { acked: 1 });
  assert.deepEqual([site.content.text("site"), twin.routes], ["bergen", []]);
});

test("an edge whose clock reads 1970 renews its token", async (t) => {
  const fleet = await Fleet.start(t);
  const token = await fleet.token({ role: "edge", channels: ["c"], ttl: "1h" });
  t.mock.method(Date, "now", () => Math.floor(performance.now()));
  const renewed = [];
  const edge = fleet.edge({ token, onToken: (text) => renewed.push(text) });
  edge.follow("c", () => {});
  await eventually(() => assert.equal(edge.routes.length, 2));
  await fleet.publish("c", { a: "1" });
  await fleet.statusBecomes("c", { acked: 1 });
  assert.equal(renewed.length, 1);
});
