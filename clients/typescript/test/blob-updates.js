// Updates that name blobs, and the responses that serve them.
import { binary, blobRecord, frame, insert, sha256 } from "./packs.js";
import { update } from "./scripted-relay.js";

export const VALUE = "a value that stands for a large one";

/** A packed update that leads to `content`. By default each key is a blob. */
export function withBlobs(from, version, content, records) {
  records ??= Object.entries(content).map(([key, value]) => blobRecord(key, value));
  return binary(update(from, version, content), frame([records.flat()]));
}

/** An update whose `records` are a blob themselves. */
export function withPackBlob(from, version, content, records) {
  const pack_blob = { sha256: sha256(Buffer.from(records)), bytes: records.length };
  return { ...update(from, version, content), changes: undefined, pack_blob };
}

export const TWO = withBlobs(1, 2, { a: VALUE });
export const probe = (version, content) => update(version, version, content, []);
export const RECEIVING = { type: "receiving", channel: "c" };

/** Answers a request with the rest of `value`. */
export function serve({ query, response }, value = VALUE) {
  response.end(frame([insert(value.slice(Number(query.offset)))]));
}

export function refuse({ response }, status, code) {
  response.writeHead(status).end(JSON.stringify({ error: { code, message: code } }));
}
