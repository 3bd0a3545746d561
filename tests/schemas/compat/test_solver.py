import json
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.schemas.compat import schema_generator
from tests.schemas.compat.helpers import compile_validator, find_incompatibilities

RNG = random.Random(0)
MESSAGES = [schema_generator.generate_message(RNG) for _ in range(1500)]


def compare_and_verify(sender, receiver):
    """Return the overall status, after verifying each example or every generated message."""
    findings = find_incompatibilities(sender, receiver, ["backward"])
    sender_accepts, receiver_accepts = compile_validator(sender), compile_validator(receiver)
    for example in (
        json.loads(finding.example) for finding in findings if finding.severity == "breaking"
    ):
        assert sender_accepts(example) and not receiver_accepts(example)
    if not findings:
        rejected = (
            message
            for message in MESSAGES
            if sender_accepts(message) and not receiver_accepts(message)
        )
        assert [
            message
            for message in rejected
            if schema_generator.declares_all_names(sender, [sender], message)
        ] == []
    return min((finding.severity for finding in findings), default="compatible")


def test_compatible_pair_has_no_counterexample_with_only_declared_names():
    status_counts = Counter()

    @settings(max_examples=500)
    @given(st.randoms(use_true_random=True))
    def check_pair(rng):
        old, new = schema_generator.generate_schema_pair(rng)
        status_counts.update([compare_and_verify(old, new), compare_and_verify(new, old)])

    check_pair()
    # Reporting every pair as undecided would also be sound, so check the distribution.
    assert status_counts["compatible"] > 500 and status_counts["breaking"] > 100
    assert status_counts["undecided"] < 15
