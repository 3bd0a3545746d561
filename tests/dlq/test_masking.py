"""Masking fails closed. These tests need no broker."""

import asyncio
import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.loader import load_settings
from proxy.dlq.inspector import DeadLetterInspector
from proxy.dlq.masking import DeadLetterMasker, mask_headers
from proxy.dlq.models import DeadLetter
from proxy.validation_service.service import ValidationService
from testkit.fake_registry import FakeSchemaRegistry
from tests.environment import make_route
from tests.validation.helpers import DRAFT_2020, make_message, write_files

SECRET = "4111-ana-1111"
SENSITIVE = {"x-gdpr-sensitive": True}
INTEGER_MAP = {"additionalProperties": {"type": "integer"}}
PERSON = {"properties": {"id": {"type": "integer"}, "card": SENSITIVE}}


class MaskerFixture:
    """A masker for one route, with its own event loop."""

    def __init__(self, directory, schema=None, registry=None, **route):
        settings = {
            "broker": {"url": "amqp://127.0.0.1"},
            "registry": registry or {"path": "schemas"},
            "routes": [make_route(**route)],
        }
        write_files(directory, {"gate.yaml": settings, "schemas/order.json": schema or {}})
        self._settings = load_settings(directory / "gate.yaml")
        self._runner = asyncio.Runner()
        self._service = ValidationService(self._settings)
        self.inspector = DeadLetterInspector(self._settings, self._service)
        self._masker = DeadLetterMasker(self._settings, self._service, self.inspector)

    def __enter__(self):
        self._runner.run(self._service.__aenter__())
        return self

    def __exit__(self, *_):
        self._runner.run(self._masker.aclose())
        self._runner.run(self._service.__aexit__())
        self._runner.close()

    def mask_message(self, body, headers=None, before_masking=lambda: None, **properties):
        message, source = (
            make_message(body, headers=headers, **properties),
            self._settings.routes[0],
        )
        dead_letter = DeadLetter("orders.dead", message, message, {}, source)
        validator = self.inspector.get_validator(source)
        dead_letter.apply_validation_result(
            self._runner.run(self.inspector.validate_message(validator, message))
        )
        before_masking()
        return self._runner.run(self._masker.mask_content(dead_letter, headers or {}))


@pytest.mark.parametrize(
    ("schema", "body", "expected_body"),
    [
        (PERSON, {"id": 1, "crad": SECRET}, {"id": 1, "crad": "***"}),
        (PERSON | {"additionalProperties": {"type": "string"}}, {"crad": SECRET}, {"crad": "***"}),
        (PERSON, {"id": {SECRET: 1}}, {"id": "***"}),
        (
            {"properties": {"totals": INTEGER_MAP, "a": SENSITIVE}},
            {"totals": {"eu": 1}},
            {"totals": {"eu": 1}},
        ),
        (
            {"properties": {"a": INTEGER_MAP | {"propertyNames": SENSITIVE}}},
            {"a": {SECRET: 1}},
            {"a": "***"},
        ),
        (
            {"$schema": DRAFT_2020, "properties": {"a": {"contentSchema": PERSON}}},
            {"a": json.dumps({"card": SECRET})},
            {"a": "***"},
        ),
        (
            {
                "$schema": "http://json-schema.org/draft-04/schema#",
                "definitions": {"person": {"properties": {"card": {}}}},
                "properties": {
                    "a": {
                        "id": "http://example.org/a.json",
                        "definitions": {"person": PERSON},
                        "properties": {"b": {"$ref": "#/definitions/person"}},
                    }
                },
            },
            {"a": {"b": {"id": 1, "card": SECRET}}},
            {"a": {"b": {"id": 1, "card": "***"}}},
        ),
        ({"properties": {"id": {}}}, {"id": 1, "other": [2]}, {"id": 1, "other": [2]}),
    ],
    ids=[
        "misspelled key", "misspelled key under additionalProperties", "undeclared object", "map",
        "propertyNames", "contentSchema", "draft 4 id", "no annotation",
    ],
)  # fmt: skip
def test_only_declared_and_unannotated_values_are_visible(tmp_path, schema, body, expected_body):
    with MaskerFixture(tmp_path, schema) as fixture:
        assert fixture.mask_message(body).body == expected_body


