"""Updates the queue depth gauges, including those of paused routes, and detects lost queues."""

import asyncio

from proxy.broker import metrics, topology_spec
from proxy.broker.errors import BrokerError
from proxy.broker.topology_client import TopologyClient
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings
from proxy.telemetry.metrics import Gauge

POLL_INTERVAL = 5.0


async def monitor_queue_depths(topology: TopologyClient, settings: Settings) -> None:
    """Poll the depth of each consumed, dead-letter and delay queue until cancelled."""
    queue_by_series: dict[tuple[Gauge, tuple[str, ...]], str] = {}
    for source in settings.sources:
        dead_letter = source.dead_letter
        queue_by_series[metrics.DEAD_LETTER_QUEUE_DEPTH, (dead_letter.queue, dead_letter.owner)] = (
            dead_letter.queue
        )
        if isinstance(source, RouteSettings | RetrySettings):
            queue_by_series[metrics.BACKLOG, (source.name,)] = (
                topology_spec.get_consumed_queue_name(source)
            )
    for gauge in (metrics.DEAD_LETTER_QUEUE_DEPTH, metrics.BACKLOG):
        for labels in list(gauge.series_by_labels):
            if (gauge, labels) not in queue_by_series:
                gauge.remove_series(*labels)  # A reload has removed its queue.
    detector, interval = topology.loss_detector, 0.25
    while True:
        # The interval starts short, because the queues are being declared at startup.
        await asyncio.sleep(interval := min(interval * 2, POLL_INTERVAL))
        delay_queues = filter(detector.may_hold_messages, detector.delay_queues)
        try:
            depths = {
                queue: await _poll_depth(topology, queue)
                for queue in dict.fromkeys([*queue_by_series.values(), *delay_queues])
            }
        except BrokerError:
            continue  # The broker is unreachable, so the gauges keep their last values.
        for (gauge, labels), queue in queue_by_series.items():
            if (depth := depths[queue]) is None:
                gauge.remove_series(*labels)
            else:
                gauge.get_series(*labels).value = depth


async def _poll_depth(topology: TopologyClient, queue: str) -> int | None:
    """Return the depth, or None if the broker refuses. Raises BrokerError if it is unreachable."""
    detector = topology.loss_detector
    write_count = detector.count_writes(queue)
    try:
        depth = await topology.get_queue_depth(queue)
    except BrokerError as error:
        if not error.reply_code:
            raise
        if error.is_entity_missing:
            detector.record_missing_queue(queue)
        return None
    detector.record_depth(queue, depth, write_count)
    return depth
