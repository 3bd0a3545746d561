"""Formats dead letters as lines for a terminal."""

import json
import shutil
import textwrap
from typing import Any

import msgspec

from proxy.cli.common import escape_control_characters
from proxy.dlq.models import LOST_REASON_ERROR
from proxy.dlq.summaries import DeadLetterGroup, format_age

MAX_BODY_LINES = 200
_MAX_LINE_LENGTH = 2000
_LABEL_WIDTH = 16
_MAX_LISTED_PRODUCERS = 5
_MAX_VALUE_LENGTH = 200
_FIXED_LABEL = "passes now"
_FIXED_NOTE = "valid since a schema change; the original error was not recorded"
encode_json = msgspec.json.Encoder(decimal_format="number").encode


def wrap_text(prefix: str, text: str) -> list[str]:
    """Escape `text` and wrap it to the terminal width, with a hanging indent after `prefix`."""
    width = max(shutil.get_terminal_size().columns, len(prefix) + 20)
    text = escape_control_characters(text[:_MAX_LINE_LENGTH]) + "…" * (len(text) > _MAX_LINE_LENGTH)
    return textwrap.wrap(
        text,
        width,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_on_hyphens=False,
    ) or [prefix.rstrip()]


def format_groups(
    groups: list[DeadLetterGroup], now: float, *, show_valid_count: bool = False
) -> list[str]:
    """Format a table with one row for each group, and the group's error and id below the row."""
    lines = [f"{'COUNT':>9}  {'OLDEST':>6}  {'NEWEST':>6}  {'REASON':<17}  TYPE"]
    for group in groups:
        oldest, newest = (
            format_age(now - timestamp) if timestamp else "-"
            for timestamp in (group.oldest_time, group.newest_time)
        )
        is_fixed = group.fixed_count == group.count
        reason = _FIXED_LABEL if is_fixed else escape_control_characters(group.reason[:17])
        prefix = f"{group.count:>9,}  {oldest:>6}  {newest:>6}  {reason:<17.17}  "
        lines += wrap_text(prefix, group.type or "-")
        notes = [_FIXED_NOTE if is_fixed and group.error == LOST_REASON_ERROR else group.error]
        if show_valid_count and group.valid_count:
            quantity = "all" if group.valid_count == group.count else f"{group.valid_count:,}"
            notes.append(f"{quantity} would pass validation now")
        notes.append(
            ", ".join(filter(None, [group.id and f"group {group.id}", _format_producers(group)]))
        )
        for note in filter(None, notes):
            lines += wrap_text(" " * 11, note)
    return lines


def _format_producers(group: DeadLetterGroup) -> str:
    listed = group.producers.most_common(_MAX_LISTED_PRODUCERS)
    text = ", ".join(f"{producer} ({count:,})" for producer, count in listed)
    remaining_count = group.count - sum(count for _, count in listed)
    return f"from {text}" + f", others ({remaining_count:,})" * bool(remaining_count)


def format_sample(group_id: str, sample: dict[str, Any]) -> list[str]:
    """Format the before-and-after preview of one corrected dead letter."""

    def format_value(change: dict[str, Any], side: str) -> str:
        text = encode_json(change[side]).decode() if side in change else "(absent)"
        return text[:_MAX_VALUE_LENGTH] + "…" * (len(text) > _MAX_VALUE_LENGTH)

    message = f"message {sample['message_id']}" if sample["message_id"] else "the first message"
    lines = [f"Before and after, for {message} of group {group_id}:"]
    lines += [
        f"  {change['pointer'][:_MAX_VALUE_LENGTH] or '(body)'}: "
        f"{format_value(change, 'before')} -> {format_value(change, 'after')}"
        for change in sample["changes"]
    ] or ["  no change"]
    if omitted_count := sample["omitted_change_count"]:
        lines.append(f"  and {omitted_count:,} more")
    return [*lines, ""]


def format_details(details: dict[str, Any]) -> list[str]:
    """Format one result of `DeadLetterService.get_details` as labelled rows and the body."""
    validation = {True: ["valid"], None: ["not validated"]}.get(details["passes"]) or [
        ": ".join(filter(None, (error["pointer"], error["rule"]))) for error in details["errors"]
    ]
    original_error = [] if details["error"] in (None, *validation) else [details["error"]]
    first_failure = f", the first at {details['first_failure']}" if details["first_failure"] else ""
    source = f"not in the settings: {details['source']}" if details["source"] else "unknown"
    labelled_properties = {"message_id", "correlation_id"} | (
        {"type"} if details["type"] else set()
    )
    is_fixed = details["passes"] and details["error"] == LOST_REASON_ERROR
    rows: dict[str, Any] = {
        "Message id": details["message_id"] or "none",
        "Correlation id": details["correlation_id"],
        "Type": details["type"],
        "Producer": details["producer"],
        "Trace id": details["trace_id"],
        "Group": details["group"],
        "Source": details["route"] or source,
        "Queue": details["queue"] + (f", owned by {details['owner']}" if details["owner"] else ""),
        "Published to": f"exchange {details['exchange']!r}, key {details['routing_key']!r}",
        "Dead-lettered": details["time"]
        and f"{details['time']}, {format_age(details['age_seconds'])} ago",
        "Reason": [_FIXED_LABEL, _FIXED_NOTE] if is_fixed else [details["reason"], *original_error],
        "Validation": validation,
        "Attempts": details["attempts"] and f"{details['attempts']}{first_failure}",
        "Caller": details["replied"] and "received an error reply",
        "History": [
            f"{entry['queue']}: {entry['reason']} ×{entry['count']}, "
            f"{entry['time'] or 'time unknown'}"
            for entry in details["history"]
        ],
        "Properties": [
            f"{name}: {value}"
            for name, value in details["properties"].items()
            if name not in labelled_properties
        ],
        "Headers": [
            f"{name}: {_format_header_value(value)}" for name, value in details["headers"].items()
        ],
        "Body": f"{details['bytes']:,} bytes",
    }
    if details["withheld"]:
        rows["Body"] += f", redacted because {details['withheld']}; --reveal shows it"
    lines = []
    for label, content in rows.items():
        values = content if isinstance(content, list) else filter(None, [content])
        for index, text in enumerate(values):
            lines += wrap_text(f"{'' if index else label:<{_LABEL_WIDTH}}", text)
    return lines if details["withheld"] else lines + _format_body(details["body"])


def _format_header_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _format_body(body: Any) -> list[str]:
    text = body if isinstance(body, str) else msgspec.json.format(encode_json(body)).decode()
    *visible_lines, remainder = [*text.split("\n", MAX_BODY_LINES), ""][: MAX_BODY_LINES + 1]
    lines = [f"  {line[:_MAX_LINE_LENGTH]}" for line in visible_lines]
    if remainder or any(len(line) > _MAX_LINE_LENGTH for line in visible_lines):
        lines.append("  … truncated; --json prints the whole body")
    return lines
