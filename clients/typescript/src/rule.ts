/** The edge's rule: what to do with an update, given what was last received. */
import type { Content } from "./content.js";
import type { SignedPosition, WireUpdate } from "./wire.js";

/** A version's whole content, with the position that it came with. */
export interface Held extends SignedPosition {
  readonly content: Content;
  readonly deleted: boolean;
}

export type Step = "take" | "repeat-answer" | "subscribe-again";

export function stepFor(own: number, { from, version }: WireUpdate): Step {
  const fits = from === 0 ? version >= Math.max(own, 1) : from === own && version > own;
  if (fits) return "take";
  return version <= own ? "repeat-answer" : "subscribe-again";
}
