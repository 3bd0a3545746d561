import asyncio
import base64
import json
import ssl
import time
import uuid
from types import SimpleNamespace

import pytest
import trustme

from proxy.config.model import InvalidSettingsError
from proxy.registry import metrics
from proxy.registry.confluent import http_client, source
from proxy.registry.errors import RegistryError
from proxy.schemas.result import ValidationStatus
from testkit.fake_registry import FakeSchemaRegistry, make_error_response
from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import (
    INVALID_ORDER,
    VALID_ORDER,
    ValidatorFixture,
    get_outcome,
    make_message,
)

AVRO_SCHEMA = {"type": "record", "name": "Order", "fields": []}


@pytest.fixture(autouse=True)
def _shorten_retry_delays(monkeypatch):
    monkeypatch.setattr(http_client, "_RETRY_DELAYS", (0.001, 0.001))
    monkeypatch.setattr(source, "_INITIAL_PROBE_DELAY", 0.02)
    monkeypatch.setattr(source, "_MAX_PROBE_DELAY", 0.05)


@pytest.fixture
def advance_clock(monkeypatch):
    """Return a function that advances the schema source's clock by one minute."""
    clock = SimpleNamespace(offset=0, monotonic=lambda: time.monotonic() + clock.offset)
    monkeypatch.setattr(source, "time", clock)
    return lambda: setattr(clock, "offset", clock.offset + 60)


def create_remote_fixture(server, registry=(), **validation_settings):
    return ValidatorFixture(
        {"url": server.url, "requests_per_second": 1000, **dict(registry)}, **validation_settings
    )


async def get_outcomes(fixture, *bodies, **properties):
    return [get_outcome(await fixture.validate_with_service(body, **properties)) for body in bodies]


def test_official_confluent_client_works_against_fake_registry(server):
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.schema_registry.error import SchemaRegistryError

    row = server.register_schema("a/b c", {"$ref": "o"}, references=[("o", "order", 1)])
    server.authorization = "Basic " + base64.b64encode(b"me:pw").decode()
    client = SchemaRegistryClient({"url": server.url, "basic.auth.user.info": "me:pw"})
    assert client.get_subjects() == ["a/b c", "order"]
    assert client.get_subjects(offset=1, limit=1) == ["order"]
    assert client.get_versions("order") == [1]
    assert client.get_latest_version("a/b c").schema.references[0].subject == "order"
    assert json.loads(client.get_version("order", 1).schema.schema_str) == ORDER_SCHEMA
    assert client.get_schema(2).schema_str == client.get_schema_by_guid(row["guid"]).schema_str
    assert client.get_schema_versions(2)[0].subject == "a/b c"
    with pytest.raises(SchemaRegistryError) as exc_info:
        client.get_latest_version("other")
    assert exc_info.value.error_code == 40401


async def test_concurrent_messages_share_one_fetch_and_later_messages_use_cache(server):
    async with create_remote_fixture(server) as fixture:
        assert fixture.get_inline_outcome(VALID_ORDER) == "pending"
        assert server.requests == []
        results = await asyncio.gather(
            *(fixture.validate_with_service(VALID_ORDER) for _ in range(200))
        )
        assert set(results) == {fixture.validate_inline(VALID_ORDER)}
        assert (results[0].is_accepted, results[0].type, results[0].version) == (
            True,
            "order",
            "1",
        )
    assert server.requests == ["/subjects/order/versions/latest", "/subjects/order/versions"]


async def test_zero_timeout_starts_fetch_and_returns_pending(server):
    async with create_remote_fixture(server) as fixture:
        assert get_outcome(await fixture.validate_with_service(VALID_ORDER, 0)) == "pending"
        await asyncio.to_thread(wait_until, lambda: fixture.service.type_names)
        assert fixture.get_inline_outcome(VALID_ORDER) == "valid"


