"""A deltafan edge that keeps a JSON file equal to a channel. It follows docs/reference/protocol.md."""

import argparse
import base64
import hashlib
import itertools
import json
import logging
import random
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlencode

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

Content = dict[str, bytes]
Message = dict[str, Any]

log = logging.getLogger("edge")


def digest_of(content: Content) -> str:
    def sha256(data: bytes) -> bytes:
        return hashlib.sha256(data).digest()

    leaves = sorted(sha256(key.encode()) + sha256(value) for key, value in content.items())
    groups = itertools.groupby(leaves, key=lambda leaf: leaf[:1])
    return sha256(b"".join(first + sha256(b"".join(group)) for first, group in groups)).hex()


def with_changes(base: Content, changes: Iterable[Message]) -> Content:
    content = dict(base)
    for change in changes:
        key = change["key"]
        if change.get("deleted"):
            content.pop(key, None)
            continue
        piece = base64.b64decode(change["base64"]) if "base64" in change else change["value"].encode()
        content[key] = content[key] + piece if change.get("append") else piece
    return content


def holds_messages(content: Content) -> bool:
    others = content.keys() - {"last", "skipped"}
    is_message_key = re.compile(r"(cancelled/)?\d{16}|expires/\d{15}").fullmatch
    return "last" in content and bool(others) and all(map(is_message_key, others))


def from_base64url(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


class Edge:
    """One channel's state. Replace `apply` and `read_back` to feed your own service."""

    def __init__(self, channel: str, file: Path) -> None:
        self.channel = channel
        self.file = file
        self.content: Content = {}
        self.position: Message = {"version": 0}
        self.applied_version = 0
        self.last_answer: Message | None = None

    def apply(self, content: Content) -> None:
        """Raises to reject the version; this one takes only text."""
        staged = self.file.with_name(self.file.name + ".new")
        staged.write_text(json.dumps({key: value.decode() for key, value in content.items()}, indent=2))
        staged.replace(self.file)

    def read_back(self) -> Content:
        try:
            return {key: text.encode() for key, text in json.loads(self.file.read_text()).items()}
        except (OSError, ValueError, AttributeError):
            return {}

    def follow(self, socket: ClientConnection, key: Ed25519PublicKey) -> None:
        def send(message: Message | None) -> None:
            if message:
                socket.send(json.dumps({**message, "channel": self.channel}))

        def subscribe(snapshot: bool = False) -> None:
            send({"type": "subscribe", **self.position, "snapshot": snapshot})
            send(self.last_answer)

        subscribe()
        parts: list[Message] = []
        for message in map(json.loads, socket):
            if message["type"] == "error":
                log.warning("%s: %s", message["code"], message["message"])
                if message["code"] in ("superseded", "unavailable"):
                    return
            elif message["type"] == "audit":
                applied = {"version": self.applied_version, "digest": digest_of(self.read_back())}
                send({"type": "report", "id": message["id"], **applied})
            elif message["type"] == "update":
                start, version, own = message["from"], message["version"], self.position["version"]
                if parts and (parts[0]["from"], parts[0]["version"]) != (start, version):
                    parts = []
                parts.append(message)
                if message.get("more"):
                    continue
                changes, parts = [change for part in parts for change in part["changes"]], []
                if (start == 0 and version >= own) or start == own < version:
                    signed = f"deltafan/1\n{self.channel}\n{version}\n{message['digest']}"
                    key.verify(from_base64url(message["sig"]), signed.encode())
                    content = with_changes(self.content if start else {}, changes)
                    if digest_of(content) == message["digest"]:
                        send(self.take(message, content))
                    else:
                        subscribe(snapshot=True)
                elif version <= own:
                    send(self.last_answer)
                else:
                    subscribe()

    def take(self, update: Message, content: Content) -> Message:
        version = update["version"]
        self.content = content
        self.position = {field: update[field] for field in ("version", "digest", "sig")}
        try:
            if holds_messages(content):
                # The center would take an ack to mean that they have run.
                raise ValueError("this is a message channel, and this edge runs no messages")
            self.apply(content)
        except Exception as error:
            log.error("rejected version %d: %s", version, error)
            self.last_answer = {"type": "nack", "version": version, "reason": str(error)[:1024]}
        else:
            log.info("applied version %d", version)
            self.applied_version = version
            self.last_answer = {"type": "ack", "version": version, "digest": update["digest"]}
        return self.last_answer


def run(edge: Edge, edge_id: str, relays: list[str], token_file: Path) -> NoReturn:
    failures = 0
    in_turn = itertools.cycle(relays)
    while True:
        relay, started = next(in_turn), time.monotonic()
        token = token_file.read_text(encoding="utf-8-sig").strip()
        claims = json.loads(from_base64url(token.split(".")[1]))
        key = Ed25519PublicKey.from_public_bytes(from_base64url(claims["update_key"]))
        url = f"{relay.rstrip('/').replace('http', 'ws', 1)}/v1/ws?{urlencode({'edge': edge_id})}"
        try:
            # The library limits the handshake's time, and pings to find a dead connection.
            with connect(url, additional_headers={"Authorization": f"Bearer {token}"}) as socket:
                edge.follow(socket, key)
        except (OSError, WebSocketException, InvalidSignature) as error:
            log.warning("leaving %s: %r", relay, error)
        failures = 0 if time.monotonic() - started > 60 else min(failures + 1, 6)
        time.sleep(random.uniform(0, 0.5 * 2**failures))


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--relay", action="append", required=True, metavar="URL")
    parser.add_argument("--token-file", type=Path, required=True)
    parser.add_argument("--edge", required=True, metavar="ID")
    parser.add_argument("--channel", required=True)
    parser.add_argument("--file", type=Path, required=True)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    run(Edge(args.channel, args.file), args.edge, args.relay, args.token_file)


if __name__ == "__main__":
    main()
