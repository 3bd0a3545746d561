"""The JSON Schema Test Suite and BabelQueue's conformance cases, run through MessageValidator."""

import json

import pytest

from proxy.config.validation import ValidationSettings
from proxy.schemas.base import SchemaError
from proxy.schemas.catalog import CatalogEntry, SchemaCatalog
from proxy.schemas.json_schema.keywords import DRAFT_URIS
from proxy.schemas.json_schema.references import ReferenceResolver, SchemaDocument
from proxy.schemas.json_schema.schema import create_definition
from proxy.schemas.languages import compile_schema
from proxy.validation.validator import MessageValidator
from tests.validation.helpers import (
    ENGINES,
    ValidatorFixture,
    create_validator_fixture,
    make_message,
    validate_without_worker,
    write_files,
)

DRAFT_DIRECTORIES = {7: "draft7", 20: "draft2020-12"}
FORMAT_ANNOTATION_CASE = "is only an annotation by default"


def create_validator(schema, remotes, draft, engine):
    def load_document(name):
        tree = json.loads(json.dumps(schema) if name == "case" else remotes[name].read_text())
        if isinstance(tree, dict):
            tree.setdefault("$schema", DRAFT_URIS[draft])
            if name != "case":
                # The suite serves these files at URLs, which a registry resolves only by `$id`.
                tree.setdefault("$id", f"http://localhost:1234/{name}")
        return SchemaDocument(
            name, tree, {f"http://localhost:1234/{remote}": remote for remote in remotes}
        )

    bundle = ReferenceResolver(["case", *remotes], load_document).build_bundle("case")
    catalog = SchemaCatalog()
    catalog.entries["order"] = CatalogEntry(
        "order", [compile_schema(create_definition("order", "", engine, bundle))]
    )
    return MessageValidator(ValidationSettings(), catalog, 1 << 20)


@pytest.mark.parametrize(("engine", "draft"), [(ENGINES[0], 7), (ENGINES[0], 20), (ENGINES[1], 7)])
def test_results_match_json_schema_test_suite(public_data, engine, draft):
    suite = public_data / "json-schema-suite"
    remotes = {
        str(path.relative_to(suite / "remotes")): path for path in suite.glob("remotes/**/*.json")
    }
    directory = suite / "tests" / DRAFT_DIRECTORIES[draft]
    mismatches, case_count = {}, 0
    for file in [*directory.glob("*.json"), *directory.glob("optional/format/*.json")]:
        for group in json.loads(file.read_text()):
            name = f"{file.stem}: {group['description']}"
            try:
                validator = create_validator(group["schema"], remotes, draft, engine)
            except SchemaError as error:
                mismatches[name] = [str(error)]
                continue
            for case in group["tests"]:
                message = make_message(case["data"])
                result = validate_without_worker(validator, message)
                expected = case["valid"] and FORMAT_ANNOTATION_CASE not in case["description"]
                case_count += 1
                assert "violates the schema" not in result.rule
                if (result.is_accepted, bool(result.reason)) != (expected, not expected):
                    mismatches.setdefault(name, []).append((case["description"], result.error))
    print(case_count, "cases;", json.dumps(mismatches, indent=1))
    assert case_count > 1500
    assert mismatches == {}


@pytest.mark.parametrize("engine", ENGINES)
def test_results_match_babelqueue_conformance_cases(public_data, tmp_path, engine):
    directory = public_data / "babelqueue" / "conformance"
    manifest = json.loads((directory / "manifest.json").read_text())
    write_files(tmp_path, {"urn:babel:catalog:item.indexed.json": {"required": ["title"]}})
    payloads = manifest["payload_schema"]
    fixture = create_validator_fixture(
        tmp_path, payloads["schema"], "urn:babel:orders:created", engine, format="babelqueue"
    )
    for case in manifest["cases"]:
        result = fixture.validate_inline((directory / case["file"]).read_bytes())
        assert result.is_accepted == case["valid"], case["name"]
        assert not result.is_accepted or result.type == case["expect"]["urn"]
    envelope = json.loads((directory / "fixtures" / "order-created.json").read_text())
    for case in payloads["cases"]:
        expected = "valid" if case["valid"] else "schema_violation"
        assert fixture.get_inline_outcome(envelope | {"data": case["data"]}) == expected, case[
            "name"
        ]


def test_babelqueue_example_registry_accepts_example_messages(public_data):
    directory = public_data / "babelqueue" / "examples"
    for path in (directory, directory / "registry.json"):
        fixture = ValidatorFixture({"path": path}, format="babelqueue")
        results = [
            fixture.validate_inline(file.read_bytes())
            for file in sorted(directory.glob("messages/*"))
        ]
        assert [
            result.type for result in results if result.is_accepted
        ] == fixture.service.type_names
