import json
import shutil

import pika
import pytest
from ruamel.yaml import YAML

from proxy.config.loader import load_settings
from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from testkit.ports import find_free_port
from testkit.tool_installer import ROOT
from tests.deploy.kubernetes import Namespace, run_api_server
from tests.deploy.programs import ALERTS, CHART, DASHBOARD, read_yaml, run_program, write_yaml
from tests.environment import (
    ORDER_SCHEMA,
    get_order_ids,
    make_invalid_order,
    make_order,
    make_route,
)

RELAY = ROOT / "helm/examples/relay.yaml"
ALL_OPTIONS = {
    "autoscaling": {"enabled": True, "urlSecret": {"name": "keda-login"}},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True, "owner": "sre", "runbook": "https://wiki.example/gate"},
    "dashboard": {"enabled": True, "annotations": {"grafana_folder": "Messaging"}},
    "settings": {"edge": {"listen": "0.0.0.0:5673"}},
    "imagePullSecrets": [{"name": "pull"}],
    "nodeSelector": {"pool": "apps"},
    "podAnnotations": {"note": "a: b"},
    "podSecurityContext": {"runAsUser": 1000},
    "envFrom": [{"secretRef": {"name": "more"}}],
}


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with run_api_server(tmp_path_factory.mktemp("kubernetes")) as env:
        yield env


@pytest.fixture
def namespace(kubernetes):
    return Namespace(kubernetes)


@pytest.fixture
def helm(tmp_path):
    """Helm with no cluster and no user configuration."""
    return lambda *arguments, **options: run_program(
        "helm", *arguments, env={"HOME": tmp_path}, **options
    )


@pytest.fixture
def values(tmp_path):
    return lambda **changes: ("-f", write_yaml(tmp_path / "values.yaml", changes))


@pytest.fixture
def billing(tmp_path, helm):
    chart = shutil.copytree(ROOT / "helm", tmp_path / "helm") / "examples/billing"
    helm("dependency", "update", "--skip-refresh", chart)
    return chart


@pytest.fixture
def render(helm, values):
    def render_objects(**changes):
        text = helm("template", "orders", CHART, "-f", RELAY, *values(**changes))
        found = filter(None, YAML(typ="safe").load_all(text))
        return {
            manifest["kind"] + manifest["metadata"]["name"][len("orders-amqp-gate") :]: manifest
            for manifest in found
        }

    return render_objects


def create_deployment_pod(namespace, deployment):
    """Create the pod, as a controller would: Pod Security is enforced only on pods."""
    template = namespace.get_object("deployment", deployment)["spec"]["template"]
    namespace.apply_object(
        "Pod", "first", labels=template["metadata"]["labels"], spec=template["spec"]
    )
    return template["spec"]


def create_broker_settings(environment, namespace):
    environment.create_user("gate")
    namespace.apply_object("Secret", "gate-login", stringData={"password": "s3cret-pw"})
    return {
        "url": environment.url.replace("guest:guest@", ""),
        "username": f"gate-{environment.vhost}",
    }


def start_container(environment, cli, namespace, pod, container):
    namespace.mount_volumes(pod, container, environment.directory / "pod")
    *command, file = container["args"]
    assert command == ["run", "-c"]
    settings = environment.directory / "pod" / file.lstrip("/")
    checked = cli("check", "-c", settings, "--broker")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    environment.gates.append(gate := GateProcess(settings).start())
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        if probe in container:
            gate.wait_for_endpoint(container[probe]["httpGet"]["path"])
    return gate


def test_deployment_and_sidecar_pass_strict_lint(helm, values, billing):
    for arguments in ([CHART], [CHART, "-f", RELAY, *values(**ALL_OPTIONS)], [billing]):
        assert "0 chart(s) failed" in helm("lint", "--strict", *arguments)


