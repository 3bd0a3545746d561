"""Builds the console's HTTP application, and runs it until a signal arrives."""

import asyncio
import contextlib
import hmac
import signal
from http import HTTPStatus
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.broker.errors import BrokerError
from proxy.config.settings import Settings
from proxy.console import action_pages, api, browse_pages, login_pages, schema_pages
from proxy.console.context import (
    CONSOLE,
    SESSION,
    SESSION_COOKIE,
    Console,
    create_redirect,
    read_form,
    render_page,
)
from proxy.console.errors import RequestError
from proxy.console.options import ConsoleOptions
from proxy.console.scanner import describe_failure
from proxy.console.security import SECURITY_HEADERS, check_host, check_origin
from proxy.console.sessions import LOCKOUT_SECONDS
from proxy.registry.errors import RegistryError
from proxy.telemetry.logs import log
from proxy.validation_service.service import ValidationService

MAX_REQUEST_BYTES = 4 << 20
_PUBLIC_PATHS = ("/login", "/healthz", "/static/", api.API_PATH)
_SAFE_METHODS = ("GET", "HEAD")


def _create_error_response(request: web.Request, status: HTTPStatus, text: str) -> web.Response:
    console = request.app[CONSOLE]
    if request.path.startswith(console.build_url(api.API_PATH)):
        response = web.json_response({"ok": False, "errors": [text]}, status=status)
        if status is HTTPStatus.UNAUTHORIZED:
            response.headers["WWW-Authenticate"] = 'Basic realm="amqp-gate", charset="UTF-8"'
        return response
    if status is HTTPStatus.UNAUTHORIZED:
        console.sessions.delete_session(request.cookies.get(SESSION_COOKIE, ""))
        next_path = str(request.rel_url) if request.method in _SAFE_METHODS else ""
        return create_redirect(console.build_url("/login", next=next_path))
    return render_page(request, "error.html", status, http_status=status, text=text)


@web.middleware
async def _convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        status = HTTPStatus(error.status)
        return _create_error_response(request, status, f"{status.description}.")
    except web.HTTPException, ConnectionError:
        raise
    except RequestError as error:
        return _create_error_response(request, error.status, str(error))
    except Exception as error:
        is_outage = isinstance(error, BrokerError | RegistryError)
        status = HTTPStatus.SERVICE_UNAVAILABLE if is_outage else HTTPStatus.INTERNAL_SERVER_ERROR
        return _create_error_response(request, status, describe_failure(error))


@web.middleware
async def _authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Require a session, and for a POST request its CSRF token, unless the route is public."""
    console = request.app[CONSOLE]
    check_host(request, console.options)
    if request.path == console.options.path_prefix:
        return create_redirect(console.build_url("/"))
    if request.method not in _SAFE_METHODS:
        check_origin(request)
    if not request.rel_url.raw_path.startswith(tuple(map(console.build_url, _PUBLIC_PATHS))):
        if not (
            session := console.sessions.resume_session(request.cookies.get(SESSION_COOKIE, ""))
        ):
            raise RequestError(HTTPStatus.UNAUTHORIZED, "Log in.")
        request[SESSION] = session
        if request.method not in _SAFE_METHODS:
            token = (await read_form(request)).get("csrf_token", "")
            if not (token.isascii() and hmac.compare_digest(token, session.csrf_token)):
                text = "The form's CSRF token is wrong. Reload the page and try again."
                raise RequestError(HTTPStatus.FORBIDDEN, text)
    return await handler(request)


async def _add_security_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS.items())
    if response.status == HTTPStatus.TOO_MANY_REQUESTS:
        response.headers["Retry-After"] = str(LOCKOUT_SECONDS)


async def _report_health(_request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


def create_application(console: Console) -> web.Application:
    """Return the application, with every route below the path prefix."""
    application = web.Application(
        middlewares=[_convert_errors, _authorize_request], client_max_size=MAX_REQUEST_BYTES
    )
    application[CONSOLE], prefix = console, console.options.path_prefix
    application.on_response_prepare.append(_add_security_headers)
    application.add_routes(
        web.route(route.method, prefix + route.path, route.handler)
        for module in (login_pages, browse_pages, action_pages, schema_pages, api)
        for route in module.routes
        if isinstance(route, web.RouteDef)
    )
    application.router.add_get(f"{prefix}/healthz", _report_health)
    application.router.add_static(f"{prefix}/static/", Path(__file__).with_name("static"))
    return application


async def run_console(settings: Settings, options: ConsoleOptions) -> None:
    """Serve until SIGTERM or SIGINT. Raises RegistryError, BrokerError, or OSError from bind."""
    loop, stop_requested = asyncio.get_running_loop(), asyncio.Event()
    async with ValidationService(settings) as validation_service:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, stop_requested.set)
        loop.add_signal_handler(signal.SIGHUP, validation_service.request_reload)
        console = Console(settings, options, validation_service)
        runner = web.AppRunner(create_application(console), access_log=None, shutdown_timeout=1)
        await runner.setup()
        schema_watcher = asyncio.create_task(validation_service.watch_schemas())
        try:
            await web.TCPSite(runner, *options.listen, ssl_context=options.ssl_context).start()
            scheme = "https" if options.ssl_context else "http"
            log.info("console listening", url=f"{scheme}://{options.listen}{options.path_prefix}/")
            await stop_requested.wait()
        finally:
            schema_watcher.cancel()
            await runner.cleanup()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(settings.shutdown_grace):
                    await asyncio.gather(console.jobs.close(), console.scanner.close())
