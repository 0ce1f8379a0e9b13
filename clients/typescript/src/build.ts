/** Makes an update's content from its changes, from what the edge holds, and from blobs. */
import { PartialBlob } from "./blobs/blob.js";
import { Content } from "./content.js";
import { Input } from "./pack/input.js";
import { readRecords, unpack, type PackedChange, type Unpacked } from "./pack/records.js";
import { tooLarge } from "./parts.js";
import type { BlobName, WireUpdate } from "./wire.js";

/** Yields blobs, and goes on once they are whole. It gives nothing if the digest is wrong. */
export type Build<Result = Content | undefined> = Generator<readonly PartialBlob[], Result, void>;

/** What need not be fetched. */
export interface Stock {
  readonly own: Content;
  readonly previous: Content;
  /** What earlier builds have begun, by hash. A build leaves only what it wants. */
  readonly blobs: Map<string, PartialBlob>;
}

export function heldWithDigest({ own, previous }: Stock, digest: string): Content | undefined {
  return [own, previous, Content.empty].find((content) => content.digest === digest);
}

/** `onOutline` gets the content before its blobs are fetched, with a stand-in for each. */
export function* build(
  update: WireUpdate,
  stock: Stock,
  limitBytes: number,
  onOutline?: (outline: Content) => void,
): Build {
  const held = update.packBlob && heldWithDigest(stock, update.digest);
  if (held) return held;

  const base = update.from === 0 ? Content.empty : stock.own;
  const changes = yield* changesOf(update, base, stock, limitBytes);
  // A delta's sizes may just be garbled. The snapshot that replaces it settles that.
  if (changes === "too-large" && update.from === 0) throw tooLarge(update.channel, limitBytes);
  if (typeof changes === "string") return undefined;
  const outline = base.apply(changes);
  if (outline.digest !== update.digest) return undefined;
  onOutline?.(outline);
  const named = changes.filter(({ blob }) => blob);
  return named.length > 0 ? outline.apply(yield* fill(update, named, stock)) : outline;
}

function* changesOf(
  update: WireUpdate,
  base: Content,
  { blobs }: Stock,
  limitBytes: number,
): Build<Unpacked> {
  const { channel, from, version, changes, pack, packBlob } = update;
  if (!packBlob) return pack ? unpack(pack, base, limitBytes) : changes;
  if (packBlob.sizeBytes > limitBytes) return "too-large";
  const records = begun(blobs, packBlob) ?? new PartialBlob(channel, packBlob, true);
  records.useSource({ versions: { since: from, version } });
  // Only the records can tell which of the values are still wanted.
  for (const { hash, isPack } of blobs.values()) if (isPack) blobs.delete(hash);
  blobs.set(records.hash, records);
  yield [records];
  return readRecords(new Input([records.bytes].values()), base, limitBytes);
}

/** Replaces each stand-in with its value. */
function* fill(update: WireUpdate, changes: PackedChange[], stock: Stock): Build<PackedChange[]> {
  const { own, previous, blobs } = stock;
  const sizes = new Set(changes.map(({ blob }) => blob?.sizeBytes));
  const values = new Map([...previous.valuesByHash(sizes), ...own.valuesByHash(sizes)]);
  const earlier = new Map(blobs);
  for (const hash of blobs.keys()) if (hash !== update.packBlob?.hash) blobs.delete(hash);
  for (const { key, blob: name } of changes) {
    if (!name || values.has(name.hash)) continue;
    const kept = begun(earlier, name);
    const blob = kept ?? new PartialBlob(update.channel, name, false);
    blob.useSource({ base: own.withHash(name.baseKey) ?? own.withHash(key) });
    if (!kept && name.block.length > 0) blob.add(name.block);
    blobs.set(name.hash, blob);
    values.set(name.hash, blob.bytes);
  }
  const missing = [...blobs.values()].filter(({ isWhole }) => !isWhole);
  if (missing.length > 0) yield missing;
  return changes.map(({ key, hash = "" }) => ({ key, hash, value: values.get(hash) ?? null }));
}

function begun(blobs: Stock["blobs"], { hash, sizeBytes }: BlobName): PartialBlob | undefined {
  const blob = blobs.get(hash);
  return blob?.bytes.length === sizeBytes ? blob : undefined;
}
