/** A failure with a `snake_case` code: a relay's own, or one of those in the README. */
export class DeltafanError extends Error {
  override readonly name = "DeltafanError";
  readonly code: string;
  /** Set when the failure concerns one channel only. */
  readonly channel: string | undefined;

  constructor(code: string, message: string, options: { channel?: string; cause?: unknown } = {}) {
    super(message, options);
    this.code = code;
    this.channel = options.channel;
  }

  /** Gives `code` to whatever was thrown, unless it has a code of ours already. */
  static from(cause: unknown, code: string, channel?: string): DeltafanError {
    if (cause instanceof DeltafanError) return cause;
    return new DeltafanError(code, describe(cause), { cause, channel });
  }
}

/** The text of whatever was thrown. Node's `fetch` keeps the useful part in `cause`. */
export function describe(thrown: unknown): string {
  if (!(thrown instanceof Error)) return String(thrown);
  return thrown.cause instanceof Error
    ? `${thrown.message}: ${thrown.cause.message}`
    : thrown.message;
}
