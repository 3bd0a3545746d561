"""The features that need a broker or a running gate. Each run has its own virtual host."""

import json
import signal
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pika

from bench.resource_usage import get_tree_cpu_seconds
from bench.scaling import inputs
from bench.scaling.file_cases import FileBuilder, assert_inferred_schema
from bench.scaling.inputs import generate_types, write_files
from bench.scaling.measurement import Case, Measurement, assert_equal, run_command
from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from testkit.rabbitmq_node import RabbitMqNode

_BINDINGS_PER_QUEUE = 10


class _VirtualHost(NamedTuple):
    node: RabbitMqNode
    name: str
    channel: Any

    def build_settings(self, route_count: int = 1, **route_settings: Any) -> dict[str, Any]:
        settings = inputs.build_settings(route_count, self.node.url + self.name)
        settings["broker"]["management_url"] = f"http://127.0.0.1:{self.node.http_port}"
        for route in settings["routes"]:
            route |= {"queue_type": "classic", **route_settings}
        return settings

    def list_bindings(self, exchange: str) -> list[Any]:
        """Return the bindings from `exchange` to queues."""
        path = "exchanges", self.name, exchange, "bindings", "source"
        bindings = self.node.call_management_api("GET", *path)
        return [binding for binding in bindings if binding["destination_type"] == "queue"]


@contextmanager
def _create_virtual_host(node: RabbitMqNode) -> Iterator[_VirtualHost]:
    """Yield a virtual host that has the topic exchange `live`."""
    node.call_management_api("PUT", "vhosts", name := uuid.uuid4().hex)
    permissions = dict.fromkeys(["configure", "write", "read"], ".*")
    node.call_management_api("PUT", "permissions", name, "guest", **permissions)
    with pika.BlockingConnection(pika.URLParameters(f"{node.url}{name}?heartbeat=0")) as connection:
        (channel := connection.channel()).exchange_declare("live", "topic", durable=True)
        yield _VirtualHost(node, name, channel)
    node.call_management_api("DELETE", "vhosts", name)


def _create_gate(directory: Path, settings: dict[str, Any], schemas: inputs.Files) -> GateProcess:
    write_files(directory, {"gate.yaml": settings})
    write_files(directory / "schemas", schemas)
    return GateProcess(directory / "gate.yaml")


def _measure_reload(gate: GateProcess, event: str) -> Measurement:
    """Measure from SIGHUP to the log line `event`. Polling for changes would add up to 0.5 s."""
    start_time, start_cpu_seconds = datetime.now(UTC), get_tree_cpu_seconds(gate.process.pid)
    gate.process.send_signal(signal.SIGHUP)
    [log_line, *_] = wait_until(lambda: gate.read_logs(event), event, 120)
    cpu_seconds = get_tree_cpu_seconds(gate.process.pid) - start_cpu_seconds
    seconds = (datetime.fromisoformat(log_line["timestamp"]) - start_time).total_seconds()
    return Measurement(seconds, cpu_seconds, gate.get_peak_rss_mib())


def _measure_schema_reload(
    build_files: FileBuilder, node: RabbitMqNode, directory: Path, size: int
) -> Measurement:
    """Add one type."""
    old_files, new_files = (build_files(generate_types(count)) for count in (size - 1, size))
    changes = {
        name: new_files[name] for name in new_files if new_files[name] != old_files.get(name)
    }
    write_files(directory / "staged", changes)
    with (
        _create_virtual_host(node) as vhost,
        _create_gate(directory, vhost.build_settings(), old_files) as gate,
    ):
        type_count = gate.wait_for_endpoint(timeout=120).get_metric("schemas")
        for name in changes:
            (directory / "staged" / name).replace(directory / "schemas" / name)
        measurement = _measure_reload(gate, "schemas reloaded")
        assert_equal("the number of types", gate.get_metric("schemas"), type_count + 1)
    return measurement


