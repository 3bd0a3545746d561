import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

PROJECT_DIRECTORY = Path(__file__).parents[2]
MONEY = {"type": "number"}
POSITIVE_MONEY = MONEY | {"minimum": 0}
REGISTRY = {
    "schemas/order.json": {"properties": {"total": {"$ref": "shared/money.json"}}},
    "schemas/refund/1.json": {"properties": {"amount": {"$ref": "../shared/money.json"}}},
    "schemas/shared/money.json": MONEY,
}
ASYNCAPI = """\
asyncapi: 3.0.0
info: {title: Shop, version: "1"}
channels:
  orders:
    address: order.eu
    messages:
      order: {$ref: "#/components/messages/Order"}
      refund: {$ref: "#/components/messages/Refund"}
components:
  messages:
    Order:
      name: order
      payload:
        properties:
          total: {$ref: "#/components/schemas/Money"}
    Refund:
      name: refund
      payload: {$ref: "#/components/schemas/Money"}
  schemas:
    Money:
      type: number
"""


class Repository:
    def __init__(self, directory, cli):
        self.directory, self._cli = directory, cli
        self.run_git("init", "--quiet")

    def run_git(self, *arguments):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        subprocess.run(["git", *identity, *arguments], cwd=self.directory, check=True)

    def write_files(self, files):
        for name, content in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content, indent=2)
            (self.directory / name).write_text(text)

    def commit_files(self, files):
        self.write_files(files)
        self.run_git("add", "--all")
        self.run_git("commit", "--quiet", "--no-gpg-sign", "--message", "Edit")

    def run_compat(self, *arguments, cwd=".", **options):
        return self._cli(
            "compat", "--against", "HEAD", *arguments, cwd=self.directory / cwd, **options
        )

    def list_findings(self, *arguments):
        return json.loads(self.run_compat(*arguments, "--json").stdout)["findings"]


@pytest.fixture
def repository(tmp_path, cli):
    return Repository(tmp_path, cli)


@pytest.fixture
def edited_repository(repository):
    repository.commit_files(REGISTRY | {".gitattributes": "schemas export-ignore\n"})
    repository.write_files({"schemas/shared/money.json": POSITIVE_MONEY})
    return repository


def test_edit_to_shared_definition_is_one_finding_with_its_types(edited_repository):
    result = edited_repository.run_compat("schemas")
    assert (result.returncode, result.stdout.count("BREAKING")) == (1, 1)
    assert "  affects: order /total, refund v1 /amount\n" in result.stdout
    [finding] = edited_repository.list_findings("schemas")
    assert finding["types"] == ["order", "refund"]
    assert (finding["file"], finding["line"]) == ("schemas/shared/money.json", 3)


def test_github_annotation_is_relative_to_repository_root(edited_repository):
    result = edited_repository.run_compat(".", "--format", "github", cwd="schemas")
    annotation, summary = result.stdout.splitlines()
    assert annotation.startswith(
        "::error file=schemas/shared/money.json,line=3,title=BREAKING (backward) /total::"
        "the new schema rejects -1 (minimum: 0)%0A"
    )
    assert summary == "Breaking in full mode: 1 breaking."


def test_property_name_stays_text_in_annotations_and_markdown(repository):
    repository.commit_files({"a.json": {"type": "object"}})
    repository.write_files({"a.json": {"type": "object", "required": ["`<b>,%0A\n::x"]}})
    annotation, _ = repository.run_compat("a.json", "--format", "github").stdout.splitlines()
    assert r"title=BREAKING (backward) /`<b>%2C%250A\n%3A%3Ax::the new" in annotation
    markdown = repository.run_compat("a.json", "--format", "markdown").stdout
    assert "### Breaking (backward): `` /`<b>,%0A\\n::x ``\n" in markdown
    assert "- File: `a.json:3`\n" in markdown


def test_accepted_id_survives_unrelated_edits_and_covers_no_other_break(edited_repository):
    [finding] = edited_repository.list_findings("schemas")
    edited_repository.write_files(
        {
            "accepted.txt": f"\ufeff# Intended\r\n{finding['id'].upper()}  # Reason\r\n",
            "schemas/shared/money.json": {"title": "Money"} | POSITIVE_MONEY,
        }
    )
    result = edited_repository.run_compat("schemas", "--accept", "accepted.txt")
    assert result.returncode == 0
    assert result.stdout.endswith("Accepted in full mode: 1 accepted.\n")
    edited_repository.write_files({"schemas/shared/money.json": MONEY | {"minimum": 5}})
    result = edited_repository.run_compat("schemas", "--accept", "accepted.txt")
    assert result.returncode == 1
    assert f"accepted.txt:2: no finding has the id {finding['id']}" in result.stdout


def test_each_required_property_has_its_own_id(repository):
    repository.commit_files({"a.json": {}})
    repository.write_files({"a.json": {"required": ["x", "y"]}})
    assert len({finding["id"] for finding in repository.list_findings("a.json")}) == 2


def test_id_of_undecided_finding_changes_with_the_schema(repository):
    repository.commit_files({"a.json": MONEY})
    ids = set()
    for minimum in (0, 1):
        repository.write_files({"a.json": {"minimum": minimum}})
        [finding] = repository.list_findings("a.json", "--time-limit", "0", "--mode", "forward")
        ids.add(finding["id"])
    assert len(ids) == 2


