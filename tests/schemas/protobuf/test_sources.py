"""Protobuf schemas in files, AsyncAPI documents and Confluent registries."""

import codecs
import subprocess
import sys
import tempfile

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from grpc_tools import protoc

from proxy.registry.errors import RegistryError
from proxy.registry.file_registry import FileRegistry, read_registry
from proxy.schemas import languages
from testkit.fake_registry import FakeSchemaRegistry
from tests.schemas.protobuf.helpers import (
    HEADER,
    LEGACY,
    MONEY,
    ORDER,
    ORDER_ID,
    SOURCES,
    load_message_class,
    write_sources,
)
from tests.validation.helpers import (
    ValidatorFixture,
    create_validator_fixture,
    get_outcome,
    make_message,
    write_files,
)


def test_each_message_is_a_type_whatever_the_line_ends(tmp_path):
    files = {
        name.replace("legacy.proto", "-legacy é.PROTO"): codecs.BOM_UTF8
        + text.replace("\n", "\r\n").encode()
        for name, text in SOURCES.items()
    }
    files["buf/validate/validate.proto"] = b"an ignored copy"
    files["legacy_mac.proto"] = b'syntax = "proto3"; // comment\rpackage shop; message Record {}'
    names = ["Legacy", "Legacy.Detail", "Modern", "Money", "Order", "Order.Line", "Record"]
    assert sorted(read_registry(write_files(tmp_path, files))) == [f"shop.{each}" for each in names]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\nmessage A { Missing a = 1; }", r'a\.proto:3: "Missing" is not defined'),
        ('import "missing.proto";', r'a\.proto:2: Import "missing.proto" was not found'),
        ('import "../a.proto";', r"a\.proto:2: Import"),
        (
            "message A { B b = 1; }\n"
            'message B { int32 a = 1 [(buf.validate.field).cel_expression = "+"]; }',
            r"a\.proto:3: a rule of shop.B is invalid",
        ),
    ],
)
def test_load_error_names_the_file_and_line(tmp_path, source, expected):
    with pytest.raises(RegistryError, match=expected):
        ValidatorFixture({"path": write_sources(tmp_path, {"a.proto": HEADER + source})})


def test_missing_extra_is_a_load_error_with_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(languages, "find_spec", lambda name: None)
    with pytest.raises(RegistryError, match=r"pip install 'amqp-gate\[protobuf\]'"):
        read_registry(write_sources(tmp_path))


def test_compiler_runs_without_a_writable_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    write_sources(tmp_path, {"a.proto": HEADER + "message ReadOnly {}"})
    assert list(read_registry(tmp_path)) == ["shop.ReadOnly"]


async def test_check_warns_about_protoc_gen_validate_rules(tmp_path):
    sources = {
        "validate/validate.proto": 'syntax = "proto3";',
        "a.proto": HEADER + 'import "validate/validate.proto"; message A {}',
    }
    async with ValidatorFixture({"path": write_sources(tmp_path, sources)}) as fixture:
        [warning] = await fixture.service.check_schemas()
    assert "a.proto: the protoc-gen-validate rules are ignored" in warning


