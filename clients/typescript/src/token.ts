import { fromBase64, fromUtf8 } from "./encoding.js";
import { DeltafanError } from "./error.js";
import { asObject, asString } from "./wire.js";

/** A token, or a function that is asked for one before each connection, and while it is refused. */
export type TokenSource = string | (() => string | Promise<string>);

/** A token with the claims that its holder needs. Checking it is the relay's job. */
export interface Token {
  readonly text: string;
  readonly updateKey: string;
  /** The former update key's signature for this one, in a renewal that changes it. */
  readonly endorsement: string | undefined;
  readonly edge: string | undefined;
  /** Those that the center has set. */
  readonly labels: Readonly<Record<string, string>>;
  /** Whether it only serves to enrol. */
  readonly enrols: boolean;
  /** By the center's clock. */
  readonly issuedAtMs: number | undefined;
  /** Infinite if it never expires. */
  readonly lifetimeMs: number;
}

export function parseToken(source: string): Token {
  // Also drops the byte-order mark and the line end that a token file brings.
  const text = source.trim();
  try {
    const payload = /^[\w-]+\.([\w-]+)\.[\w-]+$/.exec(text)?.[1];
    const claims = asObject(JSON.parse(fromUtf8(fromBase64(asString(payload)))));
    const { edge, endorsement, iat, exp } = claims;
    const expires = typeof iat === "number" && typeof exp === "number";
    const labels = Object.entries(asObject(claims.labels ?? {}));
    return {
      text,
      updateKey: asString(claims.update_key),
      endorsement: typeof endorsement === "string" ? endorsement : undefined,
      edge: typeof edge === "string" ? edge : undefined,
      labels: Object.fromEntries(labels.map(([name, value]) => [name, asString(value)])),
      enrols: claims.role === "enroll",
      issuedAtMs: typeof iat === "number" ? iat * 1000 : undefined,
      lifetimeMs: expires ? (exp - iat) * 1000 : Infinity,
    };
  } catch {
    throw new DeltafanError(
      "bad_token",
      "this is not a deltafan token: make one with `deltafan token create --role edge`",
    );
  }
}
