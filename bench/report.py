"""Markdown tables of the results, and their insertion into the performance page."""

import operator
import re
import statistics
import sys
from collections.abc import Collection
from pathlib import Path

from bench import scenarios
from bench.causes import CAUSES
from bench.chart import render_chart
from bench.results import Results

NAMES = {
    "gate": "amqp-gate",
    "ceiling": "amqp-gate, no validation",
    "node": "Node",
    "shovel": "Shovel",
    "gate-baseline": "Previous release",
    "tcp-proxy": "TCP proxy",
    "edge": "amqp-gate, exchange guard",
    "queue-edge": "amqp-gate, queue guard",
    "version": "`--version`",
    "dlq": "`dlq list`",
    **{name: f"`{name}`" for name in ("check", "validate", "compat")},
    "version-baseline": "`--version`, previous release",
    **{f"{name}-baseline": f"`{name}`, previous release" for name in ("check", "validate")},
}
HEADINGS = {
    "rate": "msg/s",
    "cpu": "CPU µs/msg",
    "broker": "Broker µs/msg",
    "rss": "Peak RSS MiB",
    "p50": "p50 ms",
    "p99": "p99 ms",
    "max": "Worst ms",
    "+p50": "Added p50 ms",
    "+p99": "Added p99 ms",
    "added": "Added µs",
    "ready": "Ready s",
    "idle": "Idle CPU %",
    "seconds": "Start to exit s",
    "list": "`dlq list` s",
    "list_again": "Second `dlq list` s",
    "bare_list": "Bare client s",
    "bare_list_again": "Bare client, second s",
    "replay": "`dlq replay` s",
}
TABLES = {
    "relay": (scenarios.RELAY, "rate cpu broker rss"),
    "binary": (scenarios.BINARY, "rate cpu broker rss"),
    "latency": (scenarios.LATENCY, "p50 p99 +p50 +p99 max cpu"),
    "edge": (scenarios.EDGE, "rate cpu rss added"),
    "start": (scenarios.START, "ready idle rss seconds"),
    "dead-letters": (
        scenarios.DEAD_LETTERS,
        "list bare_list list_again bare_list_again replay rss",
    ),
}
_RELATIONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}


def format_number(value: float) -> str:
    """Format `value` with at most three significant digits."""
    size = abs(value)
    return f"{float(f'{value:.3g}'):,.{0 if size >= 100 else 1 if size >= 10 else 2}f}"


def _format_values(values: list[float]) -> str:
    if not values:
        return ""
    spread = (
        f" ({format_number(min(values))} to {format_number(max(values))})" if values[1:] else ""
    )
    return format_number(statistics.median(values)) + spread


def _format_table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join(f"| {' | '.join(row)} |" for row in lines)


def _format_figures(
    results: Results, group: dict, figures: list[str], selected: Collection[str]
) -> str:
    rows = []
    for name in filter(selected.__contains__, group):
        order = dict.fromkeys(
            [*group[name].implementations.split(), *results.scenarios.get(name, {})]
        )
        for index, implementation in enumerate(
            candidate for candidate in order if results.get_entry(name, candidate)
        ):
            entry = results.get_entry(name, implementation)
            label = NAMES.get(implementation, implementation)
            label += "" if entry["scale"] == 1 else f" (at scale {entry['scale']})"
            columns = [
                _format_values(results.get_values(name, implementation, figure))
                for figure in figures
            ]
            rows.append(["" if index else group[name].title, label, *columns])
    return _format_table(
        ["Workload", "Implementation", *(HEADINGS[figure] for figure in figures)], rows
    )


def _format_target(results: Results, target: scenarios.Target) -> list[str]:
    row = [target.title, f"{target.relation} {target.bound:.3g}"]
    terms = [figure.split() for figure in (target.figure, target.denominator) if figure]
    values = [results.get_median(*term) for term in terms]
    if None in values:
        return [*row, "", "not measured", ""]
    value, denominator = [*values, 1][:2]
    # Multiply instead of dividing: an added latency can be zero or negative.
    is_met = _RELATIONS[target.relation](value, target.bound * denominator)
    outcome = "met" if is_met else "**missed**"
    sources = [results.get_entry(*term[:2]) for term in terms]
    sources += [results.get_entry(term[0], "direct") for term in terms if term[2].startswith("+")]
    if len({source["run"] for source in sources}) > 1:
        outcome += ", from separate runs"
    if any(source["scale"] != 1 for source in sources):
        outcome += ", not at full scale"
    cause = "" if is_met else CAUSES.get(target.figure, "Not profiled")
    return [*row, format_number(value / denominator) if denominator > 0 else "", outcome, cause]


def build_sections(results: Results, selected: Collection[str]) -> dict[str, str]:
    tables = {
        name: _format_figures(results, group, figures.split(), selected)
        for name, (group, figures) in TABLES.items()
    }
    targets = [
        _format_target(results, target)
        for target in scenarios.TARGETS
        if target.figure.split()[0] in selected
    ]
    return tables | {
        "targets": _format_table(
            ["Figure", "Target", "Measured", "Outcome", "Profiled cause"], targets
        )
    }


def write_page(results: Results, page: Path) -> None:
    """Fill each `<!-- bench:NAME -->` … `<!-- /bench -->`, and add those that the page lacks."""
    if not results.scenarios:
        sys.exit(f"{results.file} contains no results; run the benchmark first")
    chart_file = page.with_suffix(".svg")
    chart_file.write_text(render_chart(_build_panels(results)))
    parts = {
        "chart": f"![Rate, CPU and memory of each relay on 1 kB messages]({chart_file.name})",
        **build_sections(results, results.scenarios),
        "machine": "; ".join(f"{key} {value}" for key, value in results.machine.items()) + ".",
    }
    text = page.read_text() if page.exists() else "# Performance\n"
    for name, part in parts.items():
        block = f"<!-- bench:{name} -->\n{part}\n<!-- /bench -->"
        old = re.search(f"<!-- bench:{name} -->.*?<!-- /bench -->", text, re.DOTALL)
        text = text.replace(old[0], block) if old else f"{text}\n{block}\n"
    page.write_text(text)
    print(f"Wrote {page} and {chart_file}")


def _build_panels(results: Results) -> dict[str, dict[str, tuple[float, str]]]:
    titles = {
        "rate": "Messages a second (more is better)",
        "cpu": "CPU µs a message (less is better)",
        "rss": "Peak memory, MiB (less is better)",
    }
    names = {
        "gate": "amqp-gate",
        "node": "Node, amqplib and ajv",
        "aio-pika": "aio-pika, fastjsonschema",
        "shovel": "Shovel, no validation",
        "ceiling": NAMES["ceiling"],
    }

    def build_bar(implementation: str, figure: str) -> tuple[float, str]:
        if (value := results.get_median("1kb", implementation, figure)) is not None:
            return value, format_number(value)
        return 0, "inside the broker" if results.get_entry(
            "1kb", implementation
        ) else "not measured"

    return {
        title: {names[name]: build_bar(name, key) for name in names}
        for key, title in titles.items()
    }
