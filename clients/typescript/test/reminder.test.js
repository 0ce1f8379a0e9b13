import assert from "node:assert/strict";
import { test } from "node:test";
import { Content } from "../dist/content.js";
import { Downloads } from "../dist/blobs/downloads.js";
import { Subscription } from "../dist/subscription.js";

test("a nack is repeated after 1, 2, 4 and 8 minutes", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout"] });
  const copy = {
    loadContent: async () => ({ version: 1, content: Content.empty }),
    loadRejected: async () => undefined,
    saveRejected: async () => {},
  };
  const handler = () => assert.fail("it no longer works");
  const sentAt = [];
  let minute = 0;
  await new Promise((onError) => {
    const subscription = new Subscription({
      downloads: new Downloads({}),
      channel: "c",
      handler,
      copy,
      onError,
    });
    const send = ({ type }) => sentAt.push(`${type} ${minute}`);
    subscription.receiver.upstream = { send, tookUpdate() {} };
  });
  for (minute = 1; minute < 16; minute++) t.mock.timers.tick(60_000);
  assert.deepEqual(sentAt, ["nack 0", "nack 1", "nack 2", "nack 4", "nack 8"]);
});
