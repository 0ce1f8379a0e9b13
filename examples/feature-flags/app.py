"""An app that polls its feature flags through a cache, with no token, and trusts only what is signed."""

import argparse
import base64
import hashlib
import itertools
import json
import random
import sys
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPException
from typing import NoReturn
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


def from_base64url(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


def digest_of(content: dict[str, bytes]) -> str:
    def sha256(data: bytes) -> bytes:
        return hashlib.sha256(data).digest()

    leaves = sorted(sha256(key.encode()) + sha256(value) for key, value in content.items())
    groups = itertools.groupby(leaves, key=lambda leaf: leaf[:1])
    return sha256(b"".join(first + sha256(b"".join(group)) for first, group in groups)).hex()


@dataclass
class Flags:
    base_url: str
    channel: str
    key: Ed25519PublicKey
    version: int = 0
    etag: str | None = None
    values: dict[str, bytes] = field(default_factory=dict)

    def refresh(self) -> bool:
        """Polls once, and says whether the flags changed. After any error they are as they were."""
        url = f"{self.base_url}/v1/channels/{self.channel}/snapshot"
        request = Request(url, headers={"If-None-Match": self.etag} if self.etag else {})
        try:
            with urlopen(request, timeout=10) as response:
                snapshot, etag = json.load(response), response.headers["ETag"]
        except HTTPError as error:
            if error.code == HTTPStatus.NOT_MODIFIED:
                return False
            raise
        # Another node of a CDN may hold an older copy.
        if snapshot["version"] <= self.version:
            return False
        values = {
            change["key"]: change["value"].encode()
            if "value" in change
            else base64.b64decode(change["base64"])
            for change in snapshot["changes"]
        }
        signed = f"deltafan/1\n{self.channel}\n{snapshot['version']}\n{digest_of(values)}"
        self.key.verify(from_base64url(snapshot["sig"]), signed.encode())
        self.version, self.etag, self.values = snapshot["version"], etag, values
        return True


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8080", help="the cache")
    parser.add_argument("--channel", default="flags")
    parser.add_argument("--key", required=True, help="the first of the center's GET /v1/keys")
    parser.add_argument("--every", type=float, default=2.0, metavar="SECONDS")
    args = parser.parse_args()
    flags = Flags(args.url, args.channel, Ed25519PublicKey.from_public_bytes(from_base64url(args.key)))
    while True:
        try:
            if flags.refresh():
                shown = {key: value.decode(errors="replace") for key, value in flags.values.items()}
                print(f"version {flags.version}: {json.dumps(shown, sort_keys=True)}", flush=True)
        except (OSError, HTTPException, ValueError, LookupError, TypeError, InvalidSignature) as error:
            print(f"keeping version {flags.version}: {error!r}", file=sys.stderr)
        time.sleep(args.every * random.uniform(0.5, 1.5))


if __name__ == "__main__":
    main()
