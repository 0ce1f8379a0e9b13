/** The edge protocol's JSON messages. Nothing from a relay is trusted before it is parsed here. */
import type { Change } from "./content.js";
import { fromBase64, toUtf8 } from "./encoding.js";
import { DeltafanError, describe } from "./error.js";

/** A position and the center's signature over it. */
export interface SignedPosition {
  readonly version: number;
  readonly digest: string;
  readonly sig: string;
}

/** A whole update: the net difference between two versions. */
export interface WireUpdate extends SignedPosition {
  readonly channel: string;
  readonly from: number;
  readonly deleted: boolean;
  /** The center's signature of `deleted`. Only a version without keys has one. */
  readonly emptySig: string | undefined;
  readonly changes: readonly Change[];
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

export type Answer =
  | { readonly type: "ack"; readonly version: number; readonly result?: string }
  | { readonly type: "nack"; readonly version: number; readonly reason: string };

export interface Report {
  readonly type: "report";
  readonly id: unknown;
  readonly version: number;
  readonly digest: string;
}

/** Parses one message. Types that this client does not know give `undefined`. */
export function parseMessage(json: string): RelayMessage | undefined {
  try {
    const fields = asObject(JSON.parse(json));
    switch (fields.type) {
      case "update":
        return parsePart(fields);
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

function parsePart(fields: Record<string, unknown>): Part {
  if (!Array.isArray(fields.changes)) throw new TypeError("expected a list of changes");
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
    changes: fields.changes.map((item) => {
      const change = asObject(item);
      return { key: asString(change.key), value: valueOf(change), append: change.append === true };
    }),
  };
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
