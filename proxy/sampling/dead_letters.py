"""Samples the messages of a dead-letter queue, and removes none."""

from proxy.amqp.frames import Message
from proxy.broker import topology_spec
from proxy.broker.connection import ConnectionFactory
from proxy.broker.topology_client import TopologyClient
from proxy.config.edge import GuardSettings
from proxy.config.routes import RouteSettings
from proxy.config.settings import Settings
from proxy.dlq.models import DeadLetterParser
from proxy.dlq.queue_scan import QueueScan, RemoveCallback, ScanControl
from proxy.sampling.collector import SampleCollector


async def sample_dead_letters(
    settings: Settings,
    source: RouteSettings | GuardSettings,
    collector: SampleCollector,
    control: ScanControl,
) -> None:
    """Offer the dead letters of `source` as they were published. Raises BrokerError or OSError."""
    queue = source.dead_letter.queue
    parser = DeadLetterParser(settings, queue, None)

    async def visit_batch(batch: list[Message], _: RemoveCallback) -> None:
        for dead_letter in map(parser.parse_delivery, batch):
            if dead_letter.route == source.name and not dead_letter.is_reply:
                collector.offer_message(dead_letter.message)
        if collector.is_full:
            control.stop_requested.set()

    connection_factory = ConnectionFactory(settings.broker)
    topology = TopologyClient(connection_factory)
    try:
        if await topology.entity_exists(topology_spec.Queue(queue, {})):
            scan = QueueScan(connection_factory, topology, source.dead_letter, control)
            await scan.visit_messages(visit_batch, removes_messages=False)
        else:
            control.on_notice(f"the dead-letter queue {queue!r} does not exist")
    finally:
        await topology.close()