def test_cloudevents_base64_data_is_masked_when_data_is_null(tmp_path):
    encoded = base64.b64encode(json.dumps({"card": SECRET}).encode()).decode()
    event = {"type": "order", "data": None, "data_base64": encoded}
    with MaskerFixture(tmp_path, PERSON, format="cloudevents") as fixture:
        content = fixture.mask_message(event, content_type="application/cloudevents+json")
    assert content.body == {"type": "order", "data": None, "data_base64": "***"}


def test_headers_that_repeat_celery_arguments_are_masked(tmp_path):
    headers = {
        "task": "order",
        "retries": 0,
        "kwargsrepr": "{card=4111-a...}",
        "note": f"for {SECRET}",
    }
    with MaskerFixture(tmp_path, {"items": [{}, PERSON]}, format="celery") as fixture:
        content = fixture.mask_message([[], {"id": 1, "card": SECRET}, {}], headers)
        assert content.headers == headers | {"kwargsrepr": "***", "note": "***"}
        assert set(fixture.mask_message(b"[[], {", headers).headers.values()) == {"***"}


@pytest.mark.parametrize(
    "value",
    [
        SECRET.upper(),
        SECRET[:8] + "...",
        [{"a": SECRET}],
        {SECRET: 1},
        json.dumps({"a": "Zoë"}),
        42,
        repr(json.dumps("Zoë")),
    ],
)
def test_header_with_altered_copy_of_masked_value_is_masked(value):
    headers = {"copy": value, "tenant": "acme"}
    assert mask_headers(headers, [SECRET, {"name": "Zoë"}, 42]) == {"copy": "***", "tenant": "acme"}


def test_annotation_in_excluded_registry_version_applies(tmp_path):
    body = {"id": 1, "card": SECRET}
    with FakeSchemaRegistry() as server:
        server.register_schema("order", PERSON)
        server.register_schema("order", {"properties": {"id": {}, "card": {}}})
        registry = {"url": server.url, "subject": "{type}", "versions": {"order": "latest"}}
        with MaskerFixture(tmp_path, registry=registry) as fixture:
            assert fixture.mask_message(body).body == {"id": 1, "card": "***"}
        with MaskerFixture(tmp_path, registry=registry) as fixture:
            assert fixture.mask_message(body, before_masking=server.start_outage).body is None
            assert fixture.inspector.registry_error


ORDER_SCHEMA = {
    "properties": {
        "id": {"type": "integer"},
        "buyer": {"$ref": "#/definitions/person"},
        "guests": {"items": {"$ref": "#/definitions/person"}},
    },
    "definitions": {"person": PERSON},
}
KEYS = st.sampled_from(["buyer", "Buyer", "guests", "card", "crad", "data", "", "a/~"])
"""Excludes `id`, the only location at which the schema declares a visible scalar."""
RESHAPED_SECRETS = st.recursive(
    st.sampled_from([SECRET, {"id": 1, "buyer": {"card": SECRET}}, {"id": [SECRET]}]),
    lambda children: (
        st.lists(children, min_size=1, max_size=3)
        | st.dictionaries(KEYS, children, min_size=1, max_size=3)
        | children.map(json.dumps)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("envelope", ["plain", "nestjs"])
def test_no_reshaping_of_message_reveals_secret(tmp_path, envelope):
    with MaskerFixture(tmp_path, ORDER_SCHEMA, format=envelope) as fixture:

        @given(RESHAPED_SECRETS, KEYS, st.sampled_from([repr, json.dumps, lambda value: value]))
        def check_reshaping(payload, sibling_key, serialize):
            body = payload
            if envelope == "nestjs":
                body = {"pattern": "order", "data": payload, sibling_key: payload}
            content = fixture.mask_message(body, {"copy": serialize(payload)})
            assert SECRET not in json.dumps(content)

        check_reshaping()
        order = {"id": 1, "guests": [{"id": 2, "card": SECRET}]}
        body = {"pattern": "order", "data": order} if envelope == "nestjs" else order
        assert '{"id": 2, "card": "***"}' in json.dumps(fixture.mask_message(body).body)
