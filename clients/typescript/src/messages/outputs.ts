import type { Upstream } from "../receiver.js";
import type { Reply, Span } from "../wire.js";
import { withoutOutput } from "./ledger.js";

/** Sends replies without the outputs that an earlier one has carried. */
export class Outputs {
  readonly #sent = new WeakSet<Span>();

  send(upstream: Upstream | undefined, reply: Reply): void {
    if (!("results" in reply) || !reply.results) return upstream?.send(reply);
    const { cursor, spans: all } = reply.results;
    const spans = all.flatMap((span) => (this.#sent.has(span) ? withoutOutput(span) : [span]));
    // Over HTTP a newer reply may replace this one, and must then carry its outputs.
    upstream?.send({ ...reply, results: { cursor, spans } }, () => {
      for (const span of spans) this.#sent.add(span);
    });
  }
}
