"""Messages that could stall a running gate or exhaust its memory."""

import contextlib
import gzip
import json
import sys
from pathlib import Path

import psutil
import pytest

from testkit.polling import wait_until
from tests.dlq.helpers import DlqCliRunner
from tests.environment import DEAD_LETTER, get_order_ids, make_order, make_route

CHART_MEMORY_LIMIT_MIB = 512
SMALL_EXPONENTS = b"[%b]" % b",".join(b"1e-%d" % exponent for exponent in range(400, 1600))


def read_peak_rss_mib(process):
    """Return 0 for a process that has exited."""
    with contextlib.suppress(OSError, IndexError):
        return (
            int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
        )
    return 0


def test_slow_validation_does_not_delay_other_route_or_shutdown(environment):
    environment.write_schema("set", {"uniqueItems": True})
    environment.bind_queue()
    slow_route = make_route(
        name="sets",
        queue="sets.inbound",
        bind=[{"exchange": "sets.front", "routing_key": "#"}],
        dead_letter=DEAD_LETTER | {"queue": "sets.dead"},
    )
    gate = environment.start_gate(routes=[make_route(), slow_route], shutdown_grace="1s")
    process = psutil.Process(gate.process.pid)
    environment.publish_message(SMALL_EXPONENTS, "sets.front", type="set")
    [worker] = wait_until(process.children, "a worker process", 10)

    environment.publish_message(make_order(1))
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert gate.request_endpoint("/healthz")[0] == 200
    assert worker.is_running()
    gate.stop()
    assert not worker.is_running()
    environment.wait_for_depth("sets.inbound", 1)


def test_only_redelivered_message_is_validated_in_worker(environment):
    environment.bind_queue()
    gate = environment.start_gate()
    environment.publish_message(make_order(1))
    environment.wait_for_depth("billing", 1)
    assert not psutil.Process(gate.process.pid).children()
    assert gate.stop() == 0

    environment.publish_message(make_order(2))
    with environment.channel.connection.channel() as channel:
        assert channel.basic_get("orders.inbound")[0]
    gate = environment.start_gate()
    assert get_order_ids(environment.consume_messages("billing", 2)) == [1, 2]
    assert len(psutil.Process(gate.process.pid).children()) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_process_tree_stays_within_chart_memory_limit(environment):
    environment.write_schema("set", {"uniqueItems": True})
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_route(dead_letter=DEAD_LETTER | {"method": "copy"})])
    process = psutil.Process(gate.process.pid)
    body = b"[%b]" % b",".join(b'{"id":%d}' % index for index in range(750_000))
    environment.publish_message(body, type="set")
    environment.publish_message(gzip.compress(body, 1), type="set", content_encoding="gzip")
    environment.publish_message(make_order(1, pad="x" * (15 << 20)))
    worker_peaks = [0]

    def is_relayed():
        worker_peaks.append(sum(map(read_peak_rss_mib, process.children())))
        return environment.get_queue_depth("billing") == 1

    wait_until(is_relayed, "the last message", 90)
    print("peak MiB:", gate.get_peak_rss_mib(), max(worker_peaks))
    assert gate.get_peak_rss_mib() + max(worker_peaks) < CHART_MEMORY_LIMIT_MIB
    for _, properties, _ in environment.consume_messages("orders.dead", 2):
        assert properties.headers["x-gate-reason"] == "too_large"
        assert properties.headers["x-gate-error"] == "takes more than 224 MiB to validate"


def test_dlq_show_explains_large_invalid_body_with_fastjsonschema(environment, cli):
    environment.write_schema("list", {"items": {"properties": {"id": {"type": "integer"}}}})
    dlq = DlqCliRunner(environment, cli)
    dlq.write_settings(registry={"path": "schemas", "engine": "fastjsonschema"})
    dlq.declare_topology()
    dlq.reject_messages([json.dumps([{"id": 1}] * 300_000 + [{"id": "x"}]).encode()], type="list")
    [details] = dlq.run_json("show")
    assert [error["pointer"] for error in details["errors"]] == ["/300000/id"]
