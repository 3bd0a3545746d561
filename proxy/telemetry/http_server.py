"""The HTTP server for /metrics, /healthz and /readyz. It uses h11, because aiohttp needs 9 MiB."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

import h11

from proxy.common.time_slicing import collect_cooperatively
from proxy.config.address import Address
from proxy.telemetry.exposition import render_metrics

CONNECTION_TIMEOUT = 30.0
"""The limit in seconds for receiving a request and sending its response."""
_MAX_REQUEST_BYTES = 64 << 10
_PLAIN_CONTENT_TYPE = "text/plain; charset=utf-8"
_PROMETHEUS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@contextlib.asynccontextmanager
async def serve_http(listen: Address, is_ready: Callable[[], bool]) -> AsyncIterator[None]:
    """Serve the endpoints on `listen` while the context is open. Raises OSError if bind fails.

    Start this server after all other listeners, because /healthz always returns 200.
    """
    writers: set[asyncio.StreamWriter] = set()

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers.add(writer)
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(CONNECTION_TIMEOUT):
                    writer.write(await _answer_request(reader, is_ready))
                    writer.close()
                    await writer.wait_closed()
        finally:
            writers.remove(writer)
            writer.transport.abort()

    server = await asyncio.start_server(handle_connection, listen.host, listen.port)
    try:
        yield
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()


async def _answer_request(reader: asyncio.StreamReader, is_ready: Callable[[], bool]) -> bytes:
    """Read the head of one request, and return the encoded response."""
    connection = h11.Connection(h11.SERVER, _MAX_REQUEST_BYTES)
    status, content_type, body = HTTPStatus.BAD_REQUEST, _PLAIN_CONTENT_TYPE, b""
    request: object = None
    with contextlib.suppress(h11.RemoteProtocolError):
        while (request := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await reader.read(_MAX_REQUEST_BYTES))
    if isinstance(request, h11.ConnectionClosed):
        return b""
    if isinstance(request, h11.Request):
        status, content_type, body = await _route_request(request, is_ready)
    body = body or f"{status.phrase}\n".encode()
    headers = {"Content-Type": content_type, "Content-Length": str(len(body))}
    headers |= {"Allow": "GET, HEAD", "Connection": "close"}
    head = connection.send(
        h11.Response(status_code=status, reason=status.phrase, headers=list(headers.items()))
    )
    return head if isinstance(request, h11.Request) and request.method == b"HEAD" else head + body


async def _route_request(
    request: h11.Request, is_ready: Callable[[], bool]
) -> tuple[HTTPStatus, str, bytes]:
    """Return the status, the content type and the body of the response."""
    path = request.target.partition(b"?")[0]
    if path not in (b"/metrics", b"/healthz", b"/readyz"):
        return HTTPStatus.NOT_FOUND, _PLAIN_CONTENT_TYPE, b""
    if request.method not in (b"GET", b"HEAD"):
        return HTTPStatus.METHOD_NOT_ALLOWED, _PLAIN_CONTENT_TYPE, b""
    if path == b"/metrics":
        chunks = await collect_cooperatively(render_metrics())
        return HTTPStatus.OK, _PROMETHEUS_CONTENT_TYPE, b"".join(chunks)
    if path == b"/healthz":
        return HTTPStatus.OK, _PLAIN_CONTENT_TYPE, b"ok\n"
    if is_ready():
        return HTTPStatus.OK, _PLAIN_CONTENT_TYPE, b"ready\n"
    return HTTPStatus.SERVICE_UNAVAILABLE, _PLAIN_CONTENT_TYPE, b"starting\n"
