"""Finds the errors and warnings in the schemas of a Confluent-compatible registry."""

from collections.abc import Callable

from proxy.config.registry import RegistrySettings
from proxy.registry.confluent.api import ConfluentApi
from proxy.registry.errors import RegistryError
from proxy.schemas.base import JSON_SCHEMA_LANGUAGE, UnsupportedSchemaTypeError
from proxy.schemas.catalog import CatalogEntry
from proxy.schemas.json_schema.lint import lint_schema
from proxy.schemas.json_schema.references import get_document_name
from proxy.schemas.json_schema.schema import load_bundle


class SchemaChecker:
    """Reports on the registry at `url`, which starts each message."""

    def __init__(self, settings: RegistrySettings, api: ConfluentApi, url: str) -> None:
        self._settings, self._api, self._url = settings, api, url

    async def check_types(self, on_entry: Callable[[str, CatalogEntry], None]) -> list[str]:
        """Fetch and compile every type, and return warnings. Raise RegistryError for errors.

        `on_entry` receives the name and the entry of each type that has a valid schema.
        """
        url = self._url
        warnings: list[str] = []
        problems: list[str] = []
        configured_types = {*self._settings.versions, *self._settings.subjects}
        subjects = await self._api.list_subjects()
        listed_types = set(filter(None, map(self._api.get_type_name, subjects)))
        for type_name in sorted(configured_types | listed_types):
            result = await self._api.fetch_entry(type_name, None)
            if result is None:
                warnings.append(f"{url}: there is no subject {self._api.get_subject(type_name)!r}")
                continue
            for error in result.errors:
                # A shared registry can contain schemas that only other applications use.
                is_unsupported = isinstance(error, UnsupportedSchemaTypeError)
                is_unrelated = is_unsupported and type_name not in configured_types
                (warnings if is_unrelated else problems).append(f"{url}: {error}")
            warnings += self.list_warnings(result.entry)
            if result.entry.schemas:
                on_entry(type_name, result.entry)
        if problems:
            raise RegistryError(*problems)
        return list(dict.fromkeys(warnings))

    def list_warnings(self, entry: CatalogEntry) -> list[str]:
        """Return the distinct lint warnings for the JSON Schemas of `entry`."""
        warnings = (
            f"{self._url}: {get_document_name(uri)}: {warning}"
            for schema in entry.schemas.values()
            if schema.definition.language == JSON_SCHEMA_LANGUAGE
            for uri, tree in load_bundle(schema.definition).resources.items()
            for warning in lint_schema(tree, ignored_keywords=self._settings.ignore_keywords)
        )
        return list(dict.fromkeys(warnings))
