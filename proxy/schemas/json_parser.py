"""Parses the JSON text of schemas and manifests strictly."""

import json
from typing import Any, NoReturn

from proxy.schemas.base import SchemaError

MAX_SCHEMA_BYTES = 16 << 20


def _build_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raise ValueError if a duplicate key would discard a value that is not descriptive text."""
    values = dict(members)
    if len(values) < len(members):
        for key, value in members:
            is_text = key in ("title", "description", "$comment", "doc") and isinstance(value, str)
            if value != values[key] and not is_text:
                raise ValueError(f"the key {key[:80]!r} appears twice in one object; merge the two")
    return values


def parse_schema_text(name: str, text: bytes | str) -> Any:
    """Parse the JSON of a schema or manifest. Raises SchemaError with `name` and the line."""

    def reject_constant(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    if len(text) > MAX_SCHEMA_BYTES:
        raise SchemaError(f"{name}: larger than {MAX_SCHEMA_BYTES >> 20} MiB")
    try:
        return json.loads(text, parse_constant=reject_constant, object_pairs_hook=_build_object)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg}, column {error.colno}"
        raise SchemaError(f"{name}:{error.lineno}: {cause}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SchemaError(f"{name}:{line}: not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise SchemaError(f"{name}: nested too deeply") from None
    except ValueError as error:
        raise SchemaError(f"{name}: {error}") from None
