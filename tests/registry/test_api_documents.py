import json

import pytest

from proxy.registry.errors import RegistryError
from proxy.registry.file_registry import read_registry
from tests.registry.api_documents import (
    ASYNCAPI_2,
    ASYNCAPI_3_FILES,
    OPENAPI_3_0,
    OPENAPI_3_1,
    ORDER_YAML,
)
from tests.validation.helpers import (
    INVALID_ORDER,
    VALID_ORDER,
    ValidatorFixture,
    find_sensitive_pointers,
    get_outcome,
    make_message,
    validate_without_worker,
    write_files,
)

TENANT = {"tenant": "acme"}


def validate_body(fixture, body, **properties):
    return validate_without_worker(fixture.validator, make_message(body, **properties))


def make_document(**message):
    document = {"asyncapi": "3.0.0", "components": {"messages": {"order": message}}}
    return json.dumps(document, indent=1).encode()


def get_load_error(directory, *paths):
    with pytest.raises(RegistryError) as exc_info:
        ValidatorFixture({"path": [directory / path for path in paths] or directory})
    return str(exc_info.value).replace(f"{directory}/", "")


@pytest.fixture(params=["", "asyncapi.yaml"])
def channels(request, tmp_path):
    path = write_files(tmp_path, ASYNCAPI_3_FILES) / request.param
    return ValidatorFixture({"path": path}, type="routing_key", type_map={"old.*": "partial"})


async def test_asyncapi_3_type_names(channels):
    names = ["audit:entry", "order.created", "partial", "refunds:entry"]
    assert channels.service.type_names == names
    assert await channels.service.check_schemas() == []


def test_most_specific_channel_accepts_any_of_its_messages(channels):
    cases = [
        ("order.created.eu", VALID_ORDER, "order.created", "valid"),
        ("order.created.eu", {"actor": 1}, "order.created", "schema_violation"),
        ("order.created.eu.west", {"actor": 1}, "audit:entry", "valid"),
        ("refund.v2", {"full": 1}, "refunds:entry", "valid"),
        ("refund.v2", {"part": None}, "partial", "valid"),
        ("refund.copy", {"part": 1}, "partial", "valid"),
        ("refund.v2", {"part": "1"}, "refunds:entry", "schema_violation"),
        ("refund.v", {"full": 1}, "audit:entry", "schema_violation"),
        ("partial", {"part": 1}, "partial", "valid"),
        ("old.refund", {"actor": 1}, "partial", "schema_violation"),
    ]
    for key, body, type_name, outcome in cases:
        result = validate_body(channels, body, key=key, headers=TENANT)
        assert (result.type, get_outcome(result)) == (type_name, outcome), (key, body)


def test_every_message_of_a_channel_declares_sensitive_fields(channels):
    message = make_message({"iban": "DE02"}, key="refund.v1")
    assert find_sensitive_pointers(channels.validator, message) == ["/iban"]


@pytest.mark.parametrize("settings", [{}, {"type": "routing_key"}])
async def test_headers_are_validated_with_traits_and_without_broker_headers(tmp_path, settings):
    path = write_files(tmp_path, ASYNCAPI_3_FILES)
    async with ValidatorFixture({"path": path}, **settings) as fixture:
        properties = {"key": "order.created.eu", "type": "order.created"}

        async def get_error(headers, body=VALID_ORDER):
            return (await fixture.validate_with_service(body, headers=headers, **properties)).error

        added_headers = {"x-death": [{"count": 1}], "x-delivery-count": 1, "x-gate-attempts": 1}
        assert await get_error(TENANT | added_headers | {"attempt": 1}) == ""
        assert (await get_error(None)).startswith("headers: required")
        assert (await get_error(TENANT | {"attempt": "1"})).startswith("headers: /attempt: type")
        assert "SECRET" not in await get_error({"tenant": "SECRET"})
        assert "additionalProperties" in await get_error(TENANT | {"other": 1})
        assert (await get_error(TENANT, INVALID_ORDER)).startswith("/amount: minimum")
        large_order = VALID_ORDER | {"note": "a" * 2_000_000}  # Validated in a worker process.
        assert await get_error(TENANT, large_order) == ""
        assert (await get_error({}, large_order)).startswith("headers: required")
        message = make_message(INVALID_ORDER, **properties)
        errors = await fixture.service.list_errors(fixture.validator, message)
        assert [pointer for pointer, _ in errors] == ["", "/amount"]


def test_asyncapi_2_one_of_and_traits(tmp_path):
    fixture = ValidatorFixture(
        {"path": write_files(tmp_path, {"a/b/api.YML": ASYNCAPI_2})}, type="routing_key"
    )
    assert fixture.service.type_names == ["order.created", "order.imported", "ping"]
    bodies = [VALID_ORDER, {"source": 1}, INVALID_ORDER]
    results = [validate_body(fixture, body, key="order.created.eu") for body in bodies]
    assert list(map(get_outcome, results)) == ["valid", "valid", "schema_violation"]