def test_deployment_reloads_schemas_and_routes_and_rolls_on_other_settings(
    environment, cli, namespace, values
):
    settings = {"broker": create_broker_settings(environment, namespace)}

    def upgrade_release(**changes):
        namespace.run_helm("upgrade", "--install", "orders", CHART, "-f", RELAY, *values(**changes))
        return namespace.get_object("deployment", "orders-amqp-gate")["metadata"]["generation"]

    assert upgrade_release(settings=settings) == 1
    pod = create_deployment_pod(namespace, "orders-amqp-gate")
    [container] = pod["containers"]
    assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"
    environment.bind_queue()
    gate = start_container(environment, cli, namespace, pod, container)
    assert (
        0
        < pod["terminationGracePeriodSeconds"] - load_settings(gate.settings_file).shutdown_grace
        < 9
    )
    environment.publish_messages([make_order(1), make_invalid_order(2)])
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [2]

    assert (
        upgrade_release(settings=settings, schemas={"order.created/2.json": '{"required": ["id"]}'})
        == 1
    )
    namespace.mount_volumes(pod, container, environment.directory / "pod")
    wait_until(lambda: gate.get_metric("schemas") == 2)
    environment.publish_message(make_invalid_order(3))
    assert get_order_ids(environment.consume_messages("billing", 1)) == [3]

    assert upgrade_release(settings={**settings, "routes": [make_route(mode="observe")]}) == 1
    namespace.mount_volumes(pod, container, environment.directory / "pod")
    wait_until(lambda: gate.get_metric("route_info", mode="observe"))

    assert upgrade_release(settings={**settings, "limits": {"body": "1MiB"}}) == 2


def test_observe_mode_needs_no_schemas_and_enforcing_needs_no_rollout(
    cli, helm, namespace, values, tmp_path
):
    def create_options(mode, **changes):
        route = make_route(mode=mode)
        guard = {"name": mode, "queue": mode, "mode": mode, "dead_letter": route["dead_letter"]}
        edge = {"listen": "0.0.0.0:5673", "guards": [guard]}
        settings = {"broker": {"url": "amqp://127.0.0.1"}, "routes": [route], "edge": edge}
        return "orders", CHART, *values(settings=settings, **changes)

    namespace.run_helm("install", *create_options("observe"))
    pod = create_deployment_pod(namespace, "orders-amqp-gate")
    namespace.mount_volumes(pod, pod["containers"][0], tmp_path)
    assert cli("check", "-c", tmp_path / "etc/amqp-gate/gate.yaml").returncode == 0

    assert "no schemas" in helm("template", *create_options("enforce"), expect_failure=True)
    namespace.run_helm("upgrade", *create_options("enforce", schemas={"order.json": "{}"}))
    assert namespace.get_object("deployment", "orders-amqp-gate")["metadata"]["generation"] == 1


def test_sidecar_guards_the_service_in_its_pod(environment, cli, namespace, values, billing):
    listen = f"127.0.0.1:{find_free_port()}"
    settings = {
        "broker": create_broker_settings(environment, namespace),
        "edge": {"listen": listen},
    }
    namespace.run_helm(
        "install", "billing", billing, *values(**{"amqp-gate": {"settings": settings}})
    )
    assert namespace.run_kubectl("get", "deployments", "-o", "name") == "deployment.apps/billing\n"
    pod = create_deployment_pod(namespace, "billing")
    [container] = pod["initContainers"]
    assert container["restartPolicy"] == "Always"
    probes = {
        key: probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")
    }
    assert probes == {"startupProbe": "/healthz", "livenessProbe": "/healthz"}
    assert pod["terminationGracePeriodSeconds"] == 30 + 25

    environment.bind_queue("billing.work")
    start_container(environment, cli, namespace, pod, container)
    environment.publish_messages([make_invalid_order(1), make_order(2)], exchange="orders")
    url = f"amqp://guest:guest@{listen}/{environment.vhost}"
    with pika.BlockingConnection(pika.URLParameters(url)) as service:
        deliveries = service.channel().consume("billing.work", inactivity_timeout=30)
        assert get_order_ids([next(deliveries)]) == [2]
        assert get_order_ids(environment.consume_messages("billing.dead", 1)) == [1]


