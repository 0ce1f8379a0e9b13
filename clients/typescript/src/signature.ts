import { Content } from "./content.js";
import { fromBase64, toUtf8 } from "./encoding.js";
import { DeltafanError } from "./error.js";
import type { Token } from "./token.js";
import type { SignedPosition, WireUpdate } from "./wire.js";

const SIGNATURE_PATTERN = /^[\w-]{86}$/;

/** Imports one of the center's public keys from unpadded base64url. */
export async function importUpdateKey(key: string): Promise<CryptoKey> {
  try {
    return await crypto.subtle.importKey("raw", fromBase64(key), "Ed25519", false, ["verify"]);
  } catch (cause) {
    throw new DeltafanError(
      "bad_key",
      "cannot use the update key: it must be an Ed25519 key in base64url, and a page must be " +
        "served over HTTPS or from localhost",
      { cause },
    );
  }
}

/** Throws if a renewal changes the update key without the old key's endorsement, as a relay could. */
export async function checkEndorsement(current: Token, renewed: Token): Promise<void> {
  if (renewed.updateKey === current.updateKey) return;
  const { endorsement = "" } = renewed;
  const key = await importUpdateKey(current.updateKey);
  if (!(await verifies(key, endorsement, ["deltafan/key/1", renewed.updateKey]))) {
    throw new DeltafanError("bad_token", "the center did not endorse the renewed token's key");
  }
}

/** Throws unless one of `keys` signed this position of this channel. */
export async function checkSignature(
  keys: readonly CryptoKey[],
  channel: string,
  { version, digest, sig }: SignedPosition,
): Promise<void> {
  for (const key of keys) {
    if (await verifies(key, sig, ["deltafan/1", channel, version, digest])) return;
  }
  throw notSigned(`version ${version} of ${channel}`, channel);
}

/**
 * Throws unless the center stands behind the update's `deleted`, which `sig` does not cover. Only
 * an empty version may have it, and must prove it either way.
 */
export async function checkDeletion(
  key: CryptoKey,
  channel: string,
  update: WireUpdate,
): Promise<void> {
  const { version, digest, deleted, emptySig } = update;
  const cause = deleted ? "deleted" : "emptied";
  if (digest !== Content.empty.digest) {
    if (!deleted) return;
  } else if (
    emptySig !== undefined &&
    (await verifies(key, emptySig, ["deltafan/empty/1", channel, version, cause]))
  ) {
    return;
  }
  throw notSigned(`that version ${version} ${cause} ${channel}`, channel);
}

async function verifies(
  key: CryptoKey,
  sig: string,
  lines: readonly (string | number)[],
): Promise<boolean> {
  return (
    SIGNATURE_PATTERN.test(sig) &&
    (await crypto.subtle.verify("Ed25519", key, fromBase64(sig), toUtf8(lines.join("\n"))))
  );
}

function notSigned(what: string, channel: string): DeltafanError {
  return new DeltafanError("bad_signature", `the center did not sign ${what}`, { channel });
}
