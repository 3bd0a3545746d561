"""Builds the catalog entry for a type or a schema id from a Confluent-compatible registry."""

import re
from urllib.parse import urlencode

import msgspec

from proxy.config.registry import RegistrySettings
from proxy.registry.confluent.definitions import RegisteredSource, build_definition
from proxy.registry.confluent.http_client import RegistryHttpClient, UnexpectedResponseError
from proxy.schemas.base import CompiledSchema, SchemaError
from proxy.schemas.catalog import CatalogEntry, SchemaKey, select_accepted_versions
from proxy.schemas.confluent_prefix import format_schema_id
from proxy.schemas.languages import compile_schema

MAX_REFERENCES = 500
_LATEST_VERSION = -1
_CONTEXT_PATTERN = re.compile(r":\.[^:]+:")


class _SchemaReference(msgspec.Struct):
    name: str = msgspec.field(name="name")
    subject: str = msgspec.field(name="subject")
    version: int = msgspec.field(name="version")


class _RegisteredSchema(msgspec.Struct):
    schema: str = msgspec.field(name="schema")
    schema_type: str | None = msgspec.field(name="schemaType", default=None)
    references: list[_SchemaReference] | None = msgspec.field(name="references", default=None)
    version: int | None = msgspec.field(name="version", default=None)


class _SubjectVersion(msgspec.Struct):
    subject: str = msgspec.field(name="subject")
    version: int = msgspec.field(name="version")


class _ContextId(msgspec.Struct):
    context: str = msgspec.field(name="context")
    id: int = msgspec.field(name="id")


class FetchResult(msgspec.Struct):
    """A catalog entry, with one error for each of its invalid versions."""

    entry: CatalogEntry
    errors: list[SchemaError]


