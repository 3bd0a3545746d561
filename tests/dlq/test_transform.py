"""Corrections with jq: exact numbers, limits, `correctable` and the masked preview."""

import contextlib
import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.dlq.changes import apply_change, iter_changes
from proxy.dlq.patch import Patch, PatchError
from proxy.dlq.transform import MAX_CONSECUTIVE_CRASHES, Transform, TransformEvaluator
from tests.environment import ORDER_SCHEMA

CARD = "4111222233334444"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("abc"), values),
    max_leaves=8,
)


async def evaluate_transform(expression, document, correctable=("",)):
    async with contextlib.aclosing(TransformEvaluator(Transform(expression), 4096)) as evaluator:
        return await evaluator.apply_to_document(document, list(correctable))


@settings(derandomize=True, deadline=None)
@given(JSON_VALUES, JSON_VALUES)
def test_applying_changes_yields_second_document(before, after):
    for change in list(iter_changes(before, after)):
        before = apply_change(before, change)
    assert before == after


async def test_numbers_stay_exact_and_environment_is_empty(monkeypatch):
    monkeypatch.setenv("AMQP_URL", "secret")
    rate = Decimal("0.1234567890123456789012345")
    document = {"id": "9007199254740993", "rate": rate, "cents": 19.99}
    expression = (
        ".id |= tonumber | .copy = .rate | .cents |= (. * 100 | round) | .env = [env, $ENV]"
    )
    assert await evaluate_transform(f"{expression} # comment", document) == {
        "id": 9007199254740993,
        "rate": rate,
        "copy": rate,
        "cents": 1999,
        "env": [{}, {}],
    }


@pytest.mark.parametrize(
    ("expression", "expected_error"),
    [
        (".a = .id + 1", "which jq rounds"),
        (".a = 19.99 * 100", "which jq rounds"),
        (".a = error(.card)", "raises an error"),
        ("empty", "no result"),
        ("repeat(.)", "more than one result"),
        ('.a = "x" * 5000', "larger than limits.body"),
        ('"x" * 2000000000', "memory limit"),
        (".id = 1", "/id is not correctable"),
        (".[.card] = 1", r"/\* is not correctable"),
        (".a |=", "not a jq expression"),
        (".) | (.", "not a jq expression"),
        ('include "module"; .', "not a jq expression: syntax error"),
    ],
)
async def test_failed_transform_names_cause_without_values(expression, expected_error):
    with pytest.raises(PatchError, match=expected_error) as error:
        await evaluate_transform(expression, {"id": 9007199254740993, "card": CARD}, ["/a"])
    assert CARD not in str(error.value)


async def test_time_limit_skips_one_document_and_then_all():
    transform = Transform("until(. == 0; .)")
    async with contextlib.aclosing(TransformEvaluator(transform, 4096)) as evaluator:
        for timeout_count in (1, MAX_CONSECUTIVE_CRASHES):
            assert await evaluator.apply_to_document(0, []) == 0
            for _ in range(timeout_count):
                with pytest.raises(PatchError, match="time limit"):
                    await evaluator.apply_to_document(1, [])
        with pytest.raises(PatchError, match="not evaluated"):
            await evaluator.apply_to_document(0, [])


def test_preview_masks_moved_values_and_replay_corrects_bodies(environment, dlq):
    properties = {**ORDER_SCHEMA["properties"], "card": {"x-gdpr-sensitive": True}}
    properties |= {
        "note": {"type": "string"},
        "index": {"properties": {"key": {"type": "integer"}}},
    }
    environment.write_schema("order.created", {**ORDER_SCHEMA, "properties": properties})
    dlq.set_correctable("/amount", "/note", "/index")
    dlq.declare_topology()
    body = b'{"id":9007199254740993,"amount":"9.50","card":"%b","index":{}}' % CARD.encode()
    dlq.publish_dead_letters([body, b'{"id":2,"amount":"free"}'])
    flags = "--transform", ".amount |= tonumber | .note = .card[:8] | .index[.card] = 1"

    preview = dlq.run_command("replay", *flags).stdout
    assert '/amount: "9.50" -> 9.5' in preview and '/note: (absent) -> "***"' in preview
    assert "4111" not in preview + json.dumps(dlq.run_json("replay", *flags))
    assert '-> "41112222"' in dlq.run_command("replay", *flags, "--reveal").stdout
    assert "syntax error" in dlq.run_command("replay", "--transform", ".a |=", exit_code=2).stderr

    outcomes = dlq.run_json("replay", "--transform", ".amount |= tonumber", "--yes", exit_code=1)
    assert sorted(outcome["outcome"] for outcome in outcomes) == ["replayed", "stays"]
    assert environment.channel.basic_get("billing", True)[2] == body.replace(b'"9.50"', b"9.5")
    assert environment.get_queue_depth("orders.dead") == 1


@pytest.mark.parametrize("duplicate_keys", ["reject", "last"])
def test_correction_skips_body_with_duplicate_key(environment, dlq, duplicate_keys):
    dlq.set_correctable("/amount", duplicate_keys=duplicate_keys)
    dlq.declare_topology()
    dlq.publish_dead_letters([b'{"id":1,"id":2,"amount":"3"}'])
    patch_file = environment.directory / "patch.json"
    patch_file.write_text('[{"op": "add", "path": "/amount", "value": 3}]')
    for flags in (("--patch", patch_file), ("--transform", ".amount = 3")):
        [outcome] = dlq.run_json("replay", *flags, "--yes", exit_code=1)
        assert "duplicate key" in outcome["why"]
    assert environment.get_queue_depth("billing") == 0


def test_patch_with_duplicate_key_is_malformed():
    with pytest.raises(PatchError, match="duplicate key"):
        Patch(b'[{"op": "add", "path": "/amount", "value": 3, "value": 4}]')
