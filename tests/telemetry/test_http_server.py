"""The server for /metrics, /healthz and /readyz, on raw connections."""

import asyncio

import pytest

from proxy.config.address import Address
from proxy.telemetry import http_server
from testkit.ports import find_free_port


@pytest.fixture
async def address():
    listen = Address("127.0.0.1", find_free_port())
    async with http_server.serve_http(listen, lambda: False):
        yield listen


async def send_request(address, *chunks):
    reader, writer = await asyncio.open_connection(*address)
    for chunk in chunks:
        writer.write(chunk)
        await asyncio.sleep(0)
    response = await reader.read()
    writer.close()
    return response


@pytest.mark.parametrize(
    ("request_line", "status", "body"),
    [
        (b"GET /healthz HTTP/1.1", b"200", b"ok\n"),
        (b"GET /healthz?verbose=1 HTTP/1.0", b"200", b"ok\n"),
        (b"HEAD /healthz HTTP/1.1", b"200", b""),
        (b"GET /readyz HTTP/1.1", b"503", b"starting\n"),
        (b"GET /other HTTP/1.1", b"404", b"Not Found\n"),
        (b"POST /metrics HTTP/1.1", b"405", b"Method Not Allowed\n"),
        (b"AMQP\0\0\x09\x01", b"400", b"Bad Request\n"),
    ],
)
async def test_response_has_expected_status_and_body(address, request_line, status, body):
    response = await send_request(address, request_line, b"\r\nHost: gate\r\n", b"\r\n")
    assert (response.split()[1], response.partition(b"\r\n\r\n")[2]) == (status, body)


async def test_idle_connection_blocks_no_request_and_is_closed(address, monkeypatch):
    monkeypatch.setattr(http_server, "CONNECTION_TIMEOUT", 1)
    idle_request = asyncio.create_task(send_request(address, b"GET /he"))
    assert b"process_cpu" in await send_request(address, b"GET /metrics HTTP/1.0\r\n\r\n")
    assert await idle_request == b""
