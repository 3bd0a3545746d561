"""Prints a compatibility report as text, JSON, Markdown or GitHub Actions annotations."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from proxy.cli.common import escape_control_characters, print_json, print_line
from proxy.cli.compat.git_snapshot import find_repository_path
from proxy.cli.compat.report import CompatibilityReport, FindingGroup
from proxy.schemas.base import CompatibilityFinding
from proxy.schemas.compatibility import SchemaChange

_MAX_PRINTED_EXAMPLE_LENGTH = 400
_COMMAND_DATA_ESCAPES = frozendict({ord("%"): "%25", ord("\n"): "%0A"})
_COMMAND_PROPERTY_ESCAPES = _COMMAND_DATA_ESCAPES | {ord(":"): "%3A", ord(","): "%2C"}
_PROSE_LABELS = ("breaks", "at risk")


def print_text_report(report: CompatibilityReport) -> None:
    """Print each change, followed by the findings that first occur in it."""
    for change in report.changes:
        if change.type is not None:
            print_line(_describe_change(change))
        for warning in change.warnings:
            print_line(f"warning: {warning}")
        for group in report.groups:
            first_change = group.occurrences[0][0]
            if first_change is change:
                print_line(f"{_format_title(group)}: {group.finding.problem}")
                for label, value in _iter_details(group):
                    print_line(f"  {label + ':':9}{value}")
                print_line()
            elif any(other is change for other, _ in group.occurrences):
                print_line(f"  see {group.id} above")
    for warning in report.warnings:
        print_line(f"warning: {warning}")
    print_line(_format_summary(report))


def print_json_report(report: CompatibilityReport) -> None:
    """Print the findings by type in `changes`, and once each in `findings`."""
    occurrences: dict[int, list[tuple[FindingGroup, CompatibilityFinding]]] = {}
    for group in report.groups:
        for change, finding in group.occurrences:
            occurrences.setdefault(id(change), []).append((group, finding))
    print_json(
        {
            "ok": report.is_success,
            "verdict": report.verdict,
            "mode": report.mode,
            "changes": [
                _serialize_change(change, occurrences.get(id(change), []))
                for change in report.changes
            ],
            "findings": [
                _serialize_finding(group, *group.occurrences[0])
                | {"types": sorted({change.type for change, _ in group.occurrences if change.type})}
                for group in report.groups
            ],
            "warnings": report.warnings,
        }
    )


def print_markdown_report(report: CompatibilityReport) -> None:
    """Print GitHub Flavored Markdown. Text from a schema appears only in code spans."""
    lines = ["## Schema compatibility", "", f"**{_format_summary(report)}**", ""]
    for group in report.groups:
        pointer = _format_code(group.finding.pointer or "(root)")
        lines += [f"### {group.status.capitalize()}{_format_direction(group)}: {pointer}", ""]
        for label, value in (("problem", group.finding.problem), *_iter_details(group, 1)):
            text = value if label in _PROSE_LABELS else _format_code(value)
            lines.append(f"- {label.capitalize()}: {text}")
        lines.append("")
    descriptions = [_describe_change(change) for change in report.changes if change.type]
    for title, items in (("Changes", descriptions), ("Warnings", _list_warnings(report))):
        if items:
            lines += [f"### {title}", "", *(f"- {_format_code(item)}" for item in items), ""]
    print("\n".join(lines[:-1]))


def print_github_report(report: CompatibilityReport) -> None:
    """Print one workflow command for each finding and warning, and then the summary."""
    for group in report.groups:
        level = {"accepted": "notice", "warning": "warning"}.get(group.status, "error")
        _print_annotation(
            level,
            [group.finding.problem, *(": ".join(detail) for detail in _iter_details(group, 1))],
            file=find_repository_path(Path(group.location.file)),
            line=str(group.location.line or 1),
            title=_format_title(group),
        )
    for warning in _list_warnings(report):
        _print_annotation("warning", [warning], title="Schema compatibility")
    print_line(_format_summary(report))


def _print_annotation(level: str, lines: list[str], **properties: str) -> None:
    property_text = ",".join(
        f"{name}={escape_control_characters(value).translate(_COMMAND_PROPERTY_ESCAPES)}"
        for name, value in properties.items()
    )
    message = "\n".join(map(escape_control_characters, lines)).translate(_COMMAND_DATA_ESCAPES)
    print(f"::{level} {property_text}::{message}")


def _format_code(text: str) -> str:
    text = escape_control_characters(text)
    delimiter = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text else ""
    return f"{delimiter}{padding}{text}{padding}{delimiter}"


def _format_summary(report: CompatibilityReport) -> str:
    counts = sorted(report.count_findings().items())
    totals = ", ".join(f"{count} {status}" for status, count in counts)
    return f"{report.verdict.capitalize()} in {report.mode} mode{totals and f': {totals}'}."


def _format_direction(group: FindingGroup) -> str:
    return "" if group.finding.severity == "warning" else f" ({group.finding.direction})"


def _format_title(group: FindingGroup) -> str:
    return f"{group.status.upper()}{_format_direction(group)} {group.finding.pointer or '(root)'}"


def _iter_details(group: FindingGroup, min_listed_count: int = 2) -> Iterator[tuple[str, str]]:
    """Yield labels and values. `affects` is included from `min_listed_count` occurrences."""
    finding = group.finding
    if finding.severity != "warning":
        label = "breaks" if finding.severity == "breaking" else "at risk"
        yield label, _describe_affected_party(*group.occurrences[0])
    usages = [_describe_usage(*occurrence) for occurrence in group.occurrences]
    if len(usages) >= min_listed_count and any(usages):
        yield "affects", ", ".join(usages)
    if finding.schema_pointer:
        yield "keyword", finding.schema_pointer
    if example := finding.example:
        if len(example) > _MAX_PRINTED_EXAMPLE_LENGTH:
            example = f"{example[:_MAX_PRINTED_EXAMPLE_LENGTH]}... (truncated; use --json)"
        yield "example", example
    yield "file", str(group.location)
    yield "id", group.id


def _describe_usage(change: SchemaChange, finding: CompatibilityFinding) -> str:
    version = change.new_version or change.old_version
    return " ".join(filter(None, (change.type, version and f"v{version}", finding.pointer)))


def _describe_affected_party(change: SchemaChange, finding: CompatibilityFinding) -> str:
    if finding.direction == "forward":
        return "consumers on the old schema, after producers upgrade"
    if change.kind == "version_added":
        return "consumers that accept only the new version, while old messages arrive"
    return "producers on the old schema, and their in-flight messages"


def _describe_change(change: SchemaChange) -> str:
    old_version, new_version = change.old_version, change.new_version
    baseline = old_version or "the unversioned schema"
    title = {
        "type_added": "new type",
        "type_removed": "type removed",
        "version_added": f"new version {new_version}, compared with {baseline}",
        "version_removed": f"version {old_version} removed",
        "edited": f"version {old_version} edited" if old_version else "edited",
    }[change.kind]
    is_compatible = all(finding.severity == "warning" for finding in change.findings)
    return f"{change.type}: {title}{': compatible' if is_compatible else ''}"


def _list_warnings(report: CompatibilityReport) -> list[str]:
    return report.warnings + [
        f"{change.type}: {warning}" if change.type else warning
        for change in report.changes
        for warning in change.warnings
    ]


def _serialize_finding(
    group: FindingGroup, change: SchemaChange, finding: CompatibilityFinding
) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "verdict": finding.severity,
        "direction": finding.direction,
        "problem": finding.problem,
        "pointer": finding.pointer,
        "schema_pointer": finding.schema_pointer,
        "who": _describe_affected_party(change, finding),
        "id": group.id,
        "accepted": group.is_accepted,
        "file": group.location.file,
        "line": group.location.line,
    }
    # The key is omitted instead of null, because null is a possible example.
    if finding.example is not None:
        fields["example"] = json.loads(finding.example)
    return fields


def _serialize_change(
    change: SchemaChange, occurrences: list[tuple[FindingGroup, CompatibilityFinding]]
) -> dict[str, Any]:
    findings, warnings = [], list(change.warnings)
    for group, finding in occurrences:
        if finding.severity == "warning":
            warnings.append(f"{finding.schema_pointer}: {finding.problem}")
        else:
            findings.append(_serialize_finding(group, change, finding))
    return {
        "kind": change.kind,
        "type": change.type,
        "old_version": change.old_version,
        "new_version": change.new_version,
        "findings": findings,
        "warnings": warnings,
    }
