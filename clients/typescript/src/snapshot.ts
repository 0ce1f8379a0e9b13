import { revalidate } from "#platform";
import { Content } from "./content.js";
import { DeltafanError } from "./error.js";
import { stepFor } from "./rule.js";
import { checkSignature, importUpdateKey } from "./signature.js";
import { Watchdog } from "./timing.js";
import { address, baseAddress, readText, refusal } from "./transports/http.js";
import { checkName, parseMessage } from "./wire.js";

/** A verified version of a public channel. */
export interface Snapshot {
  readonly version: number;
  readonly content: Content;
  readonly etag: string | undefined;
}

export interface SnapshotOptions {
  /** The base address of a relay, or of the CDN in front of it. */
  readonly url: string;
  readonly channel: string;
  /** The center's public keys, as `GET /v1/keys` lists them. Ship them with the application. */
  readonly keys: readonly string[];
  /** The last result. It is returned again unless the server has something newer. */
  readonly previous?: Snapshot;
  /** How long the server may stay silent. 10 s by default. */
  readonly timeoutMs?: number;
  /** 256 MiB by default. */
  readonly maxUpdateBytes?: number;
  readonly signal?: AbortSignal;
}

/** Reads a public channel with no token, and checks its digest and signature. */
export async function readSnapshot(options: SnapshotOptions): Promise<Snapshot> {
  const { channel, previous, timeoutMs = 10_000, maxUpdateBytes = 256 * 1024 * 1024 } = options;
  checkName("channel name", channel);
  const url = address(baseAddress(options.url), `v1/channels/${channel}/snapshot`);
  const keys = await Promise.all(options.keys.map(importUpdateKey));

  const watchdog = new Watchdog(options.signal);
  const feed = (): void => {
    watchdog.allow(timeoutMs);
  };
  try {
    feed();
    const conditional = previous?.etag ? revalidate(previous.etag) : {};
    const response = await fetch(url, { ...conditional, signal: watchdog.signal });
    if (response.status === 304 && previous) return previous;
    if (!response.ok) throw await refusal(response, channel);

    const update = parseMessage(await readText(response, maxUpdateBytes, feed));
    const isWhole = update?.type === "update" && stepFor(0, update) === "take";
    const content = Content.empty.apply(isWhole ? update.changes : []);
    if (!isWhole || content.digest !== update.digest) {
      throw new DeltafanError("bad_digest", "this is not a whole, intact snapshot", { channel });
    }
    await checkSignature(keys, channel, update);
    const { version } = update;
    // A cache may still hold an old version, validly signed.
    if (previous && version <= previous.version) return previous;
    return { version, content, etag: response.headers.get("etag") ?? undefined };
  } catch (cause) {
    options.signal?.throwIfAborted();
    throw DeltafanError.from(cause, "disconnected", channel);
  } finally {
    watchdog.stop();
  }
}
