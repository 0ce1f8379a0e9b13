"""librdkafka's mock cluster, with librdkafka's own producer and consumer, driven by lines of JSON.

Each line on standard input is a list: a method of Broker, then its arguments. Each gets a line in response.
"""

import asyncio
import base64
import contextlib
import ctypes
import hashlib
import hmac
import json
import os
import ssl
import struct
import sys
import threading
import time
from typing import Any

from confluent_kafka import Consumer, Producer, TopicPartition, cimpl

SASL_HANDSHAKE, API_VERSIONS, SASL_AUTHENTICATE = 17, 18, 36
UNSUPPORTED_VERSION, SASL_AUTHENTICATION_FAILED = 35, 58
PIECE_BYTES = 1 << 20

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Broker:
    def __init__(self) -> None:
        # The Python binding does not expose the mock cluster, but the library that it links has it.
        self.library = library = ctypes.CDLL(cimpl.__file__)
        library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        handle = library.rd_kafka_new(0, None, ctypes.create_string_buffer(512), ctypes.c_size_t(512))
        self.cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(ctypes.c_void_p(handle), 1))
        self.mock_port = int(library.rd_kafka_mock_cluster_bootstraps(self.cluster).split(b":")[1])
        self.own_address = self.listen(None, None)

    def mock(self, call: str, *arguments: object) -> None:
        if code := getattr(self.library, f"rd_kafka_mock_{call}")(self.cluster, *arguments):
            raise RuntimeError(f"{call} failed with {code}")

    def address(self) -> str:
        return self.own_address

    def create(self, topic: str, partitions: int) -> None:
        self.mock("topic_create", topic.encode(), partitions, 1)

    def set_up(self, is_up: bool) -> None:
        self.mock("broker_set_up" if is_up else "broker_set_down", 1)

    def produce(self, topic: str, records: list[tuple[int, str | None, str | None]], codec: str) -> None:
        """Each record is a partition, a key and a value."""
        producer = Producer({"bootstrap.servers": self.own_address, "compression.type": codec})
        for partition, key, value in records:
            producer.produce(topic, value, key, partition)
        assert producer.flush(30) == 0

    def produce_aged(self, topic: str, records: list[tuple[str, int]]) -> None:
        """Each record is a value, and how many minutes ago it was written."""
        producer = Producer({"bootstrap.servers": self.own_address, "linger.ms": 10000})
        for value, minutes in records:
            producer.produce(topic, value, partition=0, timestamp=int((time.time() - 60 * minutes) * 1000))
        assert producer.flush(30) == 0

    def flood(self, topic: str, partitions: int, records: int, keys: int, size: int) -> None:
        """Record N has the key N modulo `keys`, and N padded with dots as its value."""
        producer = Producer({"bootstrap.servers": self.own_address, "queue.buffering.max.messages": 0})
        for number in range(records):
            key = number % keys
            producer.produce(topic, str(number).ljust(size, "."), f"key-{key}", key % partitions)
        assert producer.flush(60) == 0

    def read(self, topic: str) -> list[dict[str, Any]]:
        """All of partition 0."""
        consumer = Consumer({"bootstrap.servers": self.own_address, "group.id": "reader"})
        first, end = consumer.get_watermark_offsets(TopicPartition(topic, 0), 30)
        consumer.assign([TopicPartition(topic, 0, first)])
        records: list[dict[str, Any]] = []
        deadline = time.monotonic() + 30
        while len(records) < end - first and time.monotonic() < deadline:
            if (record := consumer.poll(1)) is not None and not record.error():
                headers = dict(record.headers() or [])
                records.append({"key": record.key(), "value": record.value(), "headers": headers})
        consumer.close()
        return records

    def guard(self, certificate: str, key: str, user: str, password: str) -> str:
        """From now on, demands TLS and SASL. Gives the new address."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        return self.listen(context, (user, password))

    def listen(self, tls: ssl.SSLContext | None, login: tuple[str, str] | None) -> str:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
                broker = await asyncio.open_connection("127.0.0.1", self.mock_port, limit=PIECE_BYTES)
                with contextlib.closing(broker[1]):
                    await Front((reader, writer), broker).run(login)

        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", ssl=tls, limit=PIECE_BYTES))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        port = server.sockets[0].getsockname()[1]
        self.library.rd_kafka_mock_broker_set_host_port(self.cluster, 1, b"127.0.0.1", port)
        return f"127.0.0.1:{port}"


class Front:
    """Opens a connection as a real broker would, and then only copies bytes.

    The mock cluster has no SASL, and garbles its refusal of an ApiVersions request that is too new for it.
    """

    def __init__(self, client: Stream, broker: Stream) -> None:
        (self.from_client, self.to_client), (self.from_broker, self.to_broker) = client, broker

    async def run(self, login: tuple[str, str] | None) -> None:
        if login and not await self.sign_in(*login):
            return
        self.to_broker.write(await self.next_request())

        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            with contextlib.suppress(OSError), contextlib.closing(sink):
                while piece := await source.read(PIECE_BYTES):
                    sink.write(piece)

        await asyncio.gather(copy(self.from_client, self.to_broker), copy(self.from_broker, self.to_client))

    async def next_request(self) -> bytes:
        """The next one that is not ApiVersions."""
        while int.from_bytes((request := await frame(self.from_client))[4:6]) == API_VERSIONS:
            if int.from_bytes(request[6:8]) > 2:
                self.respond(request, struct.pack(">hihhh", UNSUPPORTED_VERSION, 1, API_VERSIONS, 0, 2))
            else:
                self.to_broker.write(request)
                self.to_client.write(await frame(self.from_broker))
        return request

    async def take(self, wanted: int) -> tuple[bytes, bytes]:
        """The next request, and its body."""
        request = await self.next_request()
        assert int.from_bytes(request[4:6]) == wanted
        return request, request[14 + int.from_bytes(request[12:14]) :]

    def respond(self, request: bytes, body: bytes) -> None:
        self.to_client.write(struct.pack(">i", 4 + len(body)) + request[8:12] + body)

    def say(self, request: bytes, text: str, is_good: bool) -> None:
        code, text = (0, text) if is_good else (SASL_AUTHENTICATION_FAILED, "")
        self.respond(request, struct.pack(">hhi", code, -1, len(text)) + text.encode() + bytes(8))

    async def sign_in(self, user: str, password: str) -> bool:
        request, mechanism = await self.take(SASL_HANDSHAKE)
        self.respond(request, struct.pack(">hi", 0, 1) + mechanism)
        request, body = await self.take(SASL_AUTHENTICATE)
        first = body[4:].decode()
        if mechanism[2:] == b"PLAIN":
            is_good = first.split("\0")[1:] == [user, password]
            self.say(request, "", is_good)
            return is_good

        digest, salt, bare = "sha" + mechanism[-3:].decode(), os.urandom(16), first.split(",", 2)[2]
        challenge = f"{bare.split(',')[1]}server,s={base64.b64encode(salt).decode()},i=4096"
        self.say(request, challenge, True)
        request, body = await self.take(SASL_AUTHENTICATE)
        last, proof = body[4:].decode().split(",p=")
        salted = hashlib.pbkdf2_hmac(digest, password.encode(), salt, 4096)
        client_key, server_key = (hmac.digest(salted, it, digest) for it in [b"Client Key", b"Server Key"])
        signed = f"{bare},{challenge},{last}".encode()
        signature = hmac.digest(hashlib.new(digest, client_key).digest(), signed, digest)
        expected = bytes(left ^ right for left, right in zip(client_key, signature, strict=True))
        is_good = bare.startswith(f"n={user},") and base64.b64decode(proof) == expected
        self.say(request, "v=" + base64.b64encode(hmac.digest(server_key, signed, digest)).decode(), is_good)
        return is_good


async def frame(source: asyncio.StreamReader) -> bytes:
    size = await source.readexactly(4)
    return size + await source.readexactly(int.from_bytes(size))


broker = Broker()
for line in sys.stdin:
    method, *arguments = json.loads(line)
    print(json.dumps(getattr(broker, method)(*arguments), default=bytes.decode), flush=True)
os._exit(0)
