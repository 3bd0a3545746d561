"""The messages of a scenario, encoded in advance so that publishing takes almost no CPU."""

import functools
import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from bench import binary_payloads
from bench.payloads import SHAPES, Shape, encode_json, generate_uuid
from testkit import raw_amqp_client

_TENANTS = [b"acme", b"northwind-traders", b"globex", b"initech-emea", b"7"]
_REGIONS = ["eu.de", "eu.pt", "us.east", "us.west", "apac"]


@dataclass(frozen=True)
class Workload:
    count: int
    size: int = 1000
    """The mean size of a payload in bytes, before any envelope or compression."""
    queue_type: str = "quorum"
    envelope: bool = False
    gzip: bool = False
    types: int = len(SHAPES)
    invalid_percent: int = 0
    routes: int = 1
    tls: bool = False
    ordering_keys: int = 0
    """The number of distinct values of the `tenant` header, which becomes the `ordering_key`."""
    duplicate_keys: str | None = None
    engine: str | None = None
    rate: int = 0
    """Messages a second, in the scenarios that have a steady rate."""
    language: binary_payloads.BinaryLanguage | None = None
    """None is JSON. Another language supports only `count`, `size` and the broker's options."""

    @property
    def prefetch(self) -> int:
        """The gate's default prefetch count: 1,000 messages, within 32 MiB."""
        return min(1000, 2**25 // (self.size * self.routes))

    def iter_shapes(self) -> Iterator[tuple[str, Shape]]:
        for number in range(self.types):
            team_index, shape_index = divmod(number, len(SHAPES))
            yield f"team{team_index}.{SHAPES[shape_index].name}", SHAPES[shape_index]

    def iter_schemas(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield distinct schemas, so that no implementation can share one between types."""
        for number, (name, shape) in enumerate(self.iter_shapes()):
            yield name, shape.build_schema() | {"maxProperties": 10 + number}


class EncodedPublish(NamedTuple):
    frames: bytes
    valid: bool


@functools.lru_cache(maxsize=2)
def encode_publishes(workload: Workload, exchange: str = "front{}") -> list[EncodedPublish]:
    """Encode the workload. Bodies repeat from a pool; ids and trace headers are unique."""
    random, shapes, publishes = Random(1), list(workload.iter_shapes()), []
    pool = []
    for number in range(min(workload.count, 2000, max(8, 4_000_000 // workload.size))):
        valid = number * workload.invalid_percent % 100 >= workload.invalid_percent
        pool.append((*_build_body(workload, random, *shapes[number % len(shapes)], valid), valid))
    random.shuffle(pool)
    for number in range(workload.count):
        name, body, valid = pool[number % len(pool)]
        key = f"{name}.{random.choice(_REGIONS)}".encode()
        exchange_name = exchange.format(number % workload.routes).encode()
        properties = _build_properties(workload, random, name, number)
        publishes.append(
            EncodedPublish(
                raw_amqp_client.encode_publish(exchange_name, key, properties, body), valid
            )
        )
    return publishes


def _build_body(
    workload: Workload, random: Random, name: str, shape: Shape, valid: bool
) -> tuple[str, bytes]:
    size = workload.size * random.uniform(0.75, 1.25)
    if workload.language:
        body = binary_payloads.generate_body(workload.language, shape, random, size)
        return binary_payloads.get_type_name(shape), body
    payload = shape.generate_payload(random, size)
    defect = None if valid else random.choice(["missing", "format", "deep", "extra", "type", "cut"])
    if defect == "missing":
        del payload["id"]
    elif defect == "format":
        payload["at"] = "last Tuesday"
    elif defect == "deep":
        item = random.choice(payload[shape.list_name])
        item[random.choice(list(item))] = None
    elif defect == "extra":
        payload["debug"] = True
    elif defect == "type":
        name += ".draft"
    if workload.envelope:
        event = {
            "specversion": "1.0",
            "id": generate_uuid(random),
            "source": "/bench",
            "type": name,
        }
        payload = event | {"time": payload["at"], "data": payload}
    body = encode_json(payload)[: -9 if defect == "cut" else None]
    return name, gzip.compress(body, 6, mtime=0) if workload.gzip else body


def _build_properties(workload: Workload, random: Random, name: str, number: int) -> bytes:
    trace = b"00-%032x-%016x-01" % (random.getrandbits(128), random.getrandbits(64))
    headers = {b"traceparent": trace, b"tenant": random.choice(_TENANTS), b"offset": b"%d" % number}
    if workload.ordering_keys:
        headers[b"tenant"] = b"tenant-%d" % random.randrange(workload.ordering_keys)
    values = {
        "content_type": b"application/cloudevents+json"
        if workload.envelope
        else b"application/json",
        "headers": b"".join(
            raw_amqp_client.encode_short_string(key)
            + b"S"
            + raw_amqp_client.encode_long_string(value)
            for key, value in headers.items()
        ),
        "delivery_mode": b"\x02",
        "message_id": generate_uuid(random).encode(),
        "timestamp": (1_790_000_000 + number // 100).to_bytes(8),
        "app_id": name.split(".")[1].encode(),
    }
    if not workload.envelope:
        values["type"] = name.encode()
    if workload.language:
        values["content_type"] = b"application/octet-stream"
    if workload.gzip:
        values["content_encoding"] = b"gzip"
    if random.random() < 0.3:
        values["correlation_id"] = b"req-%d" % random.getrandbits(random.randint(8, 60))
    return raw_amqp_client.encode_properties(**values)
