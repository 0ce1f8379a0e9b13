// Bun as a peer: its built-in publish fans an update out, and each answer is counted without being parsed.
import type { Server, ServerWebSocket } from "bun";

let acks: number = 0;

Bun.serve({
  hostname: "127.0.0.1",
  port: Number(Bun.argv[2]),
  async fetch(request: Request, server: Server): Promise<Response | undefined> {
    if (request.method === "POST") {
      server.publish("updates", await request.text());
      return new Response(null, { status: 204 });
    }
    return server.upgrade(request) ? undefined : new Response(String(acks));
  },
  websocket: {
    perMessageDeflate: false,
    idleTimeout: 0,
    sendPings: false,
    open(socket: ServerWebSocket): void {
      socket.subscribe("updates");
    },
    message(): void {
      acks += 1;
    },
  },
});
