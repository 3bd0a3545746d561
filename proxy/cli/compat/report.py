"""Merges the findings of all types, and gives each a stable id and a source location."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from proxy.cli.compat.schema_set import SchemaSet
from proxy.common.json_pointer import join_pointer
from proxy.schemas.base import CompatibilityFinding
from proxy.schemas.compatibility import SchemaChange
from proxy.schemas.source_map import SourceLocation

FINDING_ID_LENGTH = 12


@dataclass
class FindingGroup:
    """One finding about one keyword, with its occurrence in each schema that uses the keyword."""

    occurrences: list[tuple[SchemaChange, CompatibilityFinding]]
    id: str
    location: SourceLocation
    """In the new schemas, or in the old ones for a removed type or version."""
    is_accepted: bool

    @property
    def finding(self) -> CompatibilityFinding:
        """The first occurrence, which represents the group."""
        return self.occurrences[0][1]

    @property
    def status(self) -> str:
        """The severity, or `accepted`."""
        return "accepted" if self.is_accepted else self.finding.severity


@dataclass
class CompatibilityReport:
    """The result of one run of `compat`."""

    mode: str
    changes: list[SchemaChange]
    groups: list[FindingGroup]
    warnings: list[str] = field(default_factory=list)
    """The warnings that concern no single change."""

    def count_findings(self) -> Counter[str]:
        """Count the groups that are not warnings, by status."""
        return Counter(group.status for group in self.groups if group.finding.severity != "warning")

    @property
    def verdict(self) -> str:
        """The most severe status, or `compatible` without findings."""
        counts = self.count_findings()
        statuses = (status for status in ("breaking", "undecided", "accepted") if counts[status])
        return next(statuses, "compatible")

    @property
    def is_success(self) -> bool:
        """Whether every finding is accepted."""
        return self.verdict in ("compatible", "accepted")


def group_findings(
    changes: list[SchemaChange], old: SchemaSet, new: SchemaSet, accepted_ids: Collection[str]
) -> list[FindingGroup]:
    """Return one group for each distinct finding, in the order of first occurrence."""
    occurrences_by_key: dict[str, list[tuple[SchemaChange, CompatibilityFinding]]] = {}
    for change in changes:
        for finding in change.findings:
            key = _build_key(change, finding, old, new)
            occurrences_by_key.setdefault(key, []).append((change, finding))
    groups = []
    for key, occurrences in occurrences_by_key.items():
        digest = hashlib.sha256(key.encode())
        if occurrences[0][1].severity == "undecided":
            # The finding does not describe the edit, so its id must not cover a later one.
            for definition in (item for change, _ in occurrences for item in change.definitions):
                for schema in filter(None, (definition, definition and definition.headers)):
                    digest.update(schema.bundle)
        finding_id = digest.hexdigest()[:FINDING_ID_LENGTH]
        location = _locate_finding(*occurrences[0], old, new)
        groups.append(FindingGroup(occurrences, finding_id, location, finding_id in accepted_ids))
    return groups


def _build_key(
    change: SchemaChange, finding: CompatibilityFinding, old: SchemaSet, new: SchemaSet
) -> str:
    """Identify `finding` independently of line numbers and of the types that share its keyword."""
    if finding.schema_pointer is None:
        subject = [change.kind, change.type, change.old_version, finding.pointer]
    else:
        old_definition, new_definition = change.definitions
        is_in_old = finding.direction == "forward" and finding.severity != "warning"
        schemas, definition = (old, old_definition) if is_in_old else (new, new_definition)
        assert definition
        subject = [schemas.qualify_pointer(definition, finding.schema_pointer)]
    fields = finding.severity, finding.direction, finding.problem, finding.property_name
    return json.dumps([*fields, *subject])


def _locate_finding(
    change: SchemaChange, finding: CompatibilityFinding, old: SchemaSet, new: SchemaSet
) -> SourceLocation:
    old_definition, new_definition = change.definitions
    if new_definition is None:
        assert old_definition
        return old.locate_pointer(old_definition, "#")
    if finding.location:
        return new.prefix_location(finding.location)
    schema_pointer = finding.schema_pointer or "#"
    parent_pointer, _, keyword = schema_pointer.rpartition("/")
    is_added_property = finding.direction == "forward" and keyword == "additionalProperties"
    if is_added_property and finding.property_name is not None:
        schema_pointer = parent_pointer + join_pointer(["properties", finding.property_name])
    return new.locate_pointer(new_definition, schema_pointer)