async def test_fetch_handles_pagination_base_path_escaped_subjects_and_references():
    with FakeSchemaRegistry("/apis/ccompat/v7", page_size=2) as server:
        server.register_schema("money", False)
        server.register_schema("money", {"minimum": 0}, kind=None)
        server.register_schema("sum", {"$ref": "m.json"}, references=[("m.json", "money", -1)])
        first = {"required": ["id"], "properties": {"amount": {"$ref": "https://x.example/sum"}}}
        for version in range(1, 6):
            schema = first if version == 3 else {"required": ["never"]}
            server.register_schema(
                "a/b é?-value", schema, references=[("https://x.example/sum", "sum", 1)]
            )
        server.register_schema("legacy", ORDER_SCHEMA)
        settings = {"subject": "{type}-value", "subjects": {"order": "legacy"}}
        async with create_remote_fixture(server, settings) as fixture:
            assert (await fixture.validate_with_service(VALID_ORDER, type="a/b é?")).version == "3"
            assert await get_outcomes(fixture, INVALID_ORDER, type="a/b é?") == ["schema_violation"]
            assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]
            assert await fixture.service.check_schemas() == []
            assert fixture.service.type_names == ["a/b é?", "order"]


async def test_prefix_selects_schema_by_id_or_guid(server):
    row = server.register_schema("order", {"required": ["new"]})
    by_id, by_guid = b"\0" + (1).to_bytes(4), b"\1" + uuid.UUID(row["guid"]).bytes
    valid_body, invalid_body = (
        json.dumps(order).encode() for order in (VALID_ORDER, INVALID_ORDER)
    )
    async with create_remote_fixture(server, format="confluent") as fixture:
        result = await fixture.validate_with_service(by_id + valid_body)
        assert (result.is_accepted, result.type, result.version) == (True, "order", "1")
        bodies = (
            by_id + invalid_body,
            by_guid + valid_body,
            by_guid + b'{"new": 1}',
            b"\0\0\0\0\x09{}",
            valid_body,
            b"\0",
        )
        assert await get_outcomes(fixture, *bodies) == [
            *["schema_violation"] * 2,
            *["valid", "unknown_type"],
            *["malformed_body"] * 2,
        ]
        assert (
            fixture.validator.body_accessor.encode_body(make_message(by_id + invalid_body), {})
            == by_id + b"{}"
        )
    async with create_remote_fixture(
        server, {"versions": {"order": "latest"}}, format="confluent"
    ) as fixture:
        result = await fixture.validate_with_service(by_id + valid_body)
        assert (result.reason, result.status) == ("unknown_type", ValidationStatus.INVALID)


@pytest.mark.parametrize("auth_method", ["basic", "in the url", "bearer"])
async def test_authentication_failure_leaves_message_pending_and_logs_no_secret(
    server, tmp_path, capsys, advance_clock, watch_schemas, auth_method
):
    secret = tmp_path / "secret"
    secret.write_text("s3cr:t\r\n")
    server.authorization = "Basic " + base64.b64encode(b"me:s3cr:t").decode()
    settings = {"username": "me", "password_file": secret}
    if auth_method == "in the url":
        settings = {"url": server.url.replace("//", "//me:s3cr%3At@")}
    elif auth_method == "bearer":
        settings, server.authorization = {"token_file": secret}, "Bearer s3cr:t"
    valid_authorization, server.authorization = server.authorization, "other"
    async with watch_schemas(create_remote_fixture(server, settings)) as fixture:
        assert await get_outcomes(fixture, VALID_ORDER) == ["pending"]
        with pytest.raises(RegistryError, match="HTTP 401") as exc_info:
            await fixture.service.check_schemas()
        assert exc_info.value.unreachable
        server.authorization = valid_authorization
        await asyncio.to_thread(wait_until, lambda: metrics.HEALTHY.value)
        assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]
    assert "s3cr" not in f"{exc_info.value} {capsys.readouterr()}"


async def test_tls_verifies_server_and_presents_client_certificate(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    tls = {"ca_file": tmp_path / "ca.pem", "cert_file": tmp_path / "gate.pem"}
    authority.cert_pem.write_to_path(tls["ca_file"])
    authority.issue_cert("gate").private_key_and_cert_chain_pem.write_to_path(tls["cert_file"])
    with FakeSchemaRegistry(tls=context) as server:
        server.register_schema("order", ORDER_SCHEMA)
        async with create_remote_fixture(server, {"tls": tls}) as fixture:
            assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]
        async with create_remote_fixture(server) as fixture:
            with pytest.raises(RegistryError, match="certificate verify failed"):
                await fixture.service.check_schemas()


