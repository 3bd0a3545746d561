"""Work that a comparison must not repeat."""

import gc
from collections import Counter

from proxy.registry.file_registry import read_registry
from proxy.schemas.compatibility import compare_registries
from proxy.schemas.json_schema.compat import schema_pair
from proxy.schemas.json_schema.compat.constraints import ConstraintStore
from proxy.schemas.protobuf.descriptors import DescriptorBundle, list_importing_files
from tests.schemas.compat.helpers import find_incompatibilities
from tests.validation.helpers import write_files


def count_calls(monkeypatch, owner, name):
    def record_call(*arguments):
        counts[name] += 1
        return function(*arguments)

    counts, function = Counter(), getattr(owner, name)
    monkeypatch.setattr(owner, name, record_call)
    return counts


def read_versions(directory, name, old, new):
    versions = {"old": old, "new": new}
    return [read_registry(write_files(directory / key, {name: versions[key]})) for key in versions]


def test_each_json_schema_is_parsed_once(tmp_path, monkeypatch):
    registries = read_versions(tmp_path, "a.json", {"type": "string"}, {"type": "integer"})
    counts = count_calls(monkeypatch, schema_pair, "parse_constraints")
    [change] = compare_registries(*registries, ["backward", "forward"], 10)
    assert (len(change.findings), counts.total()) == (2, 2)


def test_unchanged_member_is_not_evaluated_again_for_each_finding(monkeypatch):
    def build_object(properties):
        return {"type": "object", "required": [*properties], "properties": properties}

    def count_evaluations(change_count):
        unchanged = build_object({f"u{n}": {"const": n} for n in range(500)})
        old, new = (
            build_object({"a": unchanged} | {f"c{n}": {"type": name} for n in range(change_count)})
            for name in ("string", "integer")
        )
        counts.clear()
        assert len(find_incompatibilities(old, new, ["backward"])) == change_count
        return counts.total()

    counts = count_calls(monkeypatch, ConstraintStore, "_evaluate_constraint")
    assert count_evaluations(5) < 1.5 * count_evaluations(1)


def test_protobuf_file_is_loaded_once_for_all_its_messages(tmp_path, monkeypatch):
    messages = "".join(f"message Pooled{n} {{ int32 a = 1; }}" for n in range(10))
    source = f'syntax = "proto3"; {messages}'.encode()
    registries = read_versions(tmp_path, "a.proto", source, source.replace(b"int32", b"string"))
    list_importing_files.cache_clear()
    gc.collect()  # The compiled schemas are in reference cycles, and hold their pools.
    counts = count_calls(monkeypatch, DescriptorBundle, "__init__")
    changes = list(compare_registries(*registries, ["backward"], 10))
    assert [len(change.findings) for change in changes] == [1] * 10
    assert counts.total() <= 2
    assert list_importing_files.cache_info().misses == 2
