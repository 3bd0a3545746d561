"""`python -m bench.inference`: prints how many valid messages pass and mutations are caught."""

import argparse
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import jsonschema_rs as rs
from genson import SchemaBuilder

from bench.implementations import install_node_peer
from bench.inference.generators import Shape
from bench.inference.mutations import create_mutations, create_oracle
from bench.inference.shapes import HELD_OUT_SHAPES, TUNED_SHAPES
from proxy.schemas.json_schema.inference import infer_schema

PEERS = Path(__file__).parent / "peers"
SAMPLE_COUNT = 1000
UNSEEN_COUNT = 5000
MUTATION_COUNT = 1000


class Trial(NamedTuple):
    samples: list
    unseen: list
    mutations: list


def infer_with_gate(samples: list) -> dict:
    payloads = [json.dumps(sample).encode() for sample in samples]
    return infer_schema(lambda: payloads).schema


def infer_with_genson(samples: list) -> dict:
    builder = SchemaBuilder("http://json-schema.org/draft-07/schema#")
    for sample in samples:
        builder.add_object(sample)
    return builder.to_schema()


def infer_with_quicktype(samples: list) -> dict:
    command = [install_node_peer(PEERS), PEERS / "quicktype.js"]
    text = "\n".join(map(json.dumps, samples))
    schema = json.loads(subprocess.check_output(command, input=text, text=True))
    # quicktype declares draft 6, in which `uuid` and `date` are not formats.
    return schema | {"$schema": "https://json-schema.org/draft/2019-09/schema"}


TOOLS = {"infer": infer_with_gate, "genson": infer_with_genson, "quicktype": infer_with_quicktype}


def compile_schema(schema: dict) -> Callable[[Any], bool]:
    return rs.validator_for(schema, validate_formats=True).is_valid


def generate_trial(shape: Shape, seed: int, unseen_count: int = UNSEEN_COUNT) -> Trial:
    random = Random(seed)
    samples = [shape.generate(random) for _ in range(SAMPLE_COUNT)]
    unseen = [shape.generate(random) for _ in range(unseen_count)]
    is_valid = compile_schema(shape.schema)
    assert all(map(is_valid, unseen))
    return Trial(samples, unseen, create_mutations(unseen, is_valid, MUTATION_COUNT, random))


def split_trial(path: Path, seed: int) -> Trial:
    """Shuffle a JSON Lines file, and take at most two thirds of it as samples."""
    random = Random(seed)
    messages = [json.loads(line) for line in path.read_bytes().splitlines()]
    random.shuffle(messages)
    sample_count = min(SAMPLE_COUNT, len(messages) * 2 // 3)
    samples, unseen = messages[:sample_count], messages[sample_count:]
    mutations = create_mutations(unseen, create_oracle(messages), MUTATION_COUNT, random)
    return Trial(samples, unseen, mutations)


def measure_tool(infer: Callable[[list], dict], trial: Trial) -> tuple[float, float]:
    """Return the percentages of unseen messages that pass and of mutations that are rejected."""
    is_valid = compile_schema(infer(trial.samples))
    return 100 * fmean(map(is_valid, trial.unseen)), 100 - 100 * fmean(
        map(is_valid, trial.mutations)
    )


def print_row(name: str, results: list[list[tuple[float, float]]]) -> None:
    """Print the mean of `results`, each of which has the two percentages for every tool."""
    cells = [
        f"{fmean(pair[0] for pair in pairs):.2f} / {fmean(pair[1] for pair in pairs):.1f}"
        for pairs in zip(*results, strict=True)
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def iter_trials(source: Shape | Path, seed_count: int) -> Iterator[Trial]:
    for seed in range(seed_count):
        yield (
            split_trial(source, seed) if isinstance(source, Path) else generate_trial(source, seed)
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.inference", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="JSON Lines files instead of shapes")
    parser.add_argument("--tuned", action="store_true", help="use the shapes that were tuned on")
    parser.add_argument("--seeds", type=int, default=3, help="trials for each shape or file (3)")
    options = parser.parse_args()
    sources = {path.stem: path for path in options.files} or (
        TUNED_SHAPES if options.tuned else HELD_OUT_SHAPES
    )
    print(f"| Valid passed % / mutations caught % | {' | '.join(TOOLS)} |")
    print("|---" * (len(TOOLS) + 1) + "|")
    all_results = []
    for name, source in sources.items():
        results = [
            [measure_tool(infer, trial) for infer in TOOLS.values()]
            for trial in iter_trials(source, options.seeds)
        ]
        print_row(name, results)
        all_results += results
    print_row("Mean", all_results)


if __name__ == "__main__":
    main()