def _measure_settings_reload(node: RabbitMqNode, directory: Path, size: int) -> Measurement:
    """Change the mode of every route."""
    schemas = inputs.build_json_schema_files(generate_types(1))
    with (
        _create_virtual_host(node) as vhost,
        _create_gate(directory, vhost.build_settings(size), schemas) as gate,
    ):
        gate.wait_for_endpoint()
        write_files(directory, {"staged.yaml": vhost.build_settings(size, mode="observe")})
        (directory / "staged.yaml").replace(gate.settings_file)
        measurement = _measure_reload(gate, "settings reloaded")
        assert_equal("routes in observe mode", gate.get_metric("route_info", mode="observe"), size)
    return measurement


def _measure_interception(
    commands: list[str], node: RabbitMqNode, directory: Path, size: int
) -> Measurement:
    """Run `commands` in order, and measure the last."""
    schemas = inputs.build_json_schema_files(generate_types(1))
    with (
        _create_virtual_host(node) as vhost,
        _create_gate(directory, vhost.build_settings(intercept="live"), schemas) as gate,
    ):
        for index in range(size):
            vhost.channel.queue_declare(
                queue := f"queue{index // _BINDINGS_PER_QUEUE}", durable=True
            )
            vhost.channel.queue_bind(queue, "live", f"event{index}.*")
        gate.wait_for_endpoint()
        for command in commands:
            measurement, _ = run_command(directory, command, "-c", "gate.yaml", "--yes")
            counts = [len(vhost.list_bindings(exchange)) for exchange in ("live", "valid0")]
            expected_counts = [0, size] if command == "attach" else [size, 0]
            assert_equal(f"the binding counts after {command}", counts, expected_counts)
    return measurement


def _measure_live_infer(node: RabbitMqNode, directory: Path, size: int) -> Measurement:
    """Publish until `infer` unbinds, because it drops messages that it cannot read in time.

    The elapsed time includes the wait for this publisher.
    """
    [message_type] = generate_types(1)
    bodies = [json.dumps(payload) for payload in message_type.iter_payloads(size)]
    properties = pika.BasicProperties(type=message_type.name)
    with _create_virtual_host(node) as vhost, ThreadPoolExecutor() as executor:
        write_files(directory, {"gate.yaml": vhost.build_settings()})
        options = "-c", "gate.yaml", "-o", "schemas", "--exchange", "live", "--yes"
        result = executor.submit(run_command, directory, "infer", *options, f"--count={size}")
        wait_until(lambda: result.done() or vhost.list_bindings("live"), "the binding of infer")
        while not result.done() and vhost.list_bindings("live"):
            for body in bodies:
                vhost.channel.basic_publish("live", "event", body, properties)
        measurement, output = result.result()
    assert_inferred_schema(directory, message_type, output, size)
    return measurement


def list_cases(get_node: Callable[[], RabbitMqNode]) -> list[Case]:
    """Return the cases, which call `get_node` only when they run."""

    def create_case(feature: str, size: int, unit: str, *call: Any) -> Case:
        return Case(feature, size, unit, lambda *run: partial(*call)(get_node(), *run))

    reloaded_files = {
        "JSON Schema": inputs.build_json_schema_files,
        "Protobuf": inputs.build_proto_files,
        "Avro": inputs.build_avro_files,
        "AsyncAPI in YAML": inputs.build_asyncapi_files,
    }
    return [
        create_case("`infer`, live traffic", 1000, "messages", _measure_live_infer),
        create_case("`attach`", 30, "bindings", _measure_interception, ["attach"]),
        create_case("`detach`", 30, "bindings", _measure_interception, ["attach", "detach"]),
        create_case("Reload, settings", 10, "routes", _measure_settings_reload),
        *(
            create_case(f"Reload, {name}", 50, "types", _measure_schema_reload, build_files)
            for name, build_files in reloaded_files.items()
        ),
    ]
