"""The JSON API. It accepts only HTTP Basic credentials, never the session cookie."""

import asyncio
import base64
from http import HTTPStatus

import msgspec
from aiohttp import web

from proxy.console.access import BrokerUser
from proxy.console.context import CONSOLE
from proxy.console.errors import RequestError
from proxy.console.jobs import Action
from proxy.console.snapshot import Query, get_oldest_time, summarize_groups
from proxy.dlq.operation import ReplayOptions
from proxy.dlq.summaries import format_timestamp

API_PATH = "/api/"
routes = web.RouteTableDef()


class _ActionRequest(msgspec.Struct, forbid_unknown_fields=True):
    group: str
    dry_run: bool


async def _authenticate_request(request: web.Request) -> BrokerUser:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    try:
        name, separator, password = base64.b64decode(token).decode().partition(":")
    except ValueError:
        separator = ""
    if scheme.lower() != "basic" or not separator:
        text = "Send a RabbitMQ login with HTTP Basic authentication."
        raise RequestError(HTTPStatus.UNAUTHORIZED, text)
    return await request.app[CONSOLE].authenticate_user(request, name, password)


@routes.get("/api/v1/groups")
async def list_groups(request: web.Request) -> web.Response:
    """Return the groups of the queues that the user may read, largest first."""
    queues = await (await _authenticate_request(request)).get_readable_queues()
    snapshot = await request.app[CONSOLE].scanner.require_snapshot(
        refresh=bool(queues) and request.query.get("refresh") == "true"
    )
    return web.json_response(
        [
            {
                "group": group.id,
                "queue": group.queue,
                "route": group.route or None,
                "type": group.type or None,
                "reason": group.reason,
                "pointer": group.pointer,
                "error": group.error or None,
                "count": len(entries),
                "passes": valid_count,
                "producers": dict(producers),
                "oldest": format_timestamp(get_oldest_time(entries)),
                "newest": format_timestamp(entries[-1].time),
                "scanned": format_timestamp(snapshot.time),
            }
            for group, entries, producers, valid_count in summarize_groups(
                snapshot.select_entries(Query(), queues)
            )
        ]
    )


@routes.post("/api/v1/{action:replay|discard}")
async def run_action(request: web.Request) -> web.Response:
    """Preview the action on a group and, unless `dry_run` is true, execute it."""
    console, user = request.app[CONSOLE], await _authenticate_request(request)
    # A form on another site cannot send this type, although a browser may add cached credentials.
    if request.content_type != "application/json":
        text = "Content-Type must be application/json."
        raise RequestError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, text)
    try:
        body = msgspec.json.decode(await request.read(), type=_ActionRequest)
    except (ValueError, RecursionError) as error:
        raise RequestError(HTTPStatus.BAD_REQUEST, f"Invalid request body: {error}") from None
    # A group that is already known keeps the messages that the client has seen or previewed.
    snapshot = console.scanner.snapshot
    if not (snapshot and snapshot.find_group(body.group)):
        snapshot = await console.scanner.require_snapshot()
    if (group := snapshot.find_group(body.group)) is None:
        raise RequestError(HTTPStatus.NOT_FOUND, f"The snapshot has no group {body.group!r}.")
    if group.queue not in await user.get_readable_queues():
        text = f"User {user.name!r} lacks read permission on the queue of this group."
        raise RequestError(HTTPStatus.FORBIDDEN, text)
    action, query = Action(request.match_info["action"]), Query(group=body.group)
    job = await console.jobs.start_preview(user, snapshot, action, query, ReplayOptions())
    try:
        await asyncio.wait(filter(None, [job.task]))
        if job.is_open and not body.dry_run:
            await console.jobs.confirm_job(user, job)
            await asyncio.wait(filter(None, [job.task]))
        remaining = job.list_remaining()
        response = {
            "ok": not (job.error or remaining),
            "group": body.group,
            "dry_run": body.dry_run,
            "selected": job.selected_count,
            "count": job.completed_count,
            "remaining": [{"why": cause, "count": count} for cause, count in remaining],
            "errors": [job.error] if job.error else [],
        }
    finally:
        console.jobs.cancel_job(job)
    status = HTTPStatus.SERVICE_UNAVAILABLE if job.error else HTTPStatus.OK
    return web.json_response(response, status=status)
