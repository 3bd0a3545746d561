"""Scraping /metrics with a large number of series."""

import asyncio

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from proxy.config.address import Address
from proxy.telemetry import exposition, http_server, metrics
from proxy.telemetry.http_server import serve_http
from testkit.ports import find_free_port

SERIES_COUNT = 20_050


async def test_a_large_scrape_is_complete_and_yields_to_the_event_loop(monkeypatch):
    monkeypatch.setattr(metrics, "METRIC_FAMILIES", families := [])
    monkeypatch.setattr(exposition, "METRIC_FAMILIES", families)
    counter = metrics.Counter("many_total", "A text of\ntwo lines.", "type")
    metrics.Gauge("none", "No series.", "type")
    for number in range(SERIES_COUNT):
        counter.get_series(f"t{number}").value = number
    render_iterations, loop_iteration = set(), 0

    def record_render_iterations():
        for chunk in exposition.render_metrics():
            render_iterations.add(loop_iteration)
            yield chunk

    monkeypatch.setattr(http_server, "render_metrics", record_render_iterations)
    address = Address("127.0.0.1", find_free_port())
    async with serve_http(address, lambda: True), aiohttp.ClientSession() as client:
        request = asyncio.ensure_future(client.get(f"http://{address}/metrics"))
        while not request.done():
            loop_iteration += 1
            counter.get_series(f"new{loop_iteration}")
            await asyncio.sleep(0)
        text = await request.result().text()

    assert len(render_iterations) > 3
    assert text.count("# TYPE amqp_gate_many_total") == text.count("# TYPE amqp_gate_none") == 1
    families = text_string_to_metric_families(text)
    (family,) = (family for family in families if family.name == "amqp_gate_many")
    samples = [
        (sample.labels["type"], sample.value)
        for sample in family.samples
        if sample.labels["type"][0] == "t"
    ]
    assert samples == [(f"t{number}", number) for number in range(SERIES_COUNT)]
