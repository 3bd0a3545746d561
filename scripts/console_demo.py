"""`make demo ARGS=--console`: runs the console on a private broker with example dead letters."""

import contextlib
import json
import random
import secrets
import signal
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pika
from pika.adapters.blocking_connection import BlockingChannel

from testkit.console_process import ConsoleProcess
from testkit.gate_process import GateProcess
from testkit.rabbitmq_node import RabbitMqNode

USER = "demo"
_AMOUNT = {"type": "number", "exclusiveMinimum": 0}
_CURRENCY = {"enum": ["EUR", "GBP", "USD"]}
_SENSITIVE_TEXT = {"type": "string", "x-gdpr-sensitive": True}


def _build_object_schema(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(properties), "properties": properties}


_ITEM = _build_object_schema(sku={"type": "string"}, quantity={"type": "integer", "minimum": 1})
_SCHEMAS = frozendict(
    {
        "order.created/1": _build_object_schema(
            order_id={"type": "string"}, amount=_AMOUNT, legacy_total={"type": "string"}
        ),
        "order.created/2": _build_object_schema(
            order_id={"type": "string"},
            amount=_AMOUNT,
            currency=_CURRENCY,
            customer=_build_object_schema(name=_SENSITIVE_TEXT, email=_SENSITIVE_TEXT),
            items={"type": "array", "items": _ITEM},
        ),
        "payment.captured": _build_object_schema(
            order_id={"type": "string"}, amount=_AMOUNT, currency=_CURRENCY, iban=_SENSITIVE_TEXT
        ),
    }
)
# The route, type, producers, count, age range in minutes, and faulty fields of each incident.
_INCIDENTS = (
    ("orders", "order.created", ["checkout-web"] * 4 + ["checkout-ios"], 1284, (2, 95), "amount"),
    ("payments", "payment.captured", ["psp-adapter"], 342, (150, 240), "currency"),
    ("orders", "order.created", ["partner-import"], 87, (5, 470), "items"),
    ("orders", "order.amended", ["back-office"], 23, (280, 400), None),
)


def _write_settings(directory: Path, url: str) -> Path:
    for name, schema in _SCHEMAS.items():
        file = directory / "schemas" / f"{name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(schema, indent=2))
    routes = [
        {
            "name": name,
            "queue": f"{name}.inbound",
            "bind": [{"exchange": f"{name}.front", "routing_key": "#"}],
            "exchange": name,
            "correctable": ["/amount", "/currency", "/items"],
            "dead_letter": {
                "exchange": f"{name}.dlx",
                "queue": f"{name}.dead",
                "owner": f"team-{name}",
                "method": "copy",
            },
        }
        for name in ("orders", "payments")
    ]
    file = directory / "gate.yaml"
    sections = {"broker": {"url": url}, "registry": {"path": "schemas"}, "routes": routes}
    file.write_text(json.dumps(sections, indent=2))
    return file


def _build_body(route: str, number: int, faulty_field: str | None) -> dict[str, Any]:
    amount = (499 + number * 137 % 24000) / 100
    body: dict[str, Any] = {"order_id": f"A-{number}", "amount": amount, "currency": "EUR"}
    if route == "payments":
        body["iban"] = f"DE00{number:018}"
    else:
        body["customer"] = {"name": f"Customer {number}", "email": f"c{number}@example.com"}
        body["items"] = [{"sku": f"SKU-{number % 900 + 100}", "quantity": 1 + number % 3}]
    faults = {
        "amount": f"{amount:.2f}",
        "currency": "eur",
        "items": [{"sku": "GIFT-WRAP", "quantity": 0}],
    }
    return body | ({faulty_field: faults[faulty_field]} if faulty_field else {})


def _create_dead_letters(channel: BlockingChannel) -> None:
    """Send invalid messages through the gate, and backdate the dead letters for the histograms."""
    generator, number, dead_letters = random.Random(1), 48000, []
    for route, type_name, producers, count, age_range, faulty_field in _INCIDENTS:
        for _ in range(count):
            number += 1
            properties = pika.BasicProperties(
                type=type_name,
                app_id=generator.choice(producers),
                message_id=f"{route[:-1]}-{number}",
                content_type="application/json",
                headers={"traceparent": f"00-{generator.randbytes(16).hex()}-{number:016x}-01"},
            )
            body = json.dumps(_build_body(route, number, faulty_field))
            key = f"{route[:-1]}.{generator.choice(('eu', 'eu', 'uk', 'us'))}"
            channel.basic_publish(f"{route}.front", key, body, properties)
        for method, properties, body in islice(channel.consume(f"{route}.dead"), count):
            age_seconds = 60 * generator.triangular(*age_range)
            properties.headers["x-gate-time"] = str(int(1000 * (time.time() - age_seconds)))
            dead_letters.append((method.exchange, method.routing_key, body, properties))
            channel.basic_ack(method.delivery_tag)
        channel.cancel()
    channel.confirm_delivery()
    for dead_letter in dead_letters:
        channel.basic_publish(*dead_letter)


@contextlib.contextmanager
def open_demo_console(password: str) -> Iterator[ConsoleProcess]:
    """Run a broker, a gate and a console, on which USER can log in with `password`."""
    with (
        RabbitMqNode(f"default_user = {USER}\ndefault_pass = {password}", plugins=()) as node,
        tempfile.TemporaryDirectory() as directory,
    ):
        url = node.url.replace("guest:guest", f"{USER}:{password}")
        settings_file = _write_settings(Path(directory), url)
        with GateProcess(settings_file) as gate:
            gate.wait_for_endpoint()
            with pika.BlockingConnection(pika.URLParameters(url)) as connection:
                channel = connection.channel()
                for exchange in ("orders", "payments"):
                    channel.queue_declare(f"{exchange}.consumer", durable=True)
                    channel.queue_bind(f"{exchange}.consumer", exchange, "#")
                _create_dead_letters(channel)
            with ConsoleProcess(settings_file) as console:
                yield console


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting a private RabbitMQ, a gate and the console", flush=True)
    demo_password = f"demo-{secrets.token_hex(4)}"
    with contextlib.suppress(KeyboardInterrupt), open_demo_console(demo_password) as demo_console:
        print(f"\n  Address   {demo_console.url}/\n  User      {USER}\n  Password  {demo_password}")
        print(
            "\nTry the transform `.amount |= tonumber` on the largest group. Ctrl-C stops.",
            flush=True,
        )
        demo_console.process.wait()
