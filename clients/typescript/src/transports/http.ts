/** Requests to a relay, bounded in time and size. */
import { authorize } from "#platform";
import { fromUtf8, join } from "../encoding.js";
import { DeltafanError } from "../error.js";
import { Watchdog } from "../timing.js";
import { asObject, parseError, parseMessage, type RelayMessage } from "../wire.js";
import type { Endpoint } from "./transport.js";

/** For responses that carry no update. */
const SHORT_BODY_LIMIT_BYTES = 64 * 1024;

export type Caller = Pick<Endpoint, "relay" | "token" | "identity" | "timeoutMs" | "signal">;

export type Query = Readonly<Record<string, string | number | boolean | undefined>>;

/** Checks a relay's base address, and ends it in a slash so that paths join below it. */
export function baseAddress(text: string): URL {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url?.protocol !== "http:" && url?.protocol !== "https:") {
    throw new TypeError("a relay's address starts with http:// or https://");
  }
  // `fetch` would refuse it too, in an error that repeats the password.
  if (url.username || url.password) {
    throw new TypeError("a relay's address cannot hold a user name or a password");
  }
  if (!url.pathname.endsWith("/")) url.pathname += "/";
  return url;
}

export function address(base: URL, path: string, query: Query = {}): URL {
  const url = new URL(path, base);
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined) url.searchParams.set(name, String(value));
  }
  return url;
}

/** Starts a request with the edge's token and identity. */
export function request(
  endpoint: Caller,
  path: string,
  query: Query,
  init: RequestInit,
): Promise<Response> {
  const url = address(endpoint.relay, path, { ...endpoint.identity, ...query });
  return fetch(url, { ...init, headers: authorize(url, endpoint.token.text) });
}

/** Posts `body`, and gives the text of a successful response. */
export function post(endpoint: Caller, path: string, body?: object): Promise<string> {
  return exchange(endpoint, path, { method: "POST", body: JSON.stringify(body) }, endpoint.signal);
}

/** Makes a short request, and gives the text of a successful response. */
export async function exchange(
  endpoint: Caller,
  path: string,
  init: RequestInit,
  signal: AbortSignal,
): Promise<string> {
  const watchdog = new Watchdog(signal);
  watchdog.allow(endpoint.timeoutMs);
  try {
    const response = await request(endpoint, path, {}, { ...init, signal: watchdog.signal });
    if (!response.ok) throw await refusal(response);
    return await readText(response, SHORT_BODY_LIMIT_BYTES);
  } finally {
    watchdog.stop();
  }
}

/** Whether a relay takes edges and has the center. The request needs no token. */
export async function isFresh(relay: URL, { signal, timeoutMs }: Endpoint): Promise<boolean> {
  const watchdog = new Watchdog(signal);
  watchdog.allow(timeoutMs);
  try {
    const response = await fetch(address(relay, "v1/keys"), { signal: watchdog.signal });
    return response.ok && !response.headers.has("deltafan-stale");
  } catch {
    return false;
  } finally {
    watchdog.stop();
  }
}

/** A body's bytes as they arrive. */
export async function* chunks(response: Response): AsyncGenerator<Uint8Array> {
  if (!response.body) return;
  const reader = response.body.getReader();
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) yield chunk.value;
}

export async function readText(...request: Parameters<typeof readBytes>): Promise<string> {
  return fromUtf8(await readBytes(...request));
}

/** The one message in a body, which is JSON or has a pack. */
export async function readMessage(
  ...[response, ...rest]: Parameters<typeof readBytes>
): Promise<RelayMessage | undefined> {
  const body = await readBytes(response, ...rest);
  const isPacked = response.headers.get("content-type") === "application/octet-stream";
  return parseMessage(isPacked ? body : fromUtf8(body));
}

async function readBytes(
  response: Response,
  limitBytes: number,
  onProgress?: () => void,
): Promise<Uint8Array> {
  const pieces: Uint8Array[] = [];
  let sizeBytes = 0;
  for await (const chunk of chunks(response)) {
    onProgress?.();
    pieces.push(chunk);
    if ((sizeBytes += chunk.length) > limitBytes) {
      throw new DeltafanError("too_large", `the relay's answer is over ${limitBytes} bytes`);
    }
  }
  return join(pieces);
}

/** The error in a 4xx or 5xx response, which may come from a proxy rather than from the relay. */
export async function refusal(response: Response, channel?: string): Promise<DeltafanError> {
  try {
    const body = asObject(JSON.parse(await readText(response, SHORT_BODY_LIMIT_BYTES)));
    return parseError(asObject(body.error), channel);
  } catch {
    return new DeltafanError("refused", `the server answered ${response.status}`, { channel });
  }
}
