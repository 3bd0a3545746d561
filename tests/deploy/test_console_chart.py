from ruamel.yaml import YAML

from tests.deploy.programs import CHART, run_program, write_yaml

RELAY = CHART.parent / "examples/relay.yaml"


def render_console_objects(directory, **console):
    values = write_yaml(directory / "values.yaml", {"console": console})
    arguments = "template", "orders", CHART, "-f", RELAY, "-f", values
    text = run_program("helm", *arguments, env={"HOME": directory})
    return {
        manifest["kind"]: manifest
        for manifest in filter(None, YAML(typ="safe").load_all(text))
        if manifest["metadata"]["name"] == "orders-amqp-gate-console"
    }


def test_console_is_opt_in_and_its_objects_agree(tmp_path):
    assert render_console_objects(tmp_path) == {}
    ingress = {"enabled": True, "host": "ops.example", "annotations": {"note": "a: b"}}
    objects = render_console_objects(tmp_path, enabled=True, pathPrefix="/gate/", ingress=ingress)
    pod = objects["Deployment"]["spec"]["template"]
    [container] = pod["spec"]["containers"]
    assert {"--allow-host=ops.example", "--path-prefix=/gate"} <= set(container["args"])
    assert container["livenessProbe"]["httpGet"] == {"path": "/gate/healthz", "port": "http"}
    assert {mount["name"] for mount in container["volumeMounts"]} == {
        volume["name"] for volume in pod["spec"]["volumes"]
    }
    assert objects["Service"]["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert "amqp-gate" not in pod["metadata"]["labels"]
    assert objects["Ingress"]["metadata"]["annotations"] == {"note": "a: b"}
    assert objects["Ingress"]["spec"]["rules"][0]["http"]["paths"][0]["path"] == "/gate"
