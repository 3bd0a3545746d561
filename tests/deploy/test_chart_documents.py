"""The chart with YAML schemas, API documents and a list in `registry.path`."""

import json

from ruamel.yaml import YAML

from testkit.tool_installer import ROOT
from tests.deploy.programs import run_program
from tests.registry.api_documents import ASYNCAPI_2, ORDER_YAML


def render_chart(directory, paths, schemas, **options):
    values = {"settings": {"registry": {"path": paths}}, "schemas": schemas}
    (directory / "values.yaml").write_text(json.dumps(values))
    arguments = ["-f", ROOT / "helm/examples/relay.yaml", "-f", directory / "values.yaml"]
    chart = ROOT / "helm/amqp-gate"
    return run_program("helm", "template", chart, *arguments, env={"HOME": directory}, **options)


def test_chart_ships_documents_and_yaml_schemas_unchanged(tmp_path):
    schemas = {"api.yaml": ASYNCAPI_2.decode(), "refund.yml": ORDER_YAML.decode()}
    text = render_chart(tmp_path, ["schemas/api.yaml", "schemas"], schemas)
    objects = filter(None, YAML(typ="safe").load_all(text))
    data = {key: value for each in objects for key, value in each.get("data", {}).items()}
    assert schemas.items() <= data.items()
    assert "schemas/api.yaml" in data["gate.yaml"]


def test_chart_rejects_invalid_yaml_and_paths_outside_the_mount(tmp_path):
    error = render_chart(tmp_path, "schemas", {"api.yaml": "a: [b"}, expect_failure=True)
    assert "api.yaml is not YAML" in error
    error = render_chart(tmp_path, ["schemas", "api.yaml"], {}, expect_failure=True)
    assert "must be in schemas/" in error
