import subprocess

from testkit.gate_process import COMMAND, GateProcess
from testkit.polling import wait_until
from tests.environment import get_order_ids, make_invalid_order
from tests.interception.helpers import (
    TAP,
    assert_succeeded,
    bind_three_queues,
    get_broker_variables,
    list_bindings,
)


def test_live_exchange_reaches_enforcement_and_detaches_with_each_message_once(environment, cli):
    traffic = bind_three_queues(environment)
    original_bindings = list_bindings(environment, "orders")
    directory, variables = environment.directory / "my-gate", get_broker_variables(environment)
    file = directory / "gate.yaml"

    def run_command(*arguments):
        return assert_succeeded(cli(*arguments, env=variables))

    with traffic.publish_continuously():
        run_command("init", directory, "--exchange", "orders")
        gate = GateProcess(file, variables).start()
        environment.gates.append(gate)
        run_command("attach", "-c", file, "--yes")
        run_command("infer", "-c", file, "-o", directory / "schemas", "--count", 100)
        file.write_text(file.read_text().replace("mode: observe", "mode: enforce"))
        wait_until(lambda: gate.get_metric("route_info", route="orders", mode="enforce"))
        traffic.wait_for_messages()
        environment.publish_message(make_invalid_order(-1), "orders")
        environment.wait_for_depth("orders.dead", 1)

        sample_directory = directory / "samples"
        arguments = "infer", "-c", file, "-o", sample_directory, "--duration", "5m"
        with subprocess.Popen([COMMAND, *arguments], env=variables) as sampler:
            try:
                wait_until(lambda: len(list_bindings(environment, TAP)) == 2, "infer to bind")
                run_command("detach", "-c", file, "--yes")
                traffic.wait_for_messages()
                assert sampler.poll() is None
            finally:
                sampler.kill()
        assert gate.stop() == 0

    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [-1]
    assert list_bindings(environment, "orders") == original_bindings
