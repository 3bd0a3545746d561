"""Contexts, reference names, deleted versions and extra headers at a Confluent registry."""

import uuid

import pytest

from proxy.config.model import InvalidSettingsError
from testkit.fake_registry import make_error_response
from tests.registry.test_confluent_source import create_remote_fixture, get_outcomes


def encode_with_id(row):
    return b"\0" + row["id"].to_bytes(4) + b"5"


def encode_with_guid(row):
    return b"\1" + uuid.UUID(row["guid"]).bytes + b"5"


@pytest.mark.parametrize("encode", [None, encode_with_id, encode_with_guid])
async def test_reference_inherits_context_of_its_parent(server, encode):
    server.register_schema("money", {"maximum": 0})
    server.register_schema(":.prod:money", {"minimum": 1})
    row = server.register_schema(":.prod:price", {"$ref": "m"}, references=[("m", "money", 1)])
    options = {"format": "confluent"} if encode else {}
    body = encode(row) if encode else b"5"
    async with create_remote_fixture(server, {"subject": ":.prod:{type}"}, **options) as fixture:
        outcomes = await get_outcomes(fixture, body, body[:-1] + b"0", type="price")
    assert outcomes == ["valid", "schema_violation"]


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("./money.json", "money.json"),
        ("money.json", "./money.json"),
        ("./money.json#/$defs/positive", "money.json"),
    ],
)
async def test_reference_resolves_in_each_spelling_that_confluent_accepts(server, reference, name):
    server.register_schema("money", {"minimum": 1, "definitions": {"positive": {"minimum": 1}}})
    server.register_schema("price", {"$ref": reference}, references=[(name, "money", 1)])
    async with create_remote_fixture(server) as fixture:
        assert await get_outcomes(fixture, 5, 0, type="price") == ["valid", "schema_violation"]


@pytest.mark.parametrize("encode", [encode_with_id, encode_with_guid])
@pytest.mark.parametrize(
    ("accepted", "expected"),
    [
        ("latest", ["unknown_type", "unknown_type", "valid", "unknown_type"]),
        ([3], ["unknown_type", "unknown_type", "valid", "unknown_type"]),
        ("any", ["valid"] * 4),
    ],
)
async def test_accepted_versions_apply_to_deleted_versions_and_guids(
    server, encode, accepted, expected
):
    rows = [server.register_schema("price", {"minimum": number}) for number in range(4)]
    rows[0]["deleted"] = rows[3]["deleted"] = True
    registry = {"versions": {"price": accepted}}
    async with create_remote_fixture(server, registry, format="confluent") as fixture:
        assert await get_outcomes(fixture, *map(encode, rows)) == expected


async def test_id_with_unlisted_version_stays_pending_when_versions_are_restricted(server):
    row = server.register_schema("price", {})
    server.response_override = lambda path: path.endswith("/versions") and make_error_response(403)
    registry = {"versions": {"price": [2]}}
    async with create_remote_fixture(server, registry, format="confluent") as fixture:
        assert await get_outcomes(fixture, encode_with_id(row)) == ["pending"]
        assert "registry.versions requires" in str(fixture.service.get_last_error())


async def test_configured_headers_are_sent_with_the_token(server):
    server.authorization = "Bearer t"
    registry = {"token": "t", "headers": {"target-sr-cluster": "lsrc-1"}}
    async with create_remote_fixture(server, registry) as fixture:
        assert await get_outcomes(fixture, {"id": 1, "amount": 1}) == ["valid"]
    assert server.last_headers["target-sr-cluster"] == "lsrc-1"


@pytest.mark.parametrize("headers", [{"a b": "c"}, {"a": "b\r\nc: d"}, {"authorization": "x"}])
def test_invalid_header_is_a_settings_error(server, headers):
    with pytest.raises(InvalidSettingsError, match="header"):
        create_remote_fixture(server, {"token": "t", "headers": headers})