def test_optional_objects_install_and_restricted_is_enforced(namespace, values):
    for kind in ("PodMonitor", "PrometheusRule"):
        namespace.define_resource_type("monitoring.coreos.com", "v1", kind)
    for kind in ("ScaledObject", "TriggerAuthentication"):
        namespace.define_resource_type("keda.sh", "v1alpha1", kind)
    namespace.run_helm("install", "orders", CHART, "-f", RELAY, *values(**ALL_OPTIONS))
    pod = create_deployment_pod(namespace, "orders-amqp-gate")
    labels = namespace.get_object("pod", "first")["metadata"]["labels"].items()
    ports = {port["name"] for port in pod["containers"][0]["ports"]}
    monitor, budget, service, scaled = (
        namespace.get_object(kind, "orders-amqp-gate")["spec"]
        for kind in ("podmonitor", "pdb", "service", "scaledobject")
    )
    assert monitor["selector"]["matchLabels"].items() <= labels
    assert budget["selector"]["matchLabels"].items() <= labels
    assert service["selector"].items() <= labels
    assert {monitor["podMetricsEndpoints"][0]["port"], service["ports"][0]["targetPort"]} == ports
    assert [trigger["metadata"]["queueName"] for trigger in scaled["triggers"]] == [
        "orders.inbound"
    ]

    del pod["containers"][0]["securityContext"]["seccompProfile"]
    assert "violates PodSecurity" in namespace.apply_object(
        "Pod", "second", spec=pod, expect_failure=True
    )


def test_existing_settings_set_the_grace_period_and_roll_the_pods(namespace):
    def upgrade_release(text):
        namespace.apply_object("ConfigMap", "mine", data={"gate.yaml": text})
        namespace.run_helm(
            "upgrade", "--install", "orders", CHART, "--set", "existingSettings=mine"
        )
        return namespace.get_object("deployment", "orders-amqp-gate")

    first = upgrade_release("shutdown_grace: 1.5m")
    assert first["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 95
    assert upgrade_release("shutdown_grace: 90s")["metadata"]["generation"] == 2


def test_monitoring_is_opt_in_and_contains_rules_and_dashboard(render):
    default_objects = {
        "Deployment",
        "PodDisruptionBudget",
        "ConfigMap-settings",
        "ConfigMap-schemas",
    }
    assert render().keys() == default_objects
    objects = render(**ALL_OPTIONS)
    assert "replicas" not in objects["Deployment"]["spec"]
    dashboard = objects["ConfigMap-dashboard"]["data"]["amqp-gate.json"]
    assert json.loads(dashboard) == json.loads(DASHBOARD.read_bytes())
    rules = ALERTS.read_text().replace("docs/alerts.md", "https://wiki.example/gate")
    assert objects["PrometheusRule"]["spec"] == read_yaml(rules.replace("platform", "sre"))


def test_scaled_object_name_fits_the_limit_of_keda(helm, values):
    names = set()
    for release in ("r" * 44, "r" * 45, "r" * 52 + "a", "r" * 52 + "b"):
        text = helm("template", release, CHART, "-f", RELAY, *values(**ALL_OPTIONS))
        objects = {item["kind"]: item for item in YAML(typ="safe").load_all(text) if item}
        scaled_object = objects["ScaledObject"]
        assert len("keda-hpa-" + scaled_object["metadata"]["name"]) <= 63
        target = scaled_object["spec"]["scaleTargetRef"]["name"]
        assert target == objects["Deployment"]["metadata"]["name"]
        names.add(scaled_object["metadata"]["name"])
    assert len(names) == 4 and "r" * 44 + "-amqp-gate" in names


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"mode": "obsreve"}, "'enforce', 'observe'"), ({"moed": "observe"}, "'moed' not allowed")],
)
def test_misspelled_guard_mode_reports_only_its_cause(helm, values, change, cause):
    guard = {"name": "g", "queue": "q", "dead_letter": make_route()["dead_letter"], **change}
    settings = {"edge": {"listen": "0.0.0.0:5673", "guards": [guard]}}
    error = helm("template", CHART, "-f", RELAY, *values(settings=settings), expect_failure=True)
    assert cause in error and "want null" not in error and "pattern" not in error


@pytest.mark.parametrize("schema", ["true", '{"$ref": "../order.created.json"}'])
def test_example_chart_ships_schemas_in_subdirectories(cli, namespace, billing, tmp_path, schema):
    (billing / "schemas/refund.issued").mkdir()
    (billing / "schemas/refund.issued/1.json").write_text(schema)
    namespace.apply_object("Secret", "gate-login", stringData={"password": "unused"})
    namespace.run_helm("install", "billing", billing)
    pod = create_deployment_pod(namespace, "billing")
    namespace.mount_volumes(pod, pod["initContainers"][0], tmp_path / "pod")
    report = cli("check", "--json", "-c", tmp_path / "pod/etc/amqp-gate/gate.yaml").stdout
    assert json.loads(report)["types"] == ["order.created", "refund.issued"]


