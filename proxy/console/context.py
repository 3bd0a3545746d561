"""The state that request handlers share, and their responses."""

import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

import jinja2
from aiohttp import web
from yarl import URL

from proxy.config.settings import Settings
from proxy.console.access import BrokerUser
from proxy.console.body_view import encode_json
from proxy.console.errors import RequestError
from proxy.console.jobs import JobRunner
from proxy.console.options import ConsoleOptions
from proxy.console.scanner import SnapshotScanner
from proxy.console.security import get_client_address, is_local_request
from proxy.console.sessions import Authenticator, Session, SessionStore
from proxy.dlq.service import DeadLetterService
from proxy.dlq.summaries import format_age, format_count, format_timestamp
from proxy.validation_service.service import ValidationService

# Control characters, bidirectional overrides and surrogates could disguise or break a page.
_ESCAPES = frozendict(
    {
        code: ascii(chr(code))[1:-1]
        for start, end in (
            (0, 8),
            (11, 12),
            (14, 31),
            (127, 159),
            (0x202A, 0x202E),
            (0x2066, 0x2069),
            (0xD800, 0xDFFF),
        )
        for code in range(start, end + 1)
    }
)


def _escape_control_characters(value: object) -> object:
    return value.translate(_ESCAPES) if type(value) is str else value


class Console:
    """The components of one console process."""

    def __init__(
        self, settings: Settings, options: ConsoleOptions, validation_service: ValidationService
    ) -> None:
        self.settings, self.options, self.validation_service = settings, options, validation_service
        self.service = service = DeadLetterService(settings, validation_service)
        self.scanner = SnapshotScanner(settings, service)
        self.jobs = JobRunner(settings, service, self.scanner)
        self.sessions = SessionStore(options.session_timeout)
        self._authenticator = Authenticator(settings)
        self.templates = jinja2.Environment(
            loader=jinja2.PackageLoader("proxy.console"),
            autoescape=True,
            auto_reload=False,
            undefined=jinja2.StrictUndefined,
            finalize=_escape_control_characters,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self.templates.globals.update(
            url=self.build_url, scanner=self.scanner, vhost=settings.broker.vhost
        )
        self.templates.filters.update(
            number="{:,}".format,
            age=lambda timestamp: format_age(time.time() - timestamp),
            timestamp=format_timestamp,
            json=lambda value: encode_json(value).decode(),
            dead_letters=format_count,
        )

    def build_url(self, path: str, /, **parameters: str | int) -> str:
        """Return the URL of `path` below the path prefix, without the empty `parameters`."""
        query = {name: value for name, value in parameters.items() if value}
        return str(URL.build(path=self.options.path_prefix + path, query=query))

    async def authenticate_user(self, request: web.Request, name: str, password: str) -> BrokerUser:
        """Check a login from the client of `request`. Raises RequestError or BrokerError."""
        return await self._authenticator.authenticate_user(
            name,
            password,
            get_client_address(request, self.options),
            is_local=is_local_request(request, self.options),
        )


CONSOLE = web.AppKey("console", Console)
SESSION = web.RequestKey("session", Session)
SESSION_COOKIE = "amqp_gate_session"


class PageContext(NamedTuple):
    """What the handler of a page needs."""

    console: Console
    user: BrokerUser


def get_context(request: web.Request) -> PageContext:
    """Return the console and the logged-in user."""
    return PageContext(request.app[CONSOLE], request[SESSION].user)


def render_page(
    request: web.Request, template: str, /, status: int = HTTPStatus.OK, **values: Any
) -> web.Response:
    """Render `template` as an HTML response."""
    console = request.app[CONSOLE]
    text = console.templates.get_template(template).render(
        session=request.get(SESSION), current_url=request.rel_url, **values
    )
    return web.Response(text=text, status=status, content_type="text/html")


def create_redirect(location: str) -> web.Response:
    """Return a 303 response."""
    return web.Response(status=HTTPStatus.SEE_OTHER, headers={"Location": location})


async def read_form(request: web.Request) -> Mapping[str, str]:
    """Return the fields of a URL-encoded form. Raises RequestError."""
    if request.content_type != "application/x-www-form-urlencoded":
        raise RequestError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Expected a URL-encoded form.")
    try:
        return {name: str(value) for name, value in (await request.post()).items()}
    except ValueError, LookupError:
        raise RequestError(HTTPStatus.BAD_REQUEST, "The form is not UTF-8 text.") from None
