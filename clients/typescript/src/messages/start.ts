/** Where an edge starts that has stored no cursor. */
import { DeltafanError, describe } from "../error.js";
import type { Subscription } from "../subscription.js";
import { Backoff, sleep } from "../timing.js";
import { exchange } from "../transports/http.js";
import { asCount, asObject } from "../wire.js";
import type { Policy } from "./options.js";
import { Progress } from "./progress.js";

/** Asks the center until it answers. Throws only once the subscription is closed. */
export async function findStart(
  { channel, closed, receiver }: Subscription,
  { startAt }: Policy,
  last: number,
  onError: (error: DeltafanError) => void,
): Promise<Progress> {
  const after = (skipped: number): Progress =>
    new Progress(startAt === "now" ? skipped : 0, "expired");
  const backoff = new Backoff(250, 30_000);
  for (let pauseMs = 0; ; pauseMs = backoff.nextMs()) {
    await sleep(pauseMs, closed);
    closed.throwIfAborted();
    const endpoint = receiver.upstream?.endpoint;
    if (!endpoint) continue;
    if (endpoint.identity.edge === undefined) return after(receiver.sawNoVersion ? 0 : last);
    try {
      const text = await exchange(endpoint, `v1/channels/${channel}/cursor`, {}, closed);
      const known = asObject(JSON.parse(text));
      const cursor = asCount(known.cursor);
      return cursor > 0 ? new Progress(cursor, "unknown") : after(asCount(known.joined));
    } catch (cause) {
      closed.throwIfAborted();
      const message = `${channel} waits to learn where this edge left off: ${describe(cause)}`;
      onError(new DeltafanError("no_cursor", message, { channel, cause }));
    }
  }
}
