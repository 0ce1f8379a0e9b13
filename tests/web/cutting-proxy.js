// A link to a relay that shows what crosses it, and breaks when a test wants it to.
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { defer } from "./fleet.js";

/** It ends each connection once that has brought `cutBytes` from the relay. */
export async function cuttingProxy(t, relay, cutBytes = Infinity) {
  const { hostname, port } = new URL(relay.url);
  const proxy = {
    /** The query of each request for a block. */
    blocks: [],
    /** A block at this offset or later gets no answer. */
    stallsAt: Infinity,
  };
  const sockets = new Set();
  const server = createServer((near) => {
    const far = connect(port, hostname);
    sockets.add(near);
    near.on("error", () => {}).on("close", () => far.destroy());
    far.on("error", () => {}).on("close", () => near.end());
    near.on("data", (chunk) => {
      const [, query] = /^GET \S+\/blobs\/\w+\?(\S+)/.exec(chunk.toString("latin1")) ?? [];
      const block = query && Object.fromEntries(new URLSearchParams(query));
      if (block) proxy.blocks.push(block);
      if (!block || block.offset < proxy.stallsAt) far.write(chunk);
    });
    let leftBytes = cutBytes;
    far.on("data", (chunk) => {
      const passed = chunk.subarray(0, leftBytes);
      near.write(passed);
      if ((leftBytes -= passed.length) === 0) far.destroy();
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  defer(t, () => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return Object.assign(proxy, { url: `http://127.0.0.1:${server.address().port}` });
}
