import { fromBase64, toUtf8 } from "./encoding.js";
import { DeltafanError } from "./error.js";
import type { Token } from "./token.js";
import type { SignedPosition } from "./wire.js";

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

/** Throws if a renewal changes the update key without the old key's word, as a relay could. */
export async function checkEndorsement(current: Token, renewed: Token): Promise<void> {
  if (renewed.updateKey === current.updateKey) return;
  const { endorsement = "" } = renewed;
  const key = await importUpdateKey(current.updateKey);
  const signed = toUtf8(`deltafan/key/1\n${renewed.updateKey}`);
  const endorsed =
    SIGNATURE_PATTERN.test(endorsement) &&
    (await crypto.subtle.verify("Ed25519", key, fromBase64(endorsement), signed));
  if (!endorsed) {
    throw new DeltafanError("bad_token", "the center did not endorse the renewed token's key");
  }
}

/** Throws unless one of `keys` signed this position of this channel. */
export async function checkSignature(
  keys: readonly CryptoKey[],
  channel: string,
  { version, digest, sig }: SignedPosition,
): Promise<void> {
  const signed = toUtf8(["deltafan/1", channel, version, digest].join("\n"));
  for (const key of SIGNATURE_PATTERN.test(sig) ? keys : []) {
    if (await crypto.subtle.verify("Ed25519", key, fromBase64(sig), signed)) return;
  }
  throw new DeltafanError(
    "bad_signature",
    `the center did not sign version ${version} of ${channel}`,
    {
      channel,
    },
  );
}
