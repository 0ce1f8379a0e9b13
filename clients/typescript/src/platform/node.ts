/** What differs in Node: version 20 has no WebSocket, and `fetch` has no cache. */
import { Readable } from "node:stream";
import { WebSocket } from "ws";
import type { Socket, SocketListener } from "./browser.js";

/** Relays split updates into messages of at most 256 KiB. */
const MESSAGE_LIMIT_BYTES = 1024 * 1024;
/** A silent relay never answers a close frame, and `ws` would keep the process alive for 30 s. */
const CLOSE_TIMEOUT_MS = 1000;

/** No message is on its way unseen, since the socket shows each byte. */
export const UNSEEN_MS = 0;

/** Puts the token in a header, where proxies do not log it. */
export function authorize(_url: URL, token: string): Record<string, string> {
  return { authorization: `Bearer ${token}` };
}

export function openSocket(url: URL, token: string, listener: SocketListener): Socket {
  const options = {
    headers: authorize(url, token),
    maxPayload: MESSAGE_LIMIT_BYTES,
    closeTimeout: CLOSE_TIMEOUT_MS,
  };
  const socket = new WebSocket(url, options);
  socket.once("upgrade", (response) => {
    // A listener added before `ws` has its own would take the first bytes from it.
    socket.once("open", () => response.socket.on("data", () => listener.onBytes()));
  });
  socket.once("unexpected-response", (_request, response) => {
    const { statusCode = 0 } = response;
    const status = statusCode >= 400 && statusCode <= 599 ? statusCode : undefined;
    if (!status) socket.terminate();
    else listener.onRefused(new Response(Readable.toWeb(response) as ReadableStream, { status }));
  });
  return socket as Socket;
}

export function revalidate(etag: string): RequestInit {
  return { headers: { "if-none-match": etag } };
}
