"""The forms, previews, progress and results of actions."""

import asyncio
import math
import os
from collections.abc import Mapping
from http import HTTPStatus

from aiohttp import web

from proxy.console.body_view import format_json
from proxy.console.browse_pages import SCAN_WAIT_SECONDS, get_snapshot, open_message
from proxy.console.context import create_redirect, get_context, read_form, render_page
from proxy.console.errors import RequestError
from proxy.console.jobs import Action, Job, JobState
from proxy.console.messages import ValidationReport
from proxy.console.snapshot import Query
from proxy.dlq.operation import ReplayOptions
from proxy.dlq.transform import Transform

_DOWNLOAD_CHUNK_BYTES = 1 << 18
routes = web.RouteTableDef()


def _parse_replay_options(form: Mapping[str, str]) -> ReplayOptions:
    """Raises ValueError, or its subclass PatchError."""
    text = form.get("rate", "").strip()
    try:
        rate = float(text) if text else None
    except ValueError:
        rate = math.nan
    if rate is not None and not 0 < rate < math.inf:
        raise ValueError(f"the rate must be a positive number, not {text!r}")
    expression = form.get("transform", "").strip()
    return ReplayOptions(
        patch=Transform(expression) if expression else None,
        rate=rate,
        include_expired="include_expired" in form,
        include_replied="include_replied" in form,
    )


async def _redirect_to_job(request: web.Request, job: Job) -> web.Response:
    if job.task:
        await asyncio.wait([job.task], timeout=SCAN_WAIT_SECONDS)
    return create_redirect(get_context(request).console.build_url(f"/actions/{job.id}"))


async def _start_preview(
    request: web.Request, action: Action, query: Query, options: ReplayOptions
) -> web.Response:
    console, user = get_context(request)
    job = await console.jobs.start_preview(
        user, await get_snapshot(request), action, query, options
    )
    return await _redirect_to_job(request, job)


@routes.get("/transform")
async def show_replay_form(request: web.Request) -> web.Response:
    """Show the form for a jq transform and the other replay options."""
    return await _render_replay_form(request, request.query, None)


async def _render_replay_form(
    request: web.Request, form: Mapping[str, str], error: str | None
) -> web.Response:
    console, user = get_context(request)
    query, snapshot = Query.from_parameters(form), await get_snapshot(request)
    entries = snapshot.select_entries(query, await user.get_readable_queues())
    route_names = {entry.group.route for entry in entries}
    return render_page(
        request,
        "transform.html",
        HTTPStatus.BAD_REQUEST if error else HTTPStatus.OK,
        query=query,
        count=len(entries),
        correctable=sorted(
            {
                pointer
                for source in console.settings.sources
                if source.name in route_names
                for pointer in getattr(source, "correctable", ())
            }
        ),
        form=form,
        error=error,
    )


@routes.post("/actions")
async def start_action(request: web.Request) -> web.Response:
    """Start the preview of a replay, discard or export."""
    form = await read_form(request)
    if form.get("action") not in Action:
        raise RequestError(HTTPStatus.BAD_REQUEST, f"action must be one of {', '.join(Action)}")
    try:
        options = _parse_replay_options(form)
    except ValueError as error:
        return await _render_replay_form(request, form, str(error))
    return await _start_preview(
        request, Action(form["action"]), Query.from_parameters(form), options
    )


@routes.get("/messages/{key}/edit")
@routes.post("/messages/{key}/edit")
async def edit_message(request: web.Request) -> web.Response:
    """Show the editor. A POST request validates the text, and with `preview` starts a replay."""
    entry, view = await open_message(request)
    details = view.details
    if details["withheld"] or not view.correctable:
        cause = details["withheld"] or "its route or guard has no `correctable` setting"
        raise RequestError(HTTPStatus.CONFLICT, f"The message cannot be edited, because {cause}.")
    text, report = format_json(details["body"]), ValidationReport(None, details["errors"])
    if request.method == "POST":
        form = await read_form(request)
        text = form.get("body", "")
        report = await view.validate_edit(text)
        if "preview" in form and not report.errors:
            options = ReplayOptions(patch=view.create_patch(text))
            return await _start_preview(
                request, Action.REPLAY, Query(message=entry.key.hex()), options
            )
    return render_page(
        request,
        "edit.html",
        entry=entry,
        details=details,
        correctable=view.correctable,
        text=text,
        report=report,
    )


@routes.get("/actions")
async def show_activity(request: web.Request) -> web.Response:
    """List the user's recent actions."""
    console, user = get_context(request)
    return render_page(request, "activity.html", jobs=console.jobs.list_jobs(user))


@routes.get("/actions/{job}")
async def show_job(request: web.Request) -> web.Response:
    """Show the preview, progress or result of an action."""
    console, user = get_context(request)
    job = console.jobs.get_job(user, request.match_info["job"])
    return render_page(request, "job.html", job=job)


@routes.post("/actions/{job}/confirm")
async def confirm_job(request: web.Request) -> web.Response:
    """Execute a previewed action."""
    console, user = get_context(request)
    job = console.jobs.get_job(user, request.match_info["job"])
    await console.jobs.confirm_job(user, job)
    return await _redirect_to_job(request, job)


@routes.post("/actions/{job}/cancel")
async def cancel_job(request: web.Request) -> web.Response:
    """Stop an action, or withdraw its preview."""
    console, user = get_context(request)
    job = console.jobs.get_job(user, request.match_info["job"])
    console.jobs.cancel_job(job)
    return await _redirect_to_job(request, job)


@routes.post("/actions/{job}/download")
async def download_export(request: web.Request) -> web.StreamResponse:
    """Send the file of a completed export."""
    console, user = get_context(request)
    job = console.jobs.get_job(user, request.match_info["job"])
    await console.jobs.check_permissions(user, job)
    if job.state is not JobState.COMPLETED or job.export_file is None:
        raise RequestError(HTTPStatus.GONE, "The export is incomplete or has expired.")
    # The duplicate descriptor stays valid if the export expires during the download.
    descriptor = os.dup(job.export_file.fileno())
    try:
        response = web.StreamResponse(
            headers={"Content-Disposition": f'attachment; filename="dead-letters-{job.id}.jsonl"'}
        )
        response.content_type = "application/x-ndjson"
        response.content_length = size = os.fstat(descriptor).st_size
        await response.prepare(request)
        for offset in range(0, size, _DOWNLOAD_CHUNK_BYTES):
            await response.write(os.pread(descriptor, _DOWNLOAD_CHUNK_BYTES, offset))
    finally:
        os.close(descriptor)
    return response
