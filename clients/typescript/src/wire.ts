/** The edge protocol's messages. Nothing from a relay is trusted before it is parsed here. */
import type { Change } from "./content.js";
import { fromBase64, fromUtf8, toUtf8 } from "./encoding.js";
import { DeltafanError, describe } from "./error.js";

const LINE_FEED = 0x0a;

/** A position and the center's signature over it. */
export interface SignedPosition {
  readonly version: number;
  readonly digest: string;
  readonly sig: string;
}

/** Stands for bytes that are fetched apart. */
export interface BlobName {
  /** Their SHA-256, in hex. */
  readonly hash: string;
  readonly sizeBytes: number;
}

/** A whole update: the net difference between two versions. */
export interface WireUpdate extends SignedPosition {
  readonly channel: string;
  readonly from: number;
  readonly deleted: boolean;
  /** The center's signature of `deleted`. Only a version without keys has one. */
  readonly emptySig: string | undefined;
  readonly changes: readonly Change[];
  /** In place of `changes`: a pack, or in a part a stretch of one. */
  readonly pack: Uint8Array | undefined;
  /** In place of `changes`: records that are too large for a pack. */
  readonly packBlob: BlobName | undefined;
}

/** An update, or one part of a large one. */
export interface Part extends WireUpdate {
  readonly type: "update";
  readonly more: boolean;
  readonly changes: readonly (Change & { readonly append: boolean })[];
}

export type RelayMessage =
  | Part
  | { readonly type: "current"; readonly channel: string }
  | { readonly type: "audit"; readonly channel: string; readonly id: unknown }
  | { readonly type: "error"; readonly channel?: string; readonly error: DeltafanError };

/** Where a subscription starts. */
export interface Resume extends Partial<SignedPosition> {
  readonly version: number;
  readonly snapshot?: true;
}

/** For a result, a reason or an output. */
export const ANSWER_LIMIT_BYTES = 1024;

export const OUTCOMES = ["ran", "failed", "expired", "cancelled", "unknown"] as const;
export type Outcome = (typeof OUTCOMES)[number];

/** What became of the messages from `first` to `last`. */
export interface Span {
  readonly first: number;
  readonly last: number;
  readonly outcome: Outcome;
  readonly output?: string;
}

/** Every message up to `cursor` ran, unless a span says otherwise. */
export interface Results {
  readonly cursor: number;
  readonly spans: readonly Span[];
}

export type Answer =
  | {
      readonly type: "ack";
      readonly version: number;
      readonly digest: string;
      readonly result?: string;
      readonly results?: Results;
    }
  | { readonly type: "nack"; readonly version: number; readonly reason: string };

interface Report {
  readonly type: "report";
  readonly id: unknown;
  readonly version: number;
  readonly digest: string;
}

/** Whatever an edge says about a channel that it follows. */
export type Reply =
  | Answer
  | Report
  | { readonly type: "results"; readonly version: number; readonly results: Results }
  | { readonly type: "receiving" };

/** Parses one text or binary message. Types that this client does not know give `undefined`. */
export function parseMessage(data: string | Uint8Array): RelayMessage | undefined {
  try {
    const { json, tail } = split(data);
    const fields = asObject(JSON.parse(json));
    switch (fields.type) {
      case "update":
        return parsePart(fields, tail);
      case "current":
        return { type: "current", channel: asString(fields.channel) };
      case "audit":
        return { type: "audit", channel: asString(fields.channel), id: fields.id };
      case "error": {
        const channel = typeof fields.channel === "string" ? fields.channel : undefined;
        return { type: "error", channel, error: parseError(fields, channel) };
      }
      default:
        return undefined;
    }
  } catch (cause) {
    throw new DeltafanError(
      "bad_message",
      `the relay sent a malformed message: ${describe(cause)}`,
    );
  }
}

export function parseError(fields: Record<string, unknown>, channel?: string): DeltafanError {
  return new DeltafanError(asString(fields.code), asString(fields.message), { channel });
}

/** A binary message is a line of JSON, and then a stretch of a pack. */
function split(data: string | Uint8Array): { json: string; tail?: Uint8Array } {
  if (typeof data === "string") return { json: data };
  const end = data.indexOf(LINE_FEED);
  if (end < 0) throw new TypeError("expected a line of JSON");
  return { json: fromUtf8(data.subarray(0, end)), tail: data.subarray(end + 1) };
}

function parsePart(fields: Record<string, unknown>, tail: Uint8Array | undefined): Part {
  if (tail && tail.length !== fields.pack_bytes) throw new TypeError("pack_bytes is wrong");
  const pack = tail ?? (typeof fields.pack === "string" ? fromBase64(fields.pack) : undefined);
  const packBlob = fields.pack_blob ? parseBlobName(asObject(fields.pack_blob)) : undefined;
  const changes = (pack ?? packBlob) ? [] : fields.changes;
  if (!Array.isArray(changes)) throw new TypeError("expected a list of changes");
  return {
    type: "update",
    channel: asString(fields.channel),
    from: asCount(fields.from),
    version: asCount(fields.version),
    digest: asString(fields.digest),
    sig: asString(fields.sig),
    more: fields.more === true,
    deleted: fields.deleted === true,
    emptySig: typeof fields.empty_sig === "string" ? fields.empty_sig : undefined,
    pack,
    packBlob,
    changes: changes.map((item) => {
      const change = asObject(item);
      return { key: asString(change.key), value: valueOf(change), append: change.append === true };
    }),
  };
}

export function parseBlobName(fields: Record<string, unknown>): BlobName {
  const hash = asString(fields.sha256);
  // It becomes part of a path.
  if (!/^[0-9a-f]{64}$/.test(hash)) throw new TypeError("expected a SHA-256");
  return { hash, sizeBytes: asCount(fields.bytes) };
}

function valueOf(change: Record<string, unknown>): Uint8Array | null {
  if (change.deleted === true) return null;
  return "base64" in change ? fromBase64(asString(change.base64)) : toUtf8(asString(change.value));
}

export function asObject(value: unknown): Record<string, unknown> {
  if (typeof value !== "object" || value === null) throw new TypeError("expected an object");
  return value as Record<string, unknown>;
}

export function asString(value: unknown): string {
  if (typeof value !== "string") throw new TypeError("expected a string");
  return value;
}

export function asCount(value: unknown): number {
  if (typeof value !== "number" || !Number.isSafeInteger(value) || value < 0) {
    throw new TypeError("expected a whole number");
  }
  return value;
}

/** Refuses a channel name or an edge id that the relay would refuse. */
export function checkName(what: string, name: string): void {
  if (!/^[A-Za-z0-9][A-Za-z0-9._:-]{0,199}$/.test(name)) {
    throw new TypeError(
      `${JSON.stringify(name)} is not a valid ${what}: use up to 200 letters, digits and "._:-", ` +
        "starting with a letter or a digit",
    );
  }
}
