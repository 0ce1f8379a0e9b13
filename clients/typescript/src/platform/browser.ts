/** What differs in a browser: it sets no header on a WebSocket, and has an HTTP cache of its own. */

/** The part of a WebSocket that browsers and the `ws` package share. */
export interface Socket {
  binaryType: string;
  onopen: (() => void) | null;
  onmessage: ((event: { data: string | ArrayBuffer }) => void) | null;
  onerror: ((event: { message?: string }) => void) | null;
  onclose: ((event: { code: number; reason: string }) => void) | null;
  send(text: string): void;
  close(): void;
}

/** How long a message can be on its way unseen: a page gets only whole ones. 256 KiB at 4 KiB/s. */
export const UNSEEN_MS = 64_000;

/** Puts the token in the address, which also spares every request a CORS preflight. */
export function authorize(url: URL, token: string): Record<string, string> {
  url.searchParams.set("token", token);
  return {};
}

export interface SocketListener {
  onBytes(): void;
  /** A page never sees the response that refuses a handshake. */
  onRefused(response: Response): void;
}

export const openSocket: (url: URL, token: string, listener: SocketListener) => Socket = (
  url,
  token,
) => {
  authorize(url, token);
  return new WebSocket(url) as Socket;
};

/** The browser's cache sends `If-None-Match` by itself. */
export const revalidate: (etag: string) => RequestInit = () => ({ cache: "no-cache" });
