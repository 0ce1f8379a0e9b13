/** What differs in a browser: it sets no header on a WebSocket, and has an HTTP cache of its own. */

/** The part of a WebSocket that browsers and the `ws` package share. */
export interface Socket {
  onopen: (() => void) | null;
  onmessage: ((event: { data: unknown }) => void) | null;
  onerror: ((event: { message?: string }) => void) | null;
  onclose: ((event: { code: number; reason: string }) => void) | null;
  send(text: string): void;
  close(): void;
}

/** Puts the token in the address, which also spares every request a CORS preflight. */
export function authorize(url: URL, token: string): Record<string, string> {
  url.searchParams.set("token", token);
  return {};
}

export function openSocket(url: URL, token: string): Socket {
  authorize(url, token);
  return new WebSocket(url) as Socket;
}

/** The browser's cache sends `If-None-Match` by itself. */
export const revalidate: (etag: string) => RequestInit = () => ({ cache: "no-cache" });
