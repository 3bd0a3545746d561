"""The overview, and the pages of a group, a search and a message."""

from dataclasses import replace
from http import HTTPStatus
from typing import Any

from aiohttp import web

from proxy.console.body_view import build_body_lines
from proxy.console.context import get_context, read_form, render_page
from proxy.console.errors import RequestError
from proxy.console.login_pages import redirect_to_local_path
from proxy.console.messages import MessageView, load_message_view
from proxy.console.snapshot import (
    IndexEntry,
    Query,
    Snapshot,
    build_histogram,
    count_producers,
    get_oldest_time,
    summarize_groups,
)
from proxy.telemetry.logs import log

PAGE_SIZE = 50
SCAN_WAIT_SECONDS = 0.25
"""How long a page waits for a scan before it shows the progress instead."""
_MAX_FILTER_CHOICES = 100
_BUCKET_COUNT = 72
_SPARKLINE_BUCKET_COUNT = 24
routes = web.RouteTableDef()


async def get_snapshot(request: web.Request) -> Snapshot:
    """Return the snapshot. Until there is one, raise the loading page as the response."""
    scanner = get_context(request).console.scanner
    scanner.request_scan()
    if snapshot := scanner.snapshot or await scanner.wait_for_snapshot(SCAN_WAIT_SECONDS):
        return snapshot
    raise web.HTTPOk(text=render_page(request, "loading.html").text, content_type="text/html")


def _paginate_items[T](request: web.Request, items: list[T]) -> dict[str, Any]:
    page_count, text = max(1, -(-len(items) // PAGE_SIZE)), request.query.get("page", "")
    page = min(max(1, int(text[:9]) if text.isdecimal() else 1), page_count)
    page_items = items[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
    return {"items": page_items, "page": page, "page_count": page_count}


@routes.get("/")
async def show_overview(request: web.Request) -> web.Response:
    """Show the readable queues and their groups."""
    console, user = get_context(request)
    snapshot, queues = await get_snapshot(request), await user.get_readable_queues()
    entries = snapshot.select_entries(Query(), queues)
    groups, start_time = summarize_groups(entries), get_oldest_time(entries)
    queue_rows = []
    for queue in sorted(queues):
        members = [summary.entries for summary in groups if summary.group.queue == queue]
        owners = {
            source.dead_letter.owner
            for source in console.settings.sources
            if source.dead_letter.queue == queue
        }
        queue_rows.append(
            {
                "name": queue,
                "owner": ", ".join(sorted(filter(None, owners))),
                "exists": queue in snapshot.depths,
                "depth": sum(map(len, members)),
                "oldest_time": min(filter(None, map(get_oldest_time, members)), default=None),
            }
        )
    return render_page(
        request,
        "overview.html",
        queues=queue_rows,
        group_count=len(groups),
        histogram=build_histogram(entries, start_time, snapshot.time, _BUCKET_COUNT),
        build_sparkline=lambda members: build_histogram(
            members, start_time, snapshot.time, _SPARKLINE_BUCKET_COUNT
        ),
        **_paginate_items(request, groups),
    )


@routes.get("/messages")
@routes.get("/groups/{group}")
async def show_messages(request: web.Request) -> web.Response:
    """List the dead letters that match the filters, newest first."""
    snapshot = await get_snapshot(request)
    queues = await get_context(request).user.get_readable_queues()
    query, group = Query.from_parameters(request.query), None
    if group_id := request.match_info.get("group"):
        query, group = replace(query, group=group_id), snapshot.find_group(group_id)
        if group is None or group.queue not in queues:
            text = "The snapshot has no such group in a queue that you may read."
            raise RequestError(HTTPStatus.NOT_FOUND, text)
    entries = snapshot.select_entries(query, queues)
    groups = [item for item in snapshot.groups.get_sorted_groups() if item.queue in queues]
    unfiltered_entries = snapshot.select_entries(Query(group=query.group), queues)
    choices = {
        name: [getattr(item, name) for item in groups]
        for name in (() if group else ("queue", "type", "reason"))
    }
    choices["producer"] = [name for name, _ in count_producers(unfiltered_entries)]
    return render_page(
        request,
        "messages.html",
        group=group,
        query=query,
        count=len(entries),
        valid_count=sum(entry.is_valid for entry in entries),
        choices={
            name: sorted(
                {*list(dict.fromkeys(values))[:_MAX_FILTER_CHOICES], getattr(query, name)} - {""}
            )
            for name, values in choices.items()
        },
        producers=count_producers(entries),
        histogram=build_histogram(entries, get_oldest_time(entries), snapshot.time, _BUCKET_COUNT),
        read_row=snapshot.read_row,
        **_paginate_items(request, entries[::-1]),
    )


async def open_message(
    request: web.Request, *, reveal: bool = False
) -> tuple[IndexEntry, MessageView]:
    """Return the dead letter in the URL. `reveal` needs write permission, and is audited."""
    console, user = get_context(request)
    snapshot = await get_snapshot(request)
    queues = await user.get_readable_queues(use_cache=not reveal)
    entries = snapshot.select_entries(Query(message=request.match_info["key"]), queues)
    if not entries:
        text = "The message was replayed or discarded, or is not in a queue that you may read."
        raise RequestError(HTTPStatus.NOT_FOUND, text)
    [entry] = entries
    group, row = entry.group, snapshot.read_row(entry)
    if reveal:
        await user.require_write_permission(row.targets)
        log.info(
            "revealed",
            by=user.name,
            queue=group.queue,
            route=group.route,
            type=group.type,
            message_id=row.message_id,
            message=entry.key.hex(),
        )
    return entry, await load_message_view(
        console.service,
        console.validation_service,
        group.queue,
        snapshot.read_message(entry),
        reveal=reveal,
    )


@routes.get("/messages/{key}")
@routes.post("/messages/{key}")
async def show_message(request: web.Request) -> web.Response:
    """Show one dead letter. A POST request reveals its masked values, and is audited."""
    reveal = request.method == "POST"
    entry, view = await open_message(request, reveal=reveal)
    details = view.details
    return render_page(
        request,
        "message.html",
        entry=entry,
        details=details,
        lines=build_body_lines(details["body"], details["errors"]),
        is_revealed=reveal,
        is_editable=bool(view.correctable) and not details["withheld"],
    )


@routes.post("/scan")
async def start_scan(request: web.Request) -> web.Response:
    """Take a new snapshot, and return to the previous page."""
    console, user = get_context(request)
    if await user.get_readable_queues():
        console.scanner.request_scan(force=True)
        await console.scanner.wait_for_snapshot(SCAN_WAIT_SECONDS)
    return redirect_to_local_path(request, (await read_form(request)).get("next", ""))


@routes.get("/scan")
async def show_scan_progress(request: web.Request) -> web.Response:
    """Show the fragment that pages poll during a scan."""
    return render_page(request, "scan_progress.html", phase=request.query.get("phase", "rescan"))