class ConfluentApi:
    """Fetches and compiles schemas. A schema's label is `<subject>/<version>` or `id:<id>`."""

    def __init__(self, settings: RegistrySettings, client: RegistryHttpClient) -> None:
        self._settings = settings
        self._client = client
        self._types_by_subject = {subject: name for name, subject in settings.subjects.items()}
        self._context = _get_context(settings.subject)
        """Schema ids are unique only within a context, so each lookup by id names this one."""
        self._mutable_labels: set[str] = set()
        """Schemas that refer to the latest version of a subject, and can therefore change."""

    def get_subject(self, type_name: str) -> str:
        """Return the subject that stores the schemas of `type_name`."""
        settings = self._settings
        return settings.subjects.get(type_name) or settings.subject.replace("{type}", type_name)

    def get_type_name(self, subject: str) -> str | None:
        """Return the type that maps to `subject`, or None if no type does."""
        prefix, _, suffix = self._settings.subject.partition("{type}")
        derived_name = subject.removeprefix(prefix).removesuffix(suffix)
        type_name = self._types_by_subject.get(subject) or derived_name
        return type_name if self.get_subject(type_name) == subject else None

    async def list_subjects(self) -> list[str]:
        """Fetch the names of all subjects. Raise RegistryError if a request fails."""
        return await self._client.get_all_pages(str, "subjects") or []

    async def fetch_entry(self, key: SchemaKey, cached: CatalogEntry | None) -> FetchResult | None:
        """Fetch the entry for `key`, reusing the unchanged schemas of `cached`.

        Return None if the registry has no such type or id. Raise RegistryError if a request fails.
        """
        if isinstance(key, str):
            return await self._fetch_by_type(key, cached)
        return await self._fetch_by_id(key, cached)

    async def _fetch_version(self, subject: str, version: int | str) -> _RegisteredSchema | None:
        path = (
            "subjects",
            subject,
            "versions",
            "latest" if version == _LATEST_VERSION else version,
        )
        return await self._client.get_json(_RegisteredSchema, *path)

    async def _fetch_by_type(
        self, type_name: str, cached: CatalogEntry | None
    ) -> FetchResult | None:
        subject = self.get_subject(type_name)
        latest = await self._fetch_version(subject, _LATEST_VERSION)
        if latest is None:
            return None
        path = ("subjects", subject, "versions")
        version_numbers = await self._client.get_all_pages(int, *path, last_item=latest.version)
        if not version_numbers:
            return None
        versions = [str(number) for number in version_numbers]
        accepted = select_accepted_versions(
            versions, self._settings.get_accepted_versions(type_name)
        )
        cached_schemas = cached.schemas.values() if cached else ()
        cached_by_version = {schema.definition.version: schema for schema in cached_schemas}
        schemas, errors = [], {}
        for version in accepted:
            label, cached_schema = f"{subject}/{version}", cached_by_version.get(version)
            # Version numbers restart when a subject is deleted and registered again, so the
            # latest version is always compared with the cached one.
            if version == str(latest.version):
                registered: _RegisteredSchema | None = latest
            elif cached_schema and label not in self._mutable_labels:
                schemas.append(cached_schema)
                continue
            else:
                registered = await self._fetch_version(subject, version)
            if registered is None:
                continue
            try:
                schemas.append(
                    await self._compile_schema(
                        type_name, version, label, _get_context(subject), registered, cached_schema
                    )
                )
            except SchemaError as error:
                errors[version] = error
                if cached_schema:
                    schemas.append(cached_schema)
        excluded = dict.fromkeys(version for version in versions if version not in accepted)
        return FetchResult(
            CatalogEntry(type_name, schemas, excluded, errors), list(errors.values())
        )

    async def _fetch_by_id(self, prefix: bytes, cached: CatalogEntry | None) -> FetchResult | None:
        type_name = label = format_schema_id(prefix)
        id_kind, _, id_value = label.partition(":")
        query = _build_query(self._context) if id_kind == "id" else ""
        registered = await self._client.get_json(
            _RegisteredSchema, "schemas", f"{id_kind}s", id_value, query=query
        )
        if registered is None:
            return None
        usages = await (self._list_id_usages if id_kind == "id" else self._list_guid_usages)(
            id_value
        )
        version, context = "", self._context
        has_restrictions = any(accepted != "any" for accepted in self._settings.versions.values())
        cached_schema = next(iter(cached.schemas.values()), None) if cached else None
        try:
            if usages:
                usage, is_accepted = await self._select_usage(usages)
                type_name = self.get_type_name(usage.subject) or usage.subject
                version, context = str(usage.version), _get_context(usage.subject)
            elif usages is None and has_restrictions:
                raise SchemaError(
                    f"{label}: the registry does not list its subject and version, which"
                    " registry.versions requires"
                )
            else:
                is_accepted = not has_restrictions
            if not is_accepted:
                return FetchResult(CatalogEntry(type_name, [], {version: None}), [])
            schema = await self._compile_schema(
                type_name, version, label, context, registered, cached_schema
            )
        except SchemaError as error:
            return FetchResult(CatalogEntry(type_name, [], invalid_versions=[version]), [error])
        return FetchResult(CatalogEntry(type_name, [schema]), [])

    async def _select_usage(self, usages: list[_SubjectVersion]) -> tuple[_SubjectVersion, bool]:
        """Return the usage that names a schema's type, and whether its version is accepted."""
        candidates = [usage for usage in usages if self.get_type_name(usage.subject)] or usages
        for usage in candidates:
            type_name = self.get_type_name(usage.subject) or usage.subject
            accepted = self._settings.get_accepted_versions(type_name)
            if accepted == "latest":
                latest = await self._fetch_version(usage.subject, _LATEST_VERSION)
                if latest and latest.version == usage.version:
                    return usage, True
            elif select_accepted_versions([str(usage.version)], accepted):
                return usage, True
        return candidates[0], False

    async def _list_id_usages(
        self, schema_id: int | str, context: str | None = None
    ) -> list[_SubjectVersion] | None:
        """Return the versions that have `schema_id`, soft-deleted ones included."""
        query = _build_query(self._context if context is None else context, deleted="true")
        return await self._get_optional_json(
            list[_SubjectVersion], "schemas", "ids", schema_id, "versions", query=query
        )

    async def _list_guid_usages(self, guid: str) -> list[_SubjectVersion] | None:
        """Return the versions that have `guid`, in every context."""
        ids = await self._get_optional_json(list[_ContextId], "schemas", "guids", guid, "ids")
        if ids is None:
            return None
        usages: list[_SubjectVersion] = []
        for context_id in ids:
            context = _get_context(f":{context_id.context}:")
            usages += await self._list_id_usages(context_id.id, context) or ()
        return usages

    async def _get_optional_json[T](
        self, response_type: type[T], *path: object, query: str = ""
    ) -> T | None:
        """Fetch a resource. Return None if the registry does not implement or permit it."""
        try:
            return await self._client.get_json(response_type, *path, query=query)
        except UnexpectedResponseError as error:
            if error.status in (403, 404, 405, 501):
                return None
            raise

    async def _compile_schema(
        self,
        type_name: str,
        version: str,
        label: str,
        context: str,
        root: _RegisteredSchema,
        cached: CompiledSchema | None,
    ) -> CompiledSchema:
        """Fetch the references of `root` and compile it, unless it equals `cached`."""
        sources: list[RegisteredSource] = []
        pending, seen_labels = [(label, context, root)], {label}
        while pending:
            current_label, parent_context, registered = pending.pop()
            aliases: dict[str, str] = {}
            for reference in registered.references or ():
                subject = reference.subject
                if parent_context and not _get_context(subject):
                    subject = parent_context + subject.removeprefix(":.:")
                target = aliases[reference.name] = f"{subject}/{reference.version}"
                relative_name = reference.name.removeprefix("./")
                aliases = {relative_name: target, f"./{relative_name}": target} | aliases
                if reference.version == _LATEST_VERSION:
                    self._mutable_labels.add(label)
                if target in seen_labels:
                    continue
                seen_labels.add(target)
                if len(seen_labels) > MAX_REFERENCES:
                    raise SchemaError(f"{label}: has more than {MAX_REFERENCES} references")
                referenced = await self._fetch_version(subject, reference.version)
                if referenced is None:
                    raise SchemaError(
                        f"{current_label}: refers to {target}, which is not registered"
                    )
                pending.append((target, _get_context(subject), referenced))
            sources.append(
                RegisteredSource(current_label, registered.schema, registered.schema_type, aliases)
            )
        definition = await build_definition(type_name, version, sources, self._settings)
        if cached and cached.definition == definition:
            return cached
        return compile_schema(definition)


def _get_context(subject: str) -> str:
    """Return the context prefix of `subject`, such as `:.prod:`, or "" for the default context."""
    return match[0] if (match := _CONTEXT_PATTERN.match(subject)) else ""


def _build_query(context: str, **parameters: str) -> str:
    if context:
        parameters["subject"] = context
    return f"?{urlencode(parameters)}" if parameters else ""
