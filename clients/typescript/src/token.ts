import { fromBase64, fromUtf8 } from "./encoding.js";
import { DeltafanError } from "./error.js";
import { asObject, asString } from "./wire.js";

/** An edge token, or a function that is asked for one before each connection. */
export type TokenSource = string | (() => string | Promise<string>);

/** A token with the claims that its holder needs. Checking it is the relay's job. */
export interface Token {
  readonly text: string;
  readonly updateKey: string;
  /** The former update key's signature for this one, in a renewal that changes it. */
  readonly endorsement: string | undefined;
  readonly edge: string | undefined;
  /** By the center's clock. Absent from a token that never expires. */
  readonly validity: { readonly issuedAtMs: number; readonly lifetimeMs: number } | undefined;
}

export function parseToken(source: string): Token {
  // Also drops the byte-order mark and the line end that a token file brings.
  const text = source.trim();
  try {
    const payload = /^[\w-]+\.([\w-]+)\.[\w-]+$/.exec(text)?.[1];
    const claims = asObject(JSON.parse(fromUtf8(fromBase64(asString(payload)))));
    const { edge, endorsement, iat, exp } = claims;
    const expires = typeof iat === "number" && typeof exp === "number";
    return {
      text,
      updateKey: asString(claims.update_key),
      endorsement: typeof endorsement === "string" ? endorsement : undefined,
      edge: typeof edge === "string" ? edge : undefined,
      validity: expires ? { issuedAtMs: iat * 1000, lifetimeMs: (exp - iat) * 1000 } : undefined,
    };
  } catch {
    throw new DeltafanError(
      "bad_token",
      "this is not a deltafan token: make one with `deltafan token create --role edge`",
    );
  }
}

/** Chooses between the application's token and the renewal of it, and says when to renew. */
export class TokenKeeper {
  readonly #source: TokenSource;
  #supplied: string | undefined;
  #renewal: { readonly token: Token; readonly receivedAtMs: number } | undefined;

  constructor(source: TokenSource) {
    if (typeof source === "string") parseToken(source);
    this.#source = source;
  }

  async current(): Promise<Token> {
    const token = parseToken(
      typeof this.#source === "string" ? this.#source : await this.#source(),
    );
    // A new token from the application outranks the renewal of its old one.
    if (token.text !== this.#supplied && token.text !== this.#renewal?.token.text) {
      this.#renewal = undefined;
    }
    this.#supplied = token.text;
    return this.#renewal?.token ?? token;
  }

  renewed(token: Token): void {
    this.#renewal = { token, receivedAtMs: Date.now() };
  }

  /** The time until `token` is between half and two thirds through its life. */
  renewInMs({ validity }: Token): number {
    if (!validity) return Infinity;
    // Counting from its arrival keeps a wrong clock here from renewing in a loop.
    const startMs = this.#renewal?.receivedAtMs ?? Math.min(validity.issuedAtMs, Date.now());
    return startMs + validity.lifetimeMs * (1 / 2 + Math.random() / 6) - Date.now();
  }
}
