"""Runs `dlq` in a test's virtual host, and creates dead letters without starting a gate."""

import json
import subprocess

from testkit.gate_process import COMMAND
from tests.environment import make_route

UNLIMITED_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
DEFAULT_QUORUM = {"x-queue-type": "quorum"}
DEAD_LETTER_ARGUMENTS = {
    "x-dead-letter-exchange": "orders.dlx",
    "x-dead-letter-routing-key": "orders.dead",
}


def make_gate_headers(**overrides):
    """Return the headers of a dead letter that the gate published."""
    defaults = {
        "reason": "unroutable",
        "error": "no queue is bound",
        "type": "order.created",
        "route": "orders",
        "time": "1700000000000",
        "exchange": "orders.front",
        "routing_key": "order.eu",
    }
    return {
        f"x-gate-{name.replace('_', '-')}": value for name, value in (defaults | overrides).items()
    }


class DlqCliRunner:
    def __init__(self, environment, cli):
        self.environment, self._cli, self.processes = environment, cli, []
        self.write_settings()

    def write_settings(self, **sections):
        self.settings_file = self.environment.write_settings(**sections)

    def set_correctable(self, *pointers, **overrides):
        self.write_settings(routes=[make_route(correctable=pointers, **overrides)])

    def declare_topology(self, arguments=UNLIMITED_QUORUM):
        """Declare the dead-letter queue, and bind `billing` to the target exchange."""
        channel = self.environment.channel
        channel.exchange_declare("orders.dlx", "topic", durable=True)
        channel.queue_declare("orders.dead", durable=True, arguments=arguments)
        channel.queue_bind("orders.dead", "orders.dlx", "orders.dead")
        self.environment.bind_queue()

    def publish_dead_letters(self, bodies, headers=None, **properties):
        headers = make_gate_headers() if headers is None else headers
        self.environment.publish_messages(
            bodies, "orders.dlx", "orders.dead", headers=headers, **properties
        )

    def reject_messages(self, bodies, queue="orders.inbound", **properties):
        """Publish `bodies` to `queue` and reject them, so that the broker dead-letters them."""
        environment, initial_depth = (
            self.environment,
            self.environment.get_queue_depth("orders.dead"),
        )
        environment.channel.queue_declare(queue, durable=True, arguments=DEAD_LETTER_ARGUMENTS)
        exchange = f"{queue}.front"
        environment.channel.exchange_declare(exchange, "fanout")
        environment.channel.queue_bind(queue, exchange)
        for body in bodies:
            environment.publish_message(body, exchange, **properties)
            environment.channel.basic_reject(
                environment.channel.basic_get(queue)[0].delivery_tag, requeue=False
            )
        environment.wait_for_depth("orders.dead", initial_depth + len(bodies))

    def run_command(self, command, *flags, exit_code=0):
        result = self._cli(
            "dlq", command, "-c", self.settings_file, *flags, stdin=subprocess.DEVNULL
        )
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result

    def run_json(self, command, *flags, exit_code=0):
        lines = self.run_command(command, "--json", *flags, exit_code=exit_code).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def start_command(self, command, *flags, **streams):
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **streams}
        arguments = [COMMAND, "dlq", command, "-c", self.settings_file, *map(str, flags)]
        self.processes.append(subprocess.Popen(arguments, **streams))
        return self.processes[-1]
