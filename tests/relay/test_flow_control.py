"""When a consumer reads confirms and writes acks."""

import asyncio
from types import SimpleNamespace

import pytest

from proxy.amqp.frames import encode_ack
from proxy.broker.confirm_tracker import ConfirmTracker, OutgoingMessage
from proxy.relay import flow_control
from proxy.relay.flow_control import FlowController
from proxy.telemetry.metrics import HistogramSeries


class FakeConnection:
    bytes_read = 0
    is_reading = True
    read_buffered_data = None

    def set_reading(self, is_reading):
        if is_reading and not self.is_reading and self.read_buffered_data:
            asyncio.get_running_loop().call_soon(self.read_buffered_data)
        self.is_reading = is_reading


class RelayDriver:
    """A flow controller with a prefetch count of 100, on a clock that the test sets."""

    def __init__(self):
        self.now, self.last_tag, self.written_frames = 0.0, 0, asyncio.Queue()
        self.inbound, self.outbound = FakeConnection(), FakeConnection()
        self.tracker, self.durations = ConfirmTracker(), HistogramSeries()
        self.controller = FlowController(
            self.inbound,
            SimpleNamespace(number=1, write_frames=self.written_frames.put_nowait),
            SimpleNamespace(connection=self.outbound, confirm_tracker=self.tracker),
            1 << 20,
            self.durations,
            self.written_frames.put_nowait,
        )
        self.controller.prefetch_count = 100

    def relay_message(self, size=100):
        self.last_tag += 1
        self.inbound.bytes_read += size
        self.controller.record_read(self.last_tag, 1)
        self.tracker.record_publishes([OutgoingMessage(b"", b"", b"", b"", self.last_tag)])

    def confirm_messages(self):
        self.tracker.record_confirm(self.last_tag, multiple=True, is_ack=True)
        self.controller.settle_resolved_deliveries()


@pytest.fixture
async def driver(monkeypatch):
    """A driver whose first message was confirmed after 3 ms, and waits for its ack."""
    driver = RelayDriver()
    monkeypatch.setattr(flow_control, "monotonic", lambda: driver.now)
    driver.relay_message()
    driver.now = 0.003
    driver.confirm_messages()
    assert not driver.outbound.is_reading
    return driver


async def test_delayed_confirm_joins_ack_batch_and_adds_no_duration(driver):
    driver.relay_message()
    assert not driver.outbound.is_reading
    driver.now = 0.023
    driver.outbound.read_buffered_data = driver.confirm_messages
    assert await driver.written_frames.get() == encode_ack(1, 2, multiple=True)
    assert driver.durations.total == pytest.approx(2 * 0.003)


async def test_unconfirmed_message_does_not_delay_earlier_ack(driver):
    driver.relay_message()
    assert await driver.written_frames.get() == encode_ack(1, 1, multiple=True)
    assert driver.outbound.is_reading


@pytest.mark.parametrize(("message_count", "size"), [(9, 100), (1, 200_000)])
async def test_confirms_are_read_once_a_tenth_of_a_limit_is_used(driver, message_count, size):
    for _ in range(message_count):
        assert not driver.outbound.is_reading
        driver.relay_message(size)
    assert driver.outbound.is_reading


async def test_stopped_consumer_never_delays_confirms(driver):
    driver.controller.remove_read_limits()
    assert driver.outbound.is_reading
    await driver.written_frames.get()
    driver.relay_message()
    driver.confirm_messages()
    assert driver.outbound.is_reading