@pytest.mark.parametrize("document", [OPENAPI_3_0, OPENAPI_3_1], ids=["3.0", "3.1"])
async def test_openapi_dialects(tmp_path, document):
    fixture = ValidatorFixture({"path": write_files(tmp_path, {"api.yaml": document})})
    assert await fixture.service.check_schemas() == []
    valid = [{"state": None}, {"parent": None}, {"parent": VALID_ORDER}]
    invalid = [{"amount": 0}, {"id": None}, {"state": "x"}, {"parent": INVALID_ORDER}]
    for change in valid + invalid:
        result = validate_body(fixture, VALID_ORDER | change, type="order.created")
        assert result.is_accepted == (change in valid), change


def test_paths_may_refer_to_each_other_and_repeat_an_equal_type(tmp_path):
    document = make_document(payload={"$ref": "../schemas/order.yaml"})
    write_files(tmp_path, {"api/a.json": document, "schemas/order.yaml": ORDER_YAML})
    fixture = ValidatorFixture({"path": [tmp_path / "api", tmp_path / "schemas"]})
    assert validate_body(fixture, VALID_ORDER | {"country": "NO"}).is_accepted
    assert not validate_body(fixture, VALID_ORDER | {"country": False}).is_accepted
    assert "is outside the registry" in get_load_error(tmp_path, "api")
    assert list(read_registry(tmp_path / "api/a.json")) == ["order"]
    write_files(tmp_path, {"api/a.json": make_document(payload={"type": "object"})})
    assert get_load_error(tmp_path, "schemas", "api/a.json") == (
        "api/a.json:5: 'order' is defined differently in schemas/order.yaml"
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (make_document(payload={"$ref": "#/x"}), "7: $ref '#/x' points to nothing"),
        (make_document(payload={"$ref": "b.yaml"}), "7: $ref 'b.yaml': b.yaml: cannot be read"),
        (make_document(payload={"$ref": "http://127.0.0.1:1/a"}), "7: $ref 'http://127.0.0.1:1/a'"),
        (make_document(payload={"$ref": "#"}), "6: payload must be a schema"),
        (make_document(**{"$ref": "#/components/messages/order"}), "5: $ref '#/components/"),
        (make_document(payload={"type": "strng"}), "7: not a valid schema: at /type"),
        (make_document(headers={"minimum": "1"}), "7: not a valid schema: at /minimum"),
        (make_document(payload={"requird": ["a"]}), "7: at /requird: 'requird' is not a keyword"),
        (make_document(payload={"id": {"type": "string"}}), "6: the schema has only unknown keys"),
        (make_document(payload={}, schemaFormat="application/raml+yaml"), "6: the schemaFormat"),
        (make_document(traits={}), "6: traits must be a list"),
        (make_document(Payload={"type": "object"}), "6: 'Payload' is not a message field"),
        (b"# comment\nasyncapi: 1.2.0", "2: asyncapi 1.2.0 is not supported"),
        (b"swagger: '2.0'", "1: swagger 2.0 is not supported"),
        (b"AsyncAPI: 3.0.0", "1: the key 'AsyncAPI' must be in lower case"),
        (b"asyncapi: 3.0.0\nchannels: [a\n", "3: not valid YAML"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_errors_have_file_and_line(tmp_path, content, expected):
    write_files(tmp_path, {"a.yaml": content})
    assert get_load_error(tmp_path).startswith(f"a.yaml:{expected}")
    assert get_load_error(tmp_path, "a.yaml").startswith(f"a.yaml:{expected}")


def test_manifest_cannot_use_a_document_as_a_schema(tmp_path):
    manifest = {"schemas": [{"urn": "order", "schema": "api.yaml"}]}
    write_files(tmp_path, {"registry.json": manifest, "api.yaml": OPENAPI_3_0})
    for path in (tmp_path, tmp_path / "registry.json"):
        with pytest.raises(RegistryError, match="is an API document"):
            read_registry(path)


def test_schema_cannot_refer_to_a_whole_document(tmp_path):
    write_files(tmp_path, {"order.json": {"$ref": "api.yaml"}, "api.yaml": OPENAPI_3_0})
    with pytest.raises(RegistryError, match="is an API document"):
        read_registry(tmp_path)


async def test_unused_files_and_messages_without_payload_are_warnings(tmp_path):
    files = {
        "api.json": make_document(),
        "empty.yaml": b"openapi: 3.1.0",
        "gate.yaml": b"broker: {}",
        "order.xsd": b"<schema/>",
        "parts/unused.yml": ORDER_YAML,
        "README.md": b"",
    }
    warnings = await ValidatorFixture(
        {"path": write_files(tmp_path, files)}
    ).service.check_schemas()
    names = [warning.removeprefix(f"{tmp_path}/").split(":")[0] for warning in warnings]
    assert sorted(names) == list(files)[:-1]