@pytest.mark.parametrize("status", [408, 429, 500, 503])
async def test_transient_http_error_is_retried(server, status):
    server.response_override = lambda path: (
        make_error_response(status) if len(server.requests) < 3 else None
    )
    async with create_remote_fixture(server) as fixture:
        assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]


async def test_retry_after_header_delays_next_request(server):
    request_times = []

    def throttle_first_request(path):
        request_times.append(time.monotonic())
        return (
            (*make_error_response(429), {"Retry-After": "1"}) if len(request_times) == 1 else None
        )

    server.response_override = throttle_first_request
    async with create_remote_fixture(server) as fixture:
        assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]
    assert request_times[1] - request_times[0] >= 0.95


@pytest.mark.parametrize("failure", ["hang", 503, 429, 404, 200, 302])
async def test_outage_serves_cached_types_and_leaves_others_pending(
    server, advance_clock, watch_schemas, failure
):
    server.register_schema("refund", {})
    async with watch_schemas(
        create_remote_fixture(server, {"timeout": "1s"}, version="header:v")
    ) as fixture:
        assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]
        # A response to a request from before the outage would delay its detection.
        await asyncio.to_thread(wait_until, lambda: not fixture.service._source._active_fetches)
        advance_clock()
        server.response_gate.clear() if failure == "hang" else server.start_outage(failure)
        assert await get_outcomes(fixture, VALID_ORDER, type="refund") == ["pending"]
        assert not metrics.HEALTHY.value
        server.response_gate.clear()
        for properties in ({"type": "refund"}, {"type": "nonexistent"}, {"headers": {"v": 2}}):
            validation = fixture.validate_with_service(VALID_ORDER, timeout=3600, **properties)
            assert get_outcome(await asyncio.wait_for(validation, 0.9)) == "pending"
        assert (
            fixture.get_inline_outcome(VALID_ORDER),
            fixture.get_inline_outcome(INVALID_ORDER),
        ) == (
            "valid",
            "schema_violation",
        )
        server.end_outage()
        await asyncio.to_thread(wait_until, lambda: metrics.HEALTHY.value)
        assert await get_outcomes(fixture, VALID_ORDER, type="refund") == ["valid"]


async def test_check_distinguishes_unreachable_registry_from_invalid_schema(server):
    async with ValidatorFixture({"url": f"http://127.0.0.1:{find_free_port()}"}) as fixture:
        with pytest.raises(RegistryError, match="cannot connect") as exc_info:
            await fixture.service.check_schemas()
        assert exc_info.value.unreachable
    server.register_schema("xml", "<schema/>", kind="XSD")
    server.register_schema("typo", {"format": "datetime"})
    async with create_remote_fixture(server) as fixture:
        typo, unsupported = await fixture.service.check_schemas()
        assert (
            "xml/1: the schemaType XSD is not supported" in unsupported
            and "did you mean date-time" in typo
        )
        server.register_schema("broken", {"type": 5})
        with pytest.raises(RegistryError, match="broken/1: not a valid schema") as exc_info:
            await fixture.service.check_schemas()
        assert not exc_info.value.unreachable


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        ({**AVRO_SCHEMA, "fields": 5}, None),
        ('"Undeclared"', None),
        ("<schema/>", "XSD"),
        ('syntax = "proto3";', "PROTOBUF"),
        ({"type": 5}, "JSON"),
        ({"$ref": "https://x.example/unlisted"}, "JSON"),
    ],
)
async def test_unusable_schema_leaves_messages_pending(server, advance_clock, schema, kind):
    server.register_schema("unusable", schema, kind)
    async with create_remote_fixture(server) as fixture:
        assert await get_outcomes(fixture, VALID_ORDER, "text", type="unusable") == ["pending"] * 2
        assert await get_outcomes(fixture, VALID_ORDER, INVALID_ORDER) == [
            "valid",
            "schema_violation",
        ]
        assert not metrics.HEALTHY.value
        server.register_schema("order", schema, kind)
        advance_clock()
        assert await get_outcomes(fixture, INVALID_ORDER, VALID_ORDER, INVALID_ORDER) == [
            "pending",
            "valid",
            "pending",
        ]