@pytest.mark.parametrize("base_files", [None, {"a.txt": ""}, {"schemas/shared/money.json": MONEY}])
def test_empty_base_is_compatible(repository, base_files):
    if base_files:
        repository.commit_files(base_files)
    repository.write_files(REGISTRY)
    result = repository.run_compat("schemas")
    assert result.returncode == 0
    assert "order: new type" in result.stdout and "HEAD has no schemas at" in result.stdout


def test_hook_detects_break_under_git_hook_environment(edited_repository):
    [hook] = YAML().load(PROJECT_DIRECTORY / ".pre-commit-hooks.yaml")
    assert shlex.split(hook["entry"]) == ["amqp-gate", "compat", "--against", "HEAD"]
    git_directory = edited_repository.directory / ".git"
    index = (git_directory / "index").read_bytes()
    variables = {"GIT_DIR": str(git_directory), "GIT_INDEX_FILE": ".git/index"}
    assert edited_repository.run_compat(*hook["args"], env=os.environ | variables).returncode == 1
    assert (git_directory / "index").read_bytes() == index


def test_retargeted_symlink_is_compared_with_its_old_target(repository):
    link = repository.directory / "schemas"
    link.symlink_to("first")
    repository.commit_files({"first/a.json": MONEY})
    repository.write_files({"second/a.json": POSITIVE_MONEY})
    link.unlink()
    link.symlink_to("second")
    assert repository.run_compat("schemas").returncode == 1


def test_base_symlink_into_submodule_is_an_error(repository):
    repository.write_files({"schemas/a.json": MONEY, "vendor/order/1.json": MONEY})
    (repository.directory / "schemas/order").symlink_to("../vendor/order")
    repository.run_git("add", "schemas")
    repository.run_git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    repository.run_git("commit", "--quiet", "--no-gpg-sign", "--message", "Add a submodule")
    result = repository.run_compat("schemas")
    assert result.returncode == 2 and "HEAD:vendor: is a submodule" in result.stderr


def test_base_symlink_to_work_tree_is_an_error(repository):
    (repository.directory / "schemas").symlink_to(repository.directory / "first")
    repository.commit_files({"first/a.json": MONEY})
    result = repository.run_compat("schemas")
    assert result.returncode == 2 and "HEAD:schemas: is a symlink" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--against", "missing"], "--against missing: no such commit"),
        (["--against", "f" * 40], "no such commit"),
        (["--against=--all"], "--against --all: no such commit"),
        (["schemas"], "pass either two paths"),
        (["--accept", "missing.txt"], "missing.txt: cannot be read"),
        (["--accept", "schemas/a.json"], "schemas/a.json:1: expected a finding id"),
        ([], "HEAD:schemas/a.json:1: not valid JSON"),
    ],
)
def test_invalid_input_exits_with_code_2(repository, arguments, cause):
    repository.commit_files({"schemas/a.json": "{"})
    repository.write_files({"schemas/a.json": MONEY})
    result = repository.run_compat("schemas", *arguments)
    assert result.returncode == 2 and cause in result.stderr


def test_rename_is_a_warning_at_the_new_property(repository):
    repository.commit_files({"a.json": {"properties": {"id": {}, "coupon_code": MONEY}}})
    repository.write_files({"a.json": {"properties": {"id": {}, "couponCode": MONEY}}})
    result = repository.run_compat("a.json", "--format", "github")
    assert result.returncode == 0
    assert result.stdout.startswith("::warning file=a.json,line=4,")
    assert '"coupon_code" appears to be renamed to "couponCode"' in result.stdout


def test_asyncapi_component_is_one_finding_with_its_yaml_line(repository):
    repository.commit_files({"api.yaml": ASYNCAPI})
    repository.write_files({"api.yaml": ASYNCAPI + "      minimum: 0\n"})
    [finding] = repository.list_findings("api.yaml")
    assert (finding["file"], finding["line"], len(finding["types"])) == ("api.yaml", 22, 2)
    assert finding["schema_pointer"] == "api.yaml#/components/schemas/Money/minimum"


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        (
            "name: order\n",
            "name: order\n      headers: {required: [tenant]}\n",
            {("in the headers, the new schema requires this property", 13)},
        ),
        (
            "order.eu",
            "order.us",
            {("the channel order.eu no longer carries this type", line) for line in (11, 16)},
        ),
        ("order.eu", "order.{region}", set()),
    ],
)
def test_asyncapi_headers_and_channels_are_compared(repository, old_text, new_text, expected):
    repository.commit_files({"api.yaml": ASYNCAPI})
    repository.write_files({"api.yaml": ASYNCAPI.replace(old_text, new_text)})
    findings = repository.list_findings("api.yaml")
    assert {(finding["problem"], finding["line"]) for finding in findings} == expected


def test_example_workflow_reports_break_in_merge_result(edited_repository):
    edited_repository.commit_files({})
    workflow = YAML().load(PROJECT_DIRECTORY / "deploy/schema-compatibility.yaml")
    scripts = [step["run"] for step in workflow["jobs"]["compat"]["steps"][3:]]
    summary_file = edited_repository.directory / "summary.md"
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GITHUB_STEP_SUMMARY": str(summary_file),
    }
    results = [
        subprocess.run(
            ["bash", "-c", script],
            cwd=edited_repository.directory,
            env=os.environ | variables,
            capture_output=True,
            check=False,
        )
        for script in scripts
    ]
    assert [result.returncode for result in results] == [0, 1, 1]
    assert results[1].stdout.startswith(b"::error file=schemas/shared/money.json,line=3,")
    assert "**Breaking in full mode: 1 breaking.**" in summary_file.read_text()
