/** Fetches blobs over HTTP, beside whichever transport carries the updates. */
import { join } from "../encoding.js";
import { DeltafanError, describe } from "../error.js";
import { Backoff, sleep, Watchdog } from "../timing.js";
import { chunks, refusal, request } from "../transports/http.js";
import type { Endpoint } from "../transports/transport.js";
import { BLOCK_LIMIT_BYTES, type PartialBlob } from "./blob.js";

const BLOBS_AT_ONCE = 4;
/** With the pauses between them, these take 4 to 8 s. */
const FRUITLESS_TRIES = 6;
const FIRST_PAUSE_MS = 250;

interface Source {
  readonly endpoint: Endpoint;
  readonly channel: string;
  readonly signal: AbortSignal;
  readonly onProgress: () => void;
}

/** Makes each blob whole. Throws `no_blob`, `stalled` or `bad_digest`, or when `signal` aborts. */
export async function fetchBlobs(source: Source, blobs: readonly PartialBlob[]): Promise<void> {
  const queue = blobs.values();
  const work = async (): Promise<void> => {
    for (const blob of queue) await fetchBlob(source, blob);
  };
  await Promise.all(Array.from({ length: BLOBS_AT_ONCE }, work));
}

async function fetchBlob(source: Source, blob: PartialBlob): Promise<void> {
  const { channel, signal } = source;
  const backoff = new Backoff(FIRST_PAUSE_MS, Infinity);
  for (let tries = 0; !blob.isWhole;) {
    signal.throwIfAborted();
    const offset = blob.filled;
    const { block, failure = "the block is of no use" } = await fetchBlock(source, blob);
    if (failure instanceof DeltafanError && failure.code === "no_blob") throw failure;
    // A request that was given up may have added its bytes meanwhile.
    if (blob.filled === offset) blob.add(block);
    if (blob.filled !== offset) {
      source.onProgress();
      tries = 0;
      backoff.reset();
    } else if (++tries < FRUITLESS_TRIES) {
      await sleep(backoff.nextMs(), signal);
    } else {
      const message = `a download for ${channel} makes no progress: ${describe(failure)}`;
      throw new DeltafanError("stalled", message, { channel, cause: failure });
    }
  }
}

/** Gives as much of the next block as came. */
async function fetchBlock(
  { endpoint, channel, signal }: Source,
  { hash, query }: PartialBlob,
): Promise<{ block: Uint8Array; failure?: unknown }> {
  const pieces: Uint8Array[] = [];
  const watchdog = new Watchdog(signal);
  try {
    watchdog.allow(endpoint.timeoutMs);
    const path = `v1/channels/${channel}/blobs/${hash}`;
    const response = await request(endpoint, path, query, { signal: watchdog.signal });
    watchdog.allow(endpoint.timeoutMs);
    if (!response.ok) throw await refusal(response, channel);
    let sizeBytes = 0;
    for await (const chunk of chunks(response)) {
      watchdog.allow(endpoint.timeoutMs);
      pieces.push(chunk);
      if ((sizeBytes += chunk.length) > BLOCK_LIMIT_BYTES) break;
    }
    return { block: join(pieces) };
  } catch (failure) {
    return { block: join(pieces), failure };
  } finally {
    watchdog.stop();
  }
}
