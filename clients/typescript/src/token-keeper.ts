import { toBase64 } from "./encoding.js";
import { DeltafanError, describe } from "./error.js";
import type { EdgeStorage } from "./local-copy.js";
import { parseToken, type Token, type TokenSource } from "./token.js";
import { asObject, asString } from "./wire.js";

const ITEM_NAME = "deltafan.token";
/** Where renewals are kept, no token is taken to last longer, so that an old key can be retired. */
const LONGEST_KEPT_LIFETIME_MS = 60 * 24 * 60 * 60 * 1000;
/** A clock that is further off than this is not just inexact. */
const CLOCK_ERROR_MS = 10 * 60 * 1000;

interface Options {
  readonly source: TokenSource;
  readonly id: string | undefined;
  readonly storage: EdgeStorage | undefined;
  readonly onError: (error: DeltafanError) => void;
}

/** Chooses between the application's token and the one it was renewed or traded for. */
export class TokenKeeper {
  readonly #options: Options;
  #supplied: Token | undefined;
  /** `original` is the application's token that it descends from. */
  #renewal: { readonly token: Token; readonly original: string } | undefined;
  /** Tells this machine from another that has a copy of its token. */
  #secret: string | undefined;
  #isLoaded = false;
  /** The center's time as last known, and what both clocks here read then. */
  #known = momentAt(Date.now());
  /** Random, since a fleet's tokens are often issued together. */
  readonly #renewalShare = 1 / 2 + Math.random() / 6;

  constructor(options: Options) {
    this.#options = options;
    if (typeof options.source === "string") this.#parse(options.source);
  }

  /** The application's token, if that serves to enrol. */
  get forEnrolment(): Token | undefined {
    return this.#supplied?.enrols ? this.#supplied : undefined;
  }

  async current(): Promise<Token> {
    await this.#load().catch(this.#options.onError);
    const supplied = (this.#supplied = await this.#read());
    if (!this.#renewal) return supplied;
    const { token, original } = this.#renewal;
    // A new token from the application outranks a renewal, unless it would only enrol again.
    const hasEnrolled = supplied.enrols && token.edge !== undefined;
    if (!hasEnrolled && ![original, token.text].includes(supplied.text)) this.#renewal = undefined;
    return this.#renewal?.token ?? supplied;
  }

  /** Whether the application has another token by now. One that cannot be read is none. */
  async hasNews(): Promise<boolean> {
    const token = await this.#read().catch(() => this.#supplied);
    return token?.text !== this.#supplied?.text;
  }

  /** The secret for a trade. It is stored first: the center may keep it though its reply is lost. */
  async secret(): Promise<string> {
    await this.#load();
    const secret = this.#secret ?? toBase64(crypto.getRandomValues(new Uint8Array(18)));
    if (!this.#secret) await this.#save(secret);
    return (this.#secret = secret);
  }

  async renewed(token: Token): Promise<void> {
    this.#renewal = { token, original: this.#supplied?.text ?? "" };
    if (token.issuedAtMs !== undefined) this.#known = momentAt(token.issuedAtMs);
    // What could not be read may be the secret, which must not be overwritten.
    if (this.#isLoaded) await this.#save(this.#secret).catch(this.#options.onError);
  }

  /** The time until `token` is between half and two thirds through its life. */
  renewInMs({ issuedAtMs, lifetimeMs }: Token): number {
    const spanMs = Math.min(
      lifetimeMs,
      this.#options.storage ? LONGEST_KEPT_LIFETIME_MS : Infinity,
    );
    if (issuedAtMs === undefined || spanMs === Infinity) return Infinity;
    // The wall clock may be set back, and the steady one stands still while the machine sleeps.
    const { centerMs, wallMs, steadyMs } = this.#known;
    const passedMs = Math.max(Date.now() - wallMs, performance.now() - steadyMs);
    const ageMs = centerMs + passedMs - issuedAtMs;
    // A clock that reads a time before the token's cannot tell how old that is. A renewal will.
    if (ageMs < -Math.min(CLOCK_ERROR_MS, spanMs / 4)) return 0;
    return spanMs * this.#renewalShare - ageMs;
  }

  async #read(): Promise<Token> {
    const { source } = this.#options;
    return this.#parse(typeof source === "string" ? source : await source());
  }

  #parse(text: string): Token {
    const token = parseToken(text);
    if (token.enrols && (!this.#options.storage || this.#options.id === undefined)) {
      throw new DeltafanError("bad_token", "an enrolment token needs an `id` and a `storage`");
    }
    return token;
  }

  async #load(): Promise<void> {
    if (this.#isLoaded) return;
    const { storage, id, onError } = this.#options;
    let text;
    try {
      text = await storage?.getItem(ITEM_NAME);
    } catch (cause) {
      throw storageError("read", cause);
    }
    this.#isLoaded = true;
    if (!text) return;
    try {
      const record = asObject(JSON.parse(text));
      const token = record.renewed === undefined ? undefined : parseToken(asString(record.renewed));
      // An image that was made from a running machine holds that machine's token.
      if (id !== undefined && (token?.edge ?? id) !== id) return;
      this.#secret = record.secret === undefined ? undefined : asString(record.secret);
      this.#renewal ??= token && { token, original: asString(record.original) };
    } catch (cause) {
      onError(storageError("use", cause));
    }
  }

  async #save(secret: string | undefined): Promise<void> {
    const { token, original } = this.#renewal ?? {};
    try {
      const record = { original, renewed: token?.text, secret };
      await this.#options.storage?.setItem(ITEM_NAME, JSON.stringify(record));
    } catch (cause) {
      throw storageError("save", cause);
    }
  }
}

function momentAt(centerMs: number): { centerMs: number; wallMs: number; steadyMs: number } {
  return { centerMs, wallMs: Date.now(), steadyMs: performance.now() };
}

function storageError(verb: string, cause: unknown): DeltafanError {
  const message = `cannot ${verb} ${ITEM_NAME}: ${describe(cause)}`;
  return new DeltafanError("storage", message, { cause });
}
