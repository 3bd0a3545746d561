"""The virtual host, directory and gates of one test, with pika as an independent client."""

import contextlib
import json

import pika

from testkit.gate_process import GateProcess
from testkit.polling import wait_until

ORDER_SCHEMA = {
    "type": "object",
    "required": ["id", "amount"],
    "properties": {"id": {"type": "integer"}, "amount": {"type": "number", "minimum": 0}},
}
DEAD_LETTER = {"exchange": "orders.dlx", "queue": "orders.dead", "owner": "team-orders"}


def make_order(number, **extra_fields):
    return json.dumps({"id": number, "amount": 9.5, **extra_fields}).encode()


def make_invalid_order(number):
    return json.dumps({"id": number}).encode()


def get_order_ids(messages):
    return [json.loads(body)["id"] for _, _, body in messages]


def make_route(**changes):
    """Return the route orders.front → orders.inbound → orders. A value of None omits its key."""
    settings = {
        "name": "orders",
        "queue": "orders.inbound",
        "bind": [{"exchange": "orders.front", "routing_key": "#"}],
        "exchange": "orders",
        "dead_letter": DEAD_LETTER,
    }
    return {key: value for key, value in (settings | changes).items() if value is not None}


class BrokerEnvironment:
    def __init__(self, rabbitmq, vhost, directory):
        self.rabbitmq, self.vhost, self.directory = rabbitmq, vhost, directory
        self.url = rabbitmq.url + vhost
        self.management_url = f"http://127.0.0.1:{rabbitmq.http_port}"
        self.gates = []
        self._connection = self._channel = None

    def __enter__(self):
        self.rabbitmq.call_management_api("PUT", "vhosts", self.vhost)
        self.set_permissions("guest")
        self.write_schema("order.created", ORDER_SCHEMA)
        return self

    def __exit__(self, *_):
        for gate in self.gates:
            gate.kill()
        if self._connection:
            with contextlib.suppress(pika.exceptions.AMQPError):
                self._connection.close()
        self.rabbitmq.call_management_api("DELETE", "vhosts", self.vhost)
        for gate in self.gates:
            log = gate.log_file.read_text()
            print(log[-6000:])
            assert "Traceback" not in log

    @property
    def channel(self):
        """A channel with confirms, reopened if the previous one was closed."""
        if not (self._connection and self._connection.is_open):
            self._connection = pika.BlockingConnection(
                pika.URLParameters(self.url + "?heartbeat=0")
            )
        if not (self._channel and self._channel.is_open):
            self._channel = self._connection.channel()
            self._channel.confirm_delivery()
        return self._channel

    def set_permissions(self, user, configure=".*", write=".*", read=".*"):
        self.rabbitmq.call_management_api(
            "PUT", "permissions", self.vhost, user, configure=configure, write=write, read=read
        )

    def create_user(self, name, tags="", **permissions):
        """Create the user `<name>-<vhost>` and return its URL."""
        name = f"{name}-{self.vhost}"
        self.rabbitmq.call_management_api("PUT", "users", name, password="s3cret-pw", tags=tags)
        self.set_permissions(name, **permissions)
        return self.url.replace("guest:guest", f"{name}:s3cret-pw")

    def set_policy(self, pattern, definition):
        self.rabbitmq.call_management_api(
            "PUT", "policies", self.vhost, "test", pattern=pattern, definition=definition
        )

    def write_schema(self, name, schema):
        file = self.directory / "schemas" / f"{name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(schema))

    def write_settings(self, **sections):
        """Write a settings file. Without routes, retries or edge, it gets `make_route()`."""
        if not sections.keys() & {"routes", "retries", "edge"}:
            sections["routes"] = [make_route()]
        sections["broker"] = {"url": self.url, **sections.get("broker", {})}
        file = self.directory / f"gate{len(self.gates)}.yaml"
        file.write_text(json.dumps({"registry": {"path": "schemas"}, **sections}, indent=1))
        return file

    def start_gate(self, endpoint="/readyz", **sections):
        gate = GateProcess(self.write_settings(**sections)).start()
        self.gates.append(gate)
        return gate.wait_for_endpoint(endpoint)

    def bind_queue(self, queue="billing", exchange="orders", key="#", **arguments):
        """Declare a queue and bind it to a topic exchange. `x_max_length` means x-max-length."""
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        self.channel.exchange_declare(exchange, "topic", durable=True)
        self.channel.queue_declare(queue, durable=True, arguments=arguments)
        self.channel.queue_bind(queue, exchange, key)

    def publish_message(self, body, exchange="orders.front", key="order.eu", **properties):
        self.channel.basic_publish(exchange, key, body, self._build_properties(properties))

    def publish_messages(self, bodies, exchange="orders.front", key="order.eu", **properties):
        """Publish in one transaction, which is much faster than one confirm for each message."""
        with self.channel.connection.channel() as channel:
            channel.tx_select()
            for body in bodies:
                channel.basic_publish(exchange, key, body, self._build_properties(properties))
            channel.tx_commit()

    def _build_properties(self, properties):
        return pika.BasicProperties(**{"type": "order.created", "delivery_mode": 2, **properties})

    def get_queue_depth(self, queue):
        """Return the number of ready messages, or None if the queue does not exist."""
        try:
            return self.channel.queue_declare(queue, passive=True).method.message_count
        except pika.exceptions.ChannelClosedByBroker:
            # pika would raise the error again at the next use of the connection.
            with contextlib.suppress(pika.exceptions.ChannelClosedByBroker):
                self._connection.process_data_events()
            return None

    def get_consumer_count(self, queue):
        return self.channel.queue_declare(queue, passive=True).method.consumer_count

    def wait_for_depth(self, queue, count, timeout=30):
        wait_until(
            lambda: self.get_queue_depth(queue) == count, f"{count} messages in {queue}", timeout
        )

    def consume_messages(self, queue, count, timeout=30):
        """Drain `queue`, and return exactly `count` (method, properties, body) tuples."""
        wait_until(
            lambda: (self.get_queue_depth(queue) or 0) >= count,
            f"{count} messages in {queue}",
            timeout,
        )
        messages = self.drain_queue(queue)
        assert len(messages) == count
        return messages

    def drain_queue(self, queue):
        messages = []
        if count := self.get_queue_depth(queue):
            with self.channel.connection.channel() as channel:
                channel.basic_qos(prefetch_count=min(count, 65535))
                for message in channel.consume(queue, inactivity_timeout=20):
                    assert message[0], f"{queue} delivered {len(messages)} of {count} messages"
                    messages.append(message)
                    if len(messages) == count:
                        channel.basic_ack(message[0].delivery_tag, multiple=True)
                        break
        return messages
