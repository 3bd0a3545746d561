import json

import pytest

ORDER = {
    "type": "object",
    "required": ["id", "société"],
    "properties": {"id": {"type": "integer"}, "société": {"type": "string"}},
}
RELAXED_ORDER = ORDER | {"required": ["id"]}


@pytest.fixture
def run_compat(cli, tmp_path):
    """Return a function that writes `files` and runs `compat` in their directory."""

    def write_and_run(files, *arguments):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (tmp_path / name).write_bytes(data)
        return cli("compat", *arguments, cwd=tmp_path)

    return write_and_run


def test_breaking_change_prints_pointer_affected_party_and_example(run_compat):
    result = run_compat({"old.json": ORDER, "new.json": RELAXED_ORDER}, "old.json", "new.json")
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "BREAKING (forward) /société: the old schema requires this property",
        "  breaks:  consumers on the old schema, after producers upgrade",
        "  keyword: #/required",
        '  example: {"id": 1}',
        "  file:    new.json:1",
        "  id:      924ce96f691a",
        "",
        "Breaking in full mode: 1 breaking.",
    ]


@pytest.mark.parametrize(("mode", "exit_code"), [("backward", 0), ("forward", 1)])
def test_mode_selects_one_direction(run_compat, mode, exit_code):
    result = run_compat(
        {"old.json": ORDER, "new.json": RELAXED_ORDER}, "old.json", "new.json", "--mode", mode
    )
    assert result.returncode == exit_code


def test_undecided_result_exits_with_code_1(run_compat):
    files = {"old.json": ORDER, "new.json": ORDER | {"title": "Order"}}
    result = run_compat(files, "old.json", "new.json", "--time-limit", "0", "--json")
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (1, "undecided")


def test_new_ignored_keyword_prints_warning(run_compat):
    files = {"old.json": ORDER | {"nullable": True}, "new.json": ORDER | {"nullable": True}}
    files["new.json"]["MaxProperties"] = 1
    result = run_compat(files, "old.json", "new.json")
    [warning, summary] = result.stdout.splitlines()
    assert warning.startswith("warning: #/MaxProperties") and "maxProperties?" in warning
    assert (result.returncode, summary) == (0, "Compatible in full mode.")


def test_directories_are_compared_by_type_including_referenced_schemas(run_compat):
    order = {"properties": {"total": {"$ref": "../shared/money.json"}}}
    files = {
        **{f"{side}/order/1.json": order for side in ("old", "new")},
        **{f"{side}/same.json": ORDER for side in ("old", "new")},
        "old/shared/money.json": {"type": "number"},
        "new/shared/money.json": {"type": "number", "minimum": 0},
        "old/gone.json": {"type": "null"},
    }
    result = run_compat(files, "old", "new", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["verdict"]) == (1, False, "breaking")
    assert [
        (
            change["type"],
            change["kind"],
            finding["pointer"],
            finding["schema_pointer"],
            finding["example"],
        )
        for change in report["changes"]
        for finding in change["findings"]
    ] == [
        ("gone", "type_removed", "", None, None),
        ("order", "edited", "/total", "shared/money.json#/minimum", {"total": -1}),
    ]


def test_renamed_manifest_is_loaded_as_registry(run_compat):
    files = {
        "a.json": ORDER,
        "b.json": RELAXED_ORDER,
        "before.json": {"schemas": [{"urn": "urn:order", "schema": "a.json"}]},
        "registry.json": {"schemas": [{"urn": "urn:order", "schema": "b.json"}]},
    }
    result = run_compat(files, "before.json", "registry.json")
    assert result.returncode == 1
    assert result.stdout.startswith("urn:order: edited\nBREAKING (forward) /société")


def test_bom_crlf_and_file_name_case_do_not_change_the_result(run_compat):
    def encode_with_bom_and_crlf(content):
        text = json.dumps(content, indent=2, ensure_ascii=False)
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    manifest = {"schemas": [{"urn": "créé", "schema": "Order.JSON"}]}
    files = {
        "old/créé.json": ORDER,
        "new/créé.json": RELAXED_ORDER,
        "old2/créé.JSON": encode_with_bom_and_crlf(ORDER),
    }
    files |= {
        "new2/Registry.JSON": encode_with_bom_and_crlf(manifest),
        "new2/Order.JSON": encode_with_bom_and_crlf(RELAXED_ORDER),
    }
    clean, other = run_compat(files, "old", "new"), run_compat({}, "old2", "new2/Registry.JSON")
    assert "créé: edited" in clean.stdout
    assert other.returncode == 1
    assert other.stdout.partition("  file:")[0] == clean.stdout.partition("  file:")[0]
    assert "  file:    new2/Order.JSON:3\n" in other.stdout


@pytest.mark.parametrize(
    ("files", "new", "cause"),
    [
        ({}, "new.json", "new.json: does not exist"),
        ({"new.json": b'{\n"type": }'}, "new.json", "new.json:2: not valid JSON"),
        ({"new.json": '{"title": "é"}'.encode("cp1252")}, "new.json", "not UTF-8"),
        ({"new.json": {"type": "text"}}, "new.json", "new.json: not a valid schema: at /type"),
        ({"new.json": {"$ref": "gone.json"}}, "new.json", "is not in the registry"),
        ({"new/a.json": ORDER}, "new", "new is a registry and old.json is one schema"),
    ],
)
def test_invalid_input_exits_with_code_2_and_its_cause(run_compat, files, new, cause):
    result = run_compat({"old.json": ORDER, **files}, "old.json", new)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_control_characters_in_property_name_are_escaped(run_compat):
    files = {"old.json": {}, "new.json": {"required": ["\x1b[2J\n\x9b"]}}
    result = run_compat(files, "old.json", "new.json")
    assert result.stdout.startswith(r"BREAKING (backward) /\x1b[2J\n\x9b: ")


def test_custom_metaschema_that_disables_keywords_is_undecided(run_compat):
    draft = "https://json-schema.org/draft/2020-12"
    meta = {"$schema": f"{draft}/schema", "$vocabulary": {f"{draft}/vocab/core": True}}
    files = {f"{side}/shared/meta.json": meta for side in ("old", "new")}
    files["old/t.json"] = {"$schema": "shared/meta.json", "type": "string"}
    files["new/t.json"] = {"$schema": f"{draft}/schema", "type": "string"}
    result = run_compat(files, "old", "new")
    assert result.returncode == 1
    assert "UNDECIDED (backward) (root): a custom metaschema" in result.stdout
