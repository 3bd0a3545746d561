import pytest

from bench import measurements
from bench.environment import BenchmarkEnvironment
from bench.load_generator import MessageCountError, run_load
from bench.workloads import Workload, encode_publishes

PLAIN = Workload(200, invalid_percent=30)
COMPRESSED = Workload(200, invalid_percent=30, envelope=True, gzip=True, routes=2)


@pytest.mark.parametrize("workload", [PLAIN, COMPRESSED], ids=["plain", "compressed"])
@pytest.mark.parametrize("name", ["gate", "node", "aio-pika"])
def test_each_validating_implementation_dead_letters_invalid_messages(rabbitmq, name, workload):
    with BenchmarkEnvironment(rabbitmq, workload) as environment:
        figures = measurements.measure_backlog(environment, name)
        assert (environment.get_queue_depth("out"), environment.get_queue_depth("dead")) == (
            140,
            60,
        )
    assert min(figures["rate"], figures["cpu"], figures["rss"]) > 0


def test_measurement_fails_when_invalid_messages_are_forwarded(rabbitmq):
    with (
        BenchmarkEnvironment(rabbitmq, PLAIN) as environment,
        pytest.raises(MessageCountError, match="'out': 200, 'dead': 0"),
    ):
        measurements.measure_backlog(environment, "ceiling")


def test_load_generator_counts_multi_frame_messages_once(rabbitmq):
    workload = Workload(30, size=200_000)
    with BenchmarkEnvironment(rabbitmq, workload) as environment:
        sent, arrived = run_load(
            encode_publishes(workload, "target"),
            publish_url=environment.url,
            source=(environment.url, "out"),
        )
        assert len(sent) == len(arrived) == 30
        environment.assert_queue_depths(out=0)
