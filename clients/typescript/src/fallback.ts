/** Fetches the version that an edge starts with in place of one that it has rejected. */
import type { PartialBlob } from "./blobs/blob.js";
import { fetchBlobs } from "./blobs/fetch.js";
import { build } from "./build.js";
import { Content } from "./content.js";
import { DeltafanError } from "./error.js";
import { stepFor, type Held } from "./rule.js";
import { checkDeletion, checkSignature, importUpdateKey } from "./signature.js";
import { Watchdog } from "./timing.js";
import { readMessage, refusal, request } from "./transports/http.js";
import type { Endpoint } from "./transports/transport.js";

interface Source {
  readonly endpoint: Endpoint;
  readonly channel: string;
  readonly blobs: Map<string, PartialBlob>;
  readonly signal: AbortSignal;
}

/** It passes the same checks as any update, and leaves the subscription where it is. */
export async function fetchFallback(source: Source, rejected: Held): Promise<Held> {
  const { channel, blobs } = source;
  // With the edge's id, a request on the side could be taken for its subscription.
  const endpoint = { ...source.endpoint, identity: {} };
  const watchdog = new Watchdog(source.signal);
  const { signal } = watchdog;
  const feed = (): void => {
    watchdog.allow(endpoint.timeoutMs);
  };
  const downloading = new Watchdog(source.signal);
  try {
    feed();
    const query = { version: rejected.version, packs: true };
    const response = await request(endpoint, `v1/channels/${channel}/fallback`, query, { signal });
    if (!response.ok) throw await refusal(response, channel);
    const update = await readMessage(response, endpoint.maxUpdateBytes, feed);
    const isSnapshot = update?.type === "update" && stepFor(0, update) === "take";
    if (!isSnapshot || update.version >= rejected.version || update.deleted) {
      const message = `the fallback for ${channel} is no snapshot of an earlier version`;
      throw new DeltafanError("bad_message", message, { channel });
    }
    const key = await importUpdateKey(endpoint.token.updateKey);
    await checkSignature([key], channel, update);
    await checkDeletion(key, channel, update);

    // The values that the rejected version shares with it need not be fetched.
    const stock = { own: Content.empty, previous: rejected.content, blobs };
    const building = build({ ...update, channel }, stock, endpoint.maxUpdateBytes);
    const download = { endpoint, channel, signal: downloading.signal, onProgress: () => undefined };
    let step = building.next();
    for (; !step.done; step = building.next()) await fetchBlobs(download, step.value);
    if (!step.value) {
      const message = `the fallback for ${channel} does not match its digest`;
      throw new DeltafanError("bad_digest", message, { channel });
    }
    const { version, digest, sig } = update;
    return { version, digest, sig, deleted: false, content: step.value };
  } finally {
    watchdog.stop();
    downloading.stop();
  }
}
