"""Pairs the schemas of two registries, and compares each pair in its schema language."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from proxy.schemas.base import CompatibilityFinding, Direction, SchemaDefinition
from proxy.schemas.catalog import VersionNumber, parse_version
from proxy.schemas.equivalence import are_definitions_equal
from proxy.schemas.json_schema.references import create_standalone_bundle
from proxy.schemas.json_schema.schema import DEFAULT_ENGINE, create_definition
from proxy.schemas.languages import get_language

RegistryDefinitions = Mapping[str, Mapping[str, SchemaDefinition]]
"""Schemas by type name and version. An unversioned type has the single version `""`."""
_WILDCARD_WORD = re.compile(r"\*|\{[^{}]*\}")


class SchemaChange(NamedTuple):
    """One difference between the old and the new schemas, and the findings that it causes."""

    kind: Literal["edited", "type_added", "type_removed", "version_added", "version_removed"]
    type: str | None
    old_version: str | None
    new_version: str | None
    findings: list[CompatibilityFinding]
    warnings: Sequence[str] = ()
    definitions: tuple[SchemaDefinition | None, SchemaDefinition | None] = None, None
    """The old and the new schema. The new one is None if the type or version was removed."""


def compare_definitions(
    old: SchemaDefinition, new: SchemaDefinition, directions: Sequence[Direction], time_limit: float
) -> SchemaChange:
    """Compare two schemas, within `time_limit` seconds of CPU time for each direction.

    The result includes the warnings that are new in `new`: an ignored keyword never breaks
    compatibility, but is rarely intended.
    """
    language = get_language(new.language)
    old_warnings = set(get_language(old.language).list_warnings(old))
    warnings = [warning for warning in language.list_warnings(new) if warning not in old_warnings]
    if old.language == new.language:
        findings = language.compare_schemas(old, new, directions, time_limit)
    else:
        problem = f"the schema language changes from {old.language} to {new.language}"
        findings = [CompatibilityFinding("breaking", name, problem) for name in directions]
    findings += _compare_headers(old.headers, new.headers, directions, time_limit)
    if "backward" in directions:
        findings += [
            CompatibilityFinding(
                "breaking", "backward", f"the channel {pattern} no longer carries this type"
            )
            for pattern in old.routing_keys
            if not any(_covers_pattern(other, pattern) for other in new.routing_keys)
        ]
    return SchemaChange("edited", None, None, None, findings, warnings, (old, new))


def compare_registries(
    old: RegistryDefinitions,
    new: RegistryDefinitions,
    directions: Sequence[Direction],
    time_limit: float,
) -> Iterator[SchemaChange]:
    """Yield a change for each added, removed or edited type and version, sorted by type name."""

    def report_removal(schema: SchemaDefinition, problem: str) -> list[CompatibilityFinding]:
        """Return the findings for removing `schema`, which breaks only backward compatibility."""
        if "backward" not in directions:
            return []
        example = get_language(schema.language).generate_example(schema, time_limit)
        return [CompatibilityFinding("breaking", "backward", problem, example=example)]

    for type_name in sorted({*old, *new}):
        if type_name not in old:
            yield SchemaChange("type_added", type_name, None, None, [])
            continue
        old_versions = sorted(old[type_name], key=_get_version_key)
        if type_name not in new:
            latest_schema = old[type_name][old_versions[-1]]
            findings = report_removal(latest_schema, "the type is no longer in the registry")
            yield SchemaChange(
                "type_removed", type_name, None, None, findings, (), (latest_schema, None)
            )
            continue
        new_versions = sorted(new[type_name], key=_get_version_key)
        for old_version, new_version in _pair_versions(old_versions, new_versions):
            old_schema = old[type_name][old_version]
            if new_version is None:
                findings = report_removal(old_schema, "messages with this version are rejected")
                yield SchemaChange(
                    "version_removed",
                    type_name,
                    old_version,
                    None,
                    findings,
                    (),
                    (old_schema, None),
                )
                continue
            new_schema = new[type_name][new_version]
            is_other_version = _get_version_key(old_version) != _get_version_key(new_version)
            if (
                is_other_version
                or old_schema.routing_keys != new_schema.routing_keys
                or not are_definitions_equal(old_schema, new_schema)
            ):
                yield compare_definitions(old_schema, new_schema, directions, time_limit)._replace(
                    kind="version_added" if is_other_version and new_version else "edited",
                    type=type_name,
                    old_version=old_version or None,
                    new_version=new_version or None,
                )


def _compare_headers(
    old: SchemaDefinition | None,
    new: SchemaDefinition | None,
    directions: Sequence[Direction],
    time_limit: float,
) -> list[CompatibilityFinding]:
    """Compare two `headers` schemas. A type without one sends and accepts every header table."""
    directions = [name for name in directions if (new if name == "backward" else old)]
    if not directions:
        return []
    any_table = create_definition(
        "", "", DEFAULT_ENGINE, create_standalone_bundle({"type": "object"})
    )
    findings = get_language(any_table.language).compare_schemas(
        old or any_table, new or any_table, directions, time_limit
    )
    return [finding._replace(problem=f"in the headers, {finding.problem}") for finding in findings]


def _covers_pattern(outer: str, inner: str) -> bool:
    """Return True only if the channel pattern `outer` matches every routing key of `inner`."""
    outer_words, inner_words = outer.split("."), inner.split(".")
    return len(outer_words) == len(inner_words) and all(
        outer_word == inner_word or (inner_word != "#" and _WILDCARD_WORD.fullmatch(outer_word))
        for outer_word, inner_word in zip(outer_words, inner_words, strict=True)
    )


def _pair_versions(
    old_versions: list[str], new_versions: list[str]
) -> Iterator[tuple[str, str | None]]:
    """Pair each new version with the same or nearest earlier old one, and removed ones with None.

    Both lists must be in ascending order.
    """
    if new_versions == [""]:
        yield from ((version, "") for version in old_versions)
        return
    new_keys = set(map(_get_version_key, new_versions))
    for version in old_versions:
        if version and _get_version_key(version) not in new_keys:
            yield version, None
    for new_version in new_versions:
        new_key = _get_version_key(new_version)
        earlier = [version for version in old_versions if _get_version_key(version) <= new_key]
        yield earlier[-1] if earlier else old_versions[0], new_version


def _get_version_key(version: str) -> VersionNumber:
    return parse_version(version) or ()
