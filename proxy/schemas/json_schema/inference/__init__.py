"""Infers a JSON Schema from sample payloads, in memory that does not grow with their number.

`structure` chooses the maps, tuples and tagged unions from a bounded subset of the samples,
`statistics` counts every sample within that structure, and `rendering` writes the schema.
"""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jsonschema_rs as rs

from proxy.schemas.json_schema.inference.rendering import Deviation, SchemaRenderer
from proxy.schemas.json_schema.inference.structure import StructurePlanner
from proxy.schemas.json_schema.inference.values import parse_payload

MAX_PLANNING_SAMPLES = 2000
MAX_PLANNING_BYTES = 8 << 20
_BATCH_SAMPLES, _BATCH_BYTES = 100, 256 << 10
_DIALECT = "https://json-schema.org/draft/2020-12/schema"


class InferredSchema(NamedTuple):
    """A schema, and what its samples showed."""

    schema: dict[str, Any]
    sample_count: int
    rejected_count: int
    """The number of samples that the schema rejects. It is 0 unless outliers are dropped."""
    deviations: list[Deviation]
    sensitive_pointers: list[str]


def infer_schema(
    read_payloads: Callable[[], Iterable[bytes]], *, drop_outliers: bool = False
) -> InferredSchema:
    """Infer a 2020-12 schema. Each call of `read_payloads` must yield the same JSON texts."""
    root = StructurePlanner().plan_value([*map(parse_payload, _select_subset(read_payloads()))])
    for batch in _iter_batches(read_payloads()):
        root.add_values([*map(parse_payload, batch)])
    renderer = SchemaRenderer(root.count, drop_outliers)
    schema = {"$schema": _DIALECT, **renderer.render_value(root)}
    is_valid = rs.JsonTextValidator(schema, validate_formats=True).is_valid
    rejected_count = sum(not is_valid(payload) for payload in read_payloads())
    return InferredSchema(
        schema, root.count, rejected_count, renderer.deviations, [*renderer.sensitive_pointers]
    )


def _iter_batches(payloads: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, total_bytes = [], 0
    for payload in payloads:
        batch.append(payload)
        total_bytes += len(payload)
        if len(batch) == _BATCH_SAMPLES or total_bytes >= _BATCH_BYTES:
            yield batch
            batch, total_bytes = [], 0
    yield batch


def _select_subset(payloads: Iterable[bytes]) -> list[bytes]:
    """Return a reproducible uniform subset within the planning limits, of at least one payload."""
    generator = random.Random(0)
    selected: list[tuple[float, bytes]] = []
    probability, total_bytes = 1.0, 0
    for payload in payloads:
        if (priority := generator.random()) >= probability:
            continue
        heapq.heappush_max(selected, (priority, payload))
        total_bytes += len(payload)
        while len(selected) > MAX_PLANNING_SAMPLES or (
            total_bytes > MAX_PLANNING_BYTES and len(selected) > 1
        ):
            probability, evicted = heapq.heappop_max(selected)
            total_bytes -= len(evicted)
    return [payload for _, payload in selected]
