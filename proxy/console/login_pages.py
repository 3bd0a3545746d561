"""Logging in and out."""

import re

from aiohttp import web

from proxy.console.context import (
    CONSOLE,
    SESSION,
    SESSION_COOKIE,
    create_redirect,
    read_form,
    render_page,
)
from proxy.console.errors import RequestError
from proxy.console.security import get_client_address
from proxy.telemetry.logs import log

_LOCAL_PATH_PATTERN = re.compile(r"/(?![/\\])[!-~]*")
routes = web.RouteTableDef()


def redirect_to_local_path(request: web.Request, path: str) -> web.Response:
    """Redirect to `path`, or to the overview if it is not within the console."""
    root = request.app[CONSOLE].build_url("/")
    is_local = _LOCAL_PATH_PATTERN.fullmatch(path) and path.startswith(root)
    return create_redirect(path if is_local else root)


@routes.get("/login")
async def show_login(request: web.Request) -> web.Response:
    """Show the login form."""
    return render_page(request, "login.html", next=request.query.get("next", ""), error=None)


@routes.post("/login")
async def log_in(request: web.Request) -> web.Response:
    """Start a session, and continue to the page that required the login."""
    console, form = request.app[CONSOLE], await read_form(request)
    next_path = form.get("next", "")
    try:
        user = await console.authenticate_user(
            request, form.get("username", ""), form.get("password", "")
        )
    except RequestError as error:
        return render_page(request, "login.html", error.status, next=next_path, error=str(error))
    log.info("console login", by=user.name, address=get_client_address(request, console.options))
    console.sessions.delete_session(request.cookies.get(SESSION_COOKIE, ""))
    response = redirect_to_local_path(request, next_path)
    response.set_cookie(
        SESSION_COOKIE,
        console.sessions.create_session(user).id,
        path=console.build_url("/"),
        httponly=True,
        samesite="Lax",
        secure=request.secure or request.headers.get("X-Forwarded-Proto") == "https",
    )
    return response


@routes.post("/logout")
async def log_out(request: web.Request) -> web.Response:
    """End the session."""
    console = request.app[CONSOLE]
    console.sessions.delete_session(request[SESSION].id)
    response = create_redirect(console.build_url("/login"))
    response.del_cookie(SESSION_COOKIE, path=console.build_url("/"))
    return response