async def test_new_version_is_fetched_before_message_is_rejected(server, advance_clock):
    async with create_remote_fixture(server, version="header:v") as fixture:
        assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]
        for version, properties in ((2, {}), (3, {"headers": {"v": 3}})):
            server.register_schema("order", {"required": [f"v{version}"]})
            advance_clock()
            assert (
                await fixture.validate_with_service({f"v{version}": 1}, **properties)
            ).version == str(version)
        advance_clock()
        server.requests.clear()
        results = await asyncio.gather(
            *(fixture.validate_with_service(INVALID_ORDER, headers={"v": 9}) for _ in range(50))
        )
        assert all(result.status is ValidationStatus.VERSION_NOT_FOUND for result in results)
        assert len(server.requests) == 2


async def test_cache_refreshes_in_background(server, watch_schemas):
    settings = {"refresh": "20ms", "versions": {"order": "latest"}}
    async with watch_schemas(create_remote_fixture(server, settings)) as fixture:
        assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]
        server.register_schema("order", {})
        await asyncio.to_thread(
            wait_until, lambda: fixture.validate_inline(VALID_ORDER).version == "2"
        )


async def test_not_found_response_is_cached_until_ttl_expires(server, advance_clock):
    async with create_remote_fixture(server) as fixture:
        assert (
            await get_outcomes(fixture, VALID_ORDER, VALID_ORDER, type="late")
            == ["unknown_type"] * 2
        )
        assert len(server.requests) == 1
        server.register_schema("late", {})
        advance_clock()
        assert await get_outcomes(fixture, VALID_ORDER, type="late") == ["valid"]


@pytest.mark.parametrize("concurrent", [True, False])
async def test_nonexistent_types_cause_few_requests_and_do_not_starve_registered_type(
    server, concurrent
):
    async with create_remote_fixture(server, {"requests_per_second": 25}) as fixture:
        names = [f"nonexistent{index}" for index in range(2000)] + ["order"]
        validations = [fixture.validate_with_service(VALID_ORDER, type=name) for name in names]
        results = (
            await asyncio.gather(*validations)
            if concurrent
            else [await validation for validation in validations]
        )
    assert [get_outcome(result) for result in results] == ["unknown_type"] * 2000 + ["valid"]
    assert len(server.requests) < 200


async def test_subject_rejected_by_server_is_not_treated_as_outage(server):
    server.response_override = lambda path: (400, "Bad Request") if "%2F" in path else None
    async with create_remote_fixture(server) as fixture:
        for name in ("a/b", "..", "a\nb"):
            assert await get_outcomes(fixture, VALID_ORDER, type=name) == ["unknown_type"]
        assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]
        assert metrics.HEALTHY.value


async def test_forbidden_subject_is_pending_while_other_types_validate(server):
    server.response_override = lambda path: make_error_response(40301) if "secret" in path else None
    async with create_remote_fixture(server) as fixture:
        assert await get_outcomes(fixture, VALID_ORDER, type="secret") == ["pending"]
        assert await get_outcomes(fixture, VALID_ORDER) == ["valid"]


async def test_cache_evicts_least_recently_used_type(server):
    async with create_remote_fixture(server, {"cache_size": 3}) as fixture:
        for number in range(8):
            server.register_schema(f"t{number}", {})
            assert await get_outcomes(fixture, VALID_ORDER) == await get_outcomes(
                fixture, VALID_ORDER, type=f"t{number}"
            )
        assert fixture.service.type_names == ["order", "t6", "t7"]
        assert await get_outcomes(fixture, VALID_ORDER, type="t0") == ["valid"]
    assert server.requests.count("/subjects/order/versions") == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"path": "schemas"}, "either path or url"),
        ({"url": "registry:8081"}, "expected a URL"),
        ({"password": "x"}, "requires a username"),
        ({"username": "a", "token": "x"}, "either a username or a token"),
        ({"subject": "value"}, "must contain {type}"),
        ({"versions": {"a": "newest"}}, "expected any, latest"),
        ({"versions": {"a": []}}, "expected any, latest"),
        ({"versions": {"a": [1.10]}}, "in quotes"),
    ],
)
def test_invalid_registry_settings_are_rejected(settings, cause):
    with pytest.raises(InvalidSettingsError) as exc_info:
        ValidatorFixture({"url": "http://127.0.0.1:1", **settings})
    assert cause in str(exc_info.value)