def test_json_registry_imports_no_protobuf_library(tmp_path):
    create_validator_fixture(tmp_path, {"type": "object"})
    script = (
        "import sys; from tests.validation.helpers import ValidatorFixture;"
        f"ValidatorFixture({{'path': {str(tmp_path)!r}}}).validate_inline({{}});"
        "print([name for name in sys.modules if 'protobuf' in name or 'protovalidate' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_descriptor_set_from_protoc(tmp_path):
    write_sources(tmp_path, {"legacy.proto": LEGACY})
    (output_directory := tmp_path / "schemas").mkdir()
    arguments = [f"-I{tmp_path}", f"-o{output_directory}/all.binpb", "legacy.proto"]
    assert protoc.main(["protoc", *arguments]) == 0
    fixture = ValidatorFixture({"path": output_directory})
    assert fixture.get_inline_outcome(b"\x08\x01", type="shop.Legacy") == "valid"
    assert fixture.get_inline_outcome(b"", type="shop.Legacy") == "schema_violation"
    with pytest.raises(RegistryError, match=r"all\.binpb: is not a binary FileDescriptorSet"):
        read_registry(write_files(output_directory, {"all.binpb": b"{}"}))


def test_manifest_gives_one_message_several_versions(tmp_path):
    write_sources(tmp_path, {"v1.proto": MONEY, "v2.proto": MONEY.replace("gt = 0", "gt = 5")})
    entries = [{"urn": "shop.Money", "version": n, "schema": f"v{n}.proto"} for n in (1, 2)]
    fixture = ValidatorFixture(
        {"path": write_files(tmp_path, {"registry.json": {"schemas": entries}})}
    )
    results = [fixture.validate_inline(bytes([8, cents]), type="shop.Money") for cents in (9, 1)]
    assert [result.version for result in results] == ["2", "1"]


def test_asyncapi_payload_inline_and_in_a_file(tmp_path):
    def make_payload(schema):
        schema_format = "application/vnd.google.protobuf;version=3"
        return {"payload": {"schemaFormat": schema_format, "schema": schema}}

    messages = {
        "order": make_payload({"$ref": "shop/order.proto"}),
        "point": make_payload("message Unit {} message Point { Unit unit = 1; }"),
    }
    document = {"asyncapi": "3.0.0", "components": {"messages": messages}}
    write_files(write_sources(tmp_path), {"api.json": document})
    fixture = ValidatorFixture({"path": tmp_path / "api.json"})
    assert fixture.get_inline_outcome(ORDER_ID, type="order") == "valid"
    assert fixture.validate_inline(b"", type="order").pointer == "/order_id"
    assert fixture.validate_inline(b"\x08\x01", type="point").pointer == "/unit"


@pytest.mark.parametrize("is_text", [True, False])
async def test_confluent_serializer_with_references_and_message_indexes(tmp_path, is_text):
    order_class = load_message_class(write_sources(tmp_path))
    order = order_class(order_id="o1", lines=[{"unit_price": {"cents": 1}}, {"unit_price": {}}])
    client = SchemaRegistryClient.new_client({"url": "mock://"})
    context = SerializationContext("orders", MessageField.VALUE)
    bodies = [
        ProtobufSerializer(type(message), client)(message, context)
        for message in (*order.lines, order_class(order_id="o1"), order_class(order_id="o"))
    ]
    assert bodies[0][5:8] == b"\x04\x00\x00" and bodies[2][5] == 0
    texts = {"orders-value": ORDER, "shop/money.proto": MONEY} if is_text else {}
    with FakeSchemaRegistry() as server:
        for subject in client.get_subjects():
            registered = client.get_latest_version(subject)
            references = [
                (each.name, each.subject, each.version) for each in registered.schema.references
            ]
            text = texts.get(subject, registered.schema.schema_str)
            row = server.register_schema(subject, text, "PROTOBUF", references)
            row["id"] = registered.schema_id
        async with ValidatorFixture({"url": server.url}, format="confluent") as fixture:
            bodies.append(bodies[2][:5] + b"\x02\x12" + ORDER_ID)
            results = [await fixture.validate_with_service(body) for body in bodies]
            assert [(get_outcome(result), result.pointer) for result in results] == [
                ("valid", ""),
                ("schema_violation", "/unit_price/cents"),
                ("valid", ""),
                ("schema_violation", "/order_id"),
                ("malformed_body", ""),
            ]
            message = make_message(bodies[1])
            document = fixture.validator.body_accessor.decode_body(message) | {
                "unit_price": {"cents": 1}
            }
            assert fixture.validator.body_accessor.encode_body(message, document) == bodies[0]


async def test_confluent_built_in_imports_need_no_reference():
    source = """syntax = "proto3"; import "confluent/meta.proto"; import "google/type/date.proto";
    import "confluent/type/decimal.proto";
    message A { google.type.Date day = 1 [(confluent.field_meta).tags = "PII"];
      confluent.type.Decimal total = 2; }"""
    with FakeSchemaRegistry() as server:
        server.register_schema("order", source, "PROTOBUF")
        async with ValidatorFixture({"url": server.url}) as fixture:
            assert (await fixture.validate_with_service(b"\x0a\x02\x0a\x00")).pointer == "/day/year"


def test_one_process_compiles_the_changed_payloads_of_a_document_in_steps(tmp_path, monkeypatch):
    def list_compiled_jobs(field_names):
        schema_format = "application/vnd.google.protobuf"
        messages = {
            name: {
                "schemaFormat": schema_format,
                "payload": f"message Batched {{ int32 {name} = 1; }}",
            }
            for name in field_names
        }
        document = {"asyncapi": "2.6.0", "components": {"messages": messages}}
        write_files(tmp_path, {"api.json": document})
        job_counts.clear()
        registry = FileRegistry([tmp_path / "api.json"])
        steps = registry.iter_schemas("jsonschema-rs")
        assert any(processes and processes[-1].poll() is None for _ in steps)
        schemas = [schema for schema in steps if schema]
        assert [schema.decode_payload(b"\x08\x01") for schema in schemas] == [
            {name: 1} for name in field_names
        ]
        return job_counts

    def start_process(command, cwd, **options):
        job_counts.append(len(list(cwd.iterdir())))
        processes.append(create_process(command, cwd=cwd, **options))
        return processes[-1]

    job_counts, processes, create_process = [], [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", start_process)
    assert list_compiled_jobs(["a", "b", "c"]) == [3]
    assert list_compiled_jobs(["a", "b", "d"]) == [1]
