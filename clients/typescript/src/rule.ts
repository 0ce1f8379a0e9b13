/** The edge's rule: what to do with an update, given what was last received. */
import { Content } from "./content.js";
import type { SignedPosition, WireUpdate } from "./wire.js";

/** A version's whole content, with the position that it came with. */
export interface Held extends SignedPosition {
  readonly content: Content;
  readonly deleted: boolean;
}

export type Step =
  /** The digest came out. The signature is still to be checked. */
  | { readonly kind: "take"; readonly held: Held }
  | { readonly kind: "repeat-answer" }
  | { readonly kind: "subscribe-again" }
  | { readonly kind: "wrong-digest" };

export function stepFor(received: Held | undefined, update: WireUpdate): Step {
  const { from, version, digest, sig, deleted } = update;
  const own = received?.version ?? 0;
  const fits = from === 0 ? version >= Math.max(own, 1) : from === own && version > own;
  if (!fits) return { kind: version <= own ? "repeat-answer" : "subscribe-again" };

  const base = from === 0 || !received ? Content.empty : received.content;
  const changes = update.unpack ? update.unpack(base) : update.changes;
  const content = changes && base.apply(changes);
  if (content?.digest !== digest) return { kind: "wrong-digest" };
  return { kind: "take", held: { version, digest, sig, content, deleted } };
}