def test_settings_and_schemas_keep_their_exact_values(render, tmp_path):
    arguments = {"x-max-length-bytes": 10_000_000_000, "x-note": "0o17", "x-on": "no"}
    routes = [
        make_route(queue_arguments=arguments, prefetch="${PREFETCH:-7}", name="größe: {{ 1 }}")
    ]
    text = '\ufeff{"maximum": 9223372036854775807,\r\n "const": null, "title": "é {{"}\r\n'
    objects = render(settings={"routes": routes, "broker": {"password_file": None}},
                     schemas={"a.json": text})  # fmt: skip
    assert objects["ConfigMap-schemas"]["data"]["a.json"] == text
    (tmp_path / "gate.yaml").write_text(objects["ConfigMap-settings"]["data"]["gate.yaml"])
    [loaded] = load_settings(tmp_path / "gate.yaml").routes
    assert repr(loaded.queue_arguments) == repr(arguments)
    assert (loaded.prefetch, loaded.name) == (7, "größe: {{ 1 }}")


def test_schemas_with_file_references_keep_their_directories(cli, namespace, values, tmp_path):
    schemas = {
        "order.created/1.json": '{"$ref": "../shared/order.json"}',
        "shared/order.json": json.dumps(ORDER_SCHEMA),
        "urn%3Aorder.json": "true",
    }
    namespace.apply_object("Secret", "gate-login", stringData={"password": "unused"})
    namespace.run_helm("install", "orders", CHART, "-f", RELAY, *values(schemas=schemas))
    pod = create_deployment_pod(namespace, "orders-amqp-gate")
    namespace.mount_volumes(pod, pod["containers"][0], tmp_path)
    report = json.loads(cli("check", "--json", "-c", tmp_path / "etc/amqp-gate/gate.yaml").stdout)
    assert report["ok"] and sorted(report["types"]) == ["order.created", "urn:order"]


SCALING = {"enabled": True, "urlSecret": {"name": "keda-login"}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mode": "daemon"}, "'deployment', 'sidecar'"),
        ({"replicaCount": 3}, "'replicaCount' not allowed"),
        ({"settings": {"routes": [make_route(exchnage="x")]}}, "'exchnage' not allowed"),
        (
            {"settings": {"routes": [make_route(dead_letter=None)]}},
            "missing property 'dead_letter'",
        ),
        ({"settings": {"routes": []}}, "routes, retries or an edge"),
        ({"settings": {"shutdown_grace": 20}}, "/settings/shutdown_grace"),
        ({"settings": {"shutdown_grace": "${GRACE}"}}, "set terminationGracePeriodSeconds"),
        ({"terminationGracePeriodSeconds": 20}, "more than shutdown_grace"),
        ({"settings": {"broker": {"url": ["amqp://a:hunter2@b"]}}}, "holds a password"),
        ({"settings": {"registry": {"token": "hunter2"}}}, "holds a password or token"),
        ({"secrets": []}, "gate-login, which is not listed"),
        ({"settings": {"http": {"listen": "0.0.0.0:80"}}}, "set http.host and http.port"),
        ({"settings": {"edge": {"listen": "127.0.0.1:5673"}}}, "open to other pods"),
        ({"settings": {"registry": {"url": "http://registry"}}}, "would not be used"),
        ({"settings": {"registry": {"path": "contracts"}}}, "must be in schemas/"),
        ({"existingSchemas": "mine"}, "not both"),
        ({"schemas": {"a.json": "{,}"}}, "a.json is not JSON"),
        ({"schemas": {"a.json": {"type": "object"}}}, "want string"),
        ({"autoscaling": {"enabled": True}}, "urlSecret.name must name a Secret"),
        ({"autoscaling": {**SCALING, "minReplicas": 9}}, "more than autoscaling.maxReplicas"),
        ({"autoscaling": SCALING, "mode": "sidecar"}, "scales with its service"),
        ({"autoscaling": SCALING, "settings": {"routes": [make_route(ordered=True)]}}, "can scale"),
        (
            {"autoscaling": SCALING, "settings": {"routes": [make_route(ordering_key="exchange")]}},
            "can scale",
        ),
    ],
)
def test_bad_values_fail_with_their_cause(helm, values, changes, cause):
    error = helm("template", "orders", CHART, "-f", RELAY, *values(**changes), expect_failure=True)
    assert cause in error
    assert "hunter2" not in error
