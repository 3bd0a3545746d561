"""Browsing the schemas, and validating a pasted message."""

from http import HTTPStatus

from aiohttp import web

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.config.validation import ValidationSettings
from proxy.console.body_view import build_body_lines
from proxy.console.context import get_context, read_form, render_page
from proxy.console.errors import RequestError
from proxy.console.messages import create_validation_report
from proxy.console.schema_documents import list_schema_documents
from proxy.dlq.inspector import DeadLetterInspector
from proxy.schemas.catalog import CatalogEntry

routes = web.RouteTableDef()


async def _list_entries(request: web.Request) -> dict[str, CatalogEntry]:
    console, user = get_context(request)
    if not await user.get_readable_queues():
        text = "Schemas are visible to users with read permission on a dead-letter queue."
        raise RequestError(HTTPStatus.FORBIDDEN, text)
    service, registry = console.validation_service, console.settings.registry
    if registry and registry.url and "type" not in request.query:
        await service.check_schemas()  # A remote registry's schemas are fetched on demand.
    entries = {entry.name: entry for entry in service.catalog.entries.values()}
    return dict(sorted(entries.items()))


@routes.get("/schemas")
async def show_schemas(request: web.Request) -> web.Response:
    """List the types and their versions."""
    return render_page(request, "schemas.html", entries=(await _list_entries(request)).values())


@routes.get("/schema")
@routes.post("/schema")
async def show_schema(request: web.Request) -> web.Response:
    """Show one version of a type. A POST request validates the pasted payload against it."""
    console, name = get_context(request).console, request.query.get("type", "")
    entry = (await _list_entries(request)).get(name)
    definitions = {item.version: item for item in entry.list_definitions()} if entry else {}
    version = request.query.get("version", next(iter(definitions), ""))
    if version not in definitions:
        raise RequestError(HTTPStatus.NOT_FOUND, f"There is no such version of type {name!r}.")
    text, report = "", None
    if request.method == "POST" and (text := (await read_form(request)).get("body", "")).strip():
        service = console.validation_service
        locators = {"type": f"fixed:{name}", "version": f"fixed:{version}" if version else None}
        properties = Properties()
        properties.fields["content_type"] = b"application/json"
        report = await create_validation_report(
            service,
            DeadLetterInspector(console.settings, service),
            service.create_validator(ValidationSettings.parse_fields(**locators)),
            Message(b"", b"", properties.encode(), text.encode(errors="replace")),
            reveal=True,
        )
    return render_page(
        request,
        "schema.html",
        definition=definitions[version],
        versions=list(definitions),
        documents={
            title: build_body_lines(document, [])
            for title, document in list_schema_documents(definitions[version]).items()
        },
        text=text,
        report=report,
    )
