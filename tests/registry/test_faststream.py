"""The unedited AsyncAPI documents of a real FastStream service."""

import asyncio
import json
import os

import pytest
from faststream import AsyncAPI

from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.registry.faststream_service import Order, create_broker
from tests.validation.helpers import ValidatorFixture, get_outcome, write_files

VERSIONS = ["3.0.0", "2.6.0"]
ORDER = {"id": 1, "amount": 5, "payment": {"method": "card", "last_digits": "1234"}}
INVALID_CHANGES = [
    {"amount": 0},
    {"payment": {"method": "card", "iban": "DE02"}},
    {"position": ["a", 1]},
    {"category": {"name": "a", "parent": {"name": 5}}},
    {"created_at": "yesterday"},
]


def write_document(directory, version):
    broker = create_broker("amqp://127.0.0.1:1/", [])
    file = directory / "asyncapi.yaml"
    file.write_text(AsyncAPI(broker, schema_version=version).to_specification().to_yaml())
    return file


@pytest.mark.parametrize("version", VERSIONS)
async def test_channels_select_pydantic_models_by_routing_key(tmp_path, version):
    registry = {"path": write_document(tmp_path, version)}
    async with ValidatorFixture(registry, type="routing_key") as fixture:

        async def validate_body(body, key="order.created.eu"):
            return get_outcome(await fixture.validate_with_service(body, key=key))

        assert await fixture.service.check_schemas() == []
        assert await validate_body(ORDER | {"position": [1, "a"], "category": None}) == "valid"
        for change in INVALID_CHANGES:
            assert await validate_body(ORDER | change) == "schema_violation", change
        assert await validate_body(ORDER, "order.created.eu.west") == "unknown_type"
        assert await validate_body(ORDER, "invoice.issued") == "schema_violation"
        assert await validate_body({"order_id": 1, "total": 5}, "invoice.issued") == "valid"


async def test_pydantic_schema_pasted_as_payload_resolves_its_own_definitions(tmp_path):
    messages = {"order": {"payload": Order.model_json_schema()}}
    write_files(tmp_path, {"api.json": {"asyncapi": "3.0.0", "components": {"messages": messages}}})
    async with ValidatorFixture({"path": tmp_path}) as fixture:
        assert (await fixture.validate_with_service(ORDER)).is_accepted
        for change in INVALID_CHANGES:
            assert not (await fixture.validate_with_service(ORDER | change)).is_accepted, change


@pytest.mark.parametrize("version", VERSIONS)
async def test_document_guards_the_service_that_generated_it(environment, cli, version):
    document = write_document(environment.directory, version)
    project = environment.directory / "gate"
    assert cli("init", project, "--from", document).returncode == 0
    port, settings_file = find_free_port(), project / "gate.yaml"
    text = settings_file.read_text().replace("127.0.0.1:5673", f"127.0.0.1:{port}")
    settings_file.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "AMQP_URL", environment.url)
        environment.gates.append(gate := GateProcess(settings_file).start())
    gate.wait_for_endpoint("/readyz")
    environment.bind_queue("invoices", key="invoice.#")
    received_orders = []
    edge_url = environment.url.replace(f":{environment.rabbitmq.port}/", f":{port}/")
    orders = [ORDER | change for change in [*INVALID_CHANGES, {"id": 2, "amount": 5000}, {}]]

    def publish_and_collect():
        bodies = [json.dumps(order).encode() for order in orders]
        environment.publish_messages(
            bodies, "orders", "order.created.eu", type=None, content_type="application/json"
        )
        dead_letters = environment.consume_messages("billing.dead", len(INVALID_CHANGES))
        assert sorted(body for _, _, body in dead_letters) == sorted(bodies[: len(INVALID_CHANGES)])
        wait_until(lambda: gate.get_metric("messages_total", route="orders") == 2, "both invoices")
        return environment.consume_messages("invoices", 1)

    async with create_broker(edge_url, received_orders) as broker:
        await broker.start()
        [(_, _, invoice)] = await asyncio.to_thread(publish_and_collect)
    assert json.loads(invoice) == {"order_id": 1, "total": 5}
    assert sorted(order.id for order in received_orders) == [1, 2]
