"""The type graph of an Avro schema, with its named references resolved across documents."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from proxy.schemas.base import SchemaError

PRIMITIVE_KINDS = frozenset("null boolean int long float double bytes string".split())  # noqa: SIM905
NAMED_KINDS = frozenset({"record", "error", "enum", "fixed"})
MAX_DEPTH = 100
"""The nesting limit for both schemas and values."""
INTEGER_RANGES = frozendict({"int": range(-(2**31), 2**31), "long": range(-(2**63), 2**63)})
_KINDS_BY_LOGICAL_TYPE = frozendict(
    {
        "decimal": ("bytes", "fixed"),
        "big-decimal": ("bytes",),
        "uuid": ("string", "fixed"),
        "duration": ("fixed",),
        "date": ("int",),
        "time-millis": ("int",),
        "time-micros": ("long",),
        **{
            f"{prefix}timestamp-{unit}": ("long",)
            for prefix in ("", "local-")
            for unit in ("millis", "micros", "nanos")
        },
    }
)
_MAX_DECIMAL_PRECISION = 10_000


class SchemaPosition(NamedTuple):
    """A JSON pointer into one document."""

    file: str
    pointer: str = ""

    def append_tokens(self, *tokens: str | int) -> SchemaPosition:
        """Return the position of a descendant. The tokens must need no escaping."""
        return SchemaPosition(self.file, self.pointer + "".join(f"/{token}" for token in tokens))

    def __str__(self) -> str:
        return f"{self.file}#{self.pointer}"


class AvroSchemaError(SchemaError):
    """A schema error whose position a loader can convert to a line number."""

    def __init__(self, position: SchemaPosition, cause: str) -> None:
        super().__init__(f"{position.file}: {cause}")
        self.position, self.cause = position, cause


@dataclass(eq=False)
class AvroField:
    """One field of a record."""

    name: str
    type: AvroType
    attributes: dict[str, Any]
    position: SchemaPosition


@dataclass(eq=False)
class AvroType:
    """One node of the graph, which has cycles if the schema is recursive."""

    kind: str
    position: SchemaPosition
    attributes: dict[str, Any]
    name: str = ""
    """The full name of a named type, and otherwise its kind. It selects a union branch in JSON."""
    fields: list[AvroField] = field(default_factory=list)
    children: list[AvroType] = field(default_factory=list)
    """The branches of a union, or the one item type of an array or map."""
    reference_count: int = 1

    @property
    def logical_type(self) -> str | None:
        """The logical type, or None if the specification requires it to be ignored."""
        name = self.attributes.get("logicalType")
        if not isinstance(name, str) or self.kind not in _KINDS_BY_LOGICAL_TYPE.get(name, ()):
            return None
        if name == "decimal":
            precision, scale = self.attributes.get("precision"), self.attributes.get("scale", 0)
            is_valid = type(precision) is type(scale) is int and 0 <= scale <= precision
            return name if is_valid and 0 < precision <= _MAX_DECIMAL_PRECISION else None  # type: ignore[operator]
        return name


class _Declaration(NamedTuple):
    node: dict[str, Any]
    position: SchemaPosition


class TypeResolver:
    """Builds type graphs from parsed documents that may refer to each other's named types."""

    def __init__(self, documents: dict[str, Any], base: TypeResolver | None = None) -> None:
        """The documents of `base` are available too, unless `documents` has the same file."""
        self.documents: ChainMap[str, Any] = ChainMap(documents, base.documents if base else {})
        self._base_declarations: dict[str, list[_Declaration]] = base._declarations if base else {}
        self._declarations: dict[str, list[_Declaration]] = {}
        self._named_types: dict[str, AvroType] = {}
        for file, tree in documents.items():
            self._index_declarations(tree, "", SchemaPosition(file))

    def build_type(self, file: str) -> AvroType:
        """Return the root type of the document `file`. Raises AvroSchemaError."""
        self._named_types = {}
        return self._build_node(self.documents[file], "", SchemaPosition(file), 0)

    def _index_declarations(self, node: Any, namespace: str, position: SchemaPosition) -> None:
        if position.pointer.count("/") > 3 * MAX_DEPTH:
            return
        if isinstance(node, list):
            for index, item in enumerate(node):
                if isinstance(item, dict | list):
                    self._index_declarations(item, namespace, position.append_tokens(index))
        elif isinstance(node, dict):
            if str(node.get("type")) in NAMED_KINDS and isinstance(node.get("name"), str):
                name = _get_full_name(node["name"], node.get("namespace", namespace))
                self._declarations.setdefault(name, []).append(_Declaration(node, position))
                namespace = name.rpartition(".")[0]
            for key in ("type", "fields", "items", "values"):
                if isinstance(child := node.get(key), dict | list):
                    self._index_declarations(child, namespace, position.append_tokens(key))

    def _build_node(
        self, node: Any, namespace: str, position: SchemaPosition, depth: int
    ) -> AvroType:
        if depth > MAX_DEPTH:
            raise AvroSchemaError(position, f"nested more than {MAX_DEPTH} types deep")
        if isinstance(node, list):
            return self._build_union(node, namespace, position, depth)
        attributes = node if isinstance(node, dict) else {"type": node}
        kind = attributes.get("type")
        if not isinstance(kind, str):
            raise AvroSchemaError(position, 'expected a type name, a union or {"type": NAME}')
        if kind in NAMED_KINDS:
            name = _get_attribute(attributes, "name", str, position)
            name = _get_full_name(name, attributes.get("namespace", namespace))
            return self._build_named_type(name, _Declaration(attributes, position), depth)
        avro_type = AvroType(kind, position, attributes, kind)
        if kind in ("array", "map"):
            key = "items" if kind == "array" else "values"
            child = _get_attribute(attributes, key, object, position)
            child_position = position.append_tokens(key)
            avro_type.children = [self._build_node(child, namespace, child_position, depth + 1)]
        elif kind not in PRIMITIVE_KINDS:
            name = _get_full_name(kind, namespace)
            name = name if self._list_declarations(name) else kind
            return self._build_named_type(name, self._find_declaration(name, position), depth)
        return avro_type

    def _build_union(
        self, nodes: list[Any], namespace: str, position: SchemaPosition, depth: int
    ) -> AvroType:
        union = AvroType("union", position, {}, "union")
        names = {"union"}
        for index, node in enumerate(nodes):
            branch = self._build_node(node, namespace, position.append_tokens(index), depth + 1)
            if branch.name in names:
                raise AvroSchemaError(position, f"a union cannot contain another {branch.name}")
            names.add(branch.name)
            union.children.append(branch)
        return union

    def _list_declarations(self, name: str) -> list[_Declaration]:
        inherited = self._base_declarations.get(name, ())
        own_files = self.documents.maps[0]
        return [
            *(found for found in inherited if found.position.file not in own_files),
            *self._declarations.get(name, ()),
        ]

    def _find_declaration(self, name: str, position: SchemaPosition) -> _Declaration:
        """Prefer the declaration in use, then the referring document, then its directory."""
        if known_type := self._named_types.get(name):
            return _Declaration(known_type.attributes, known_type.position)
        candidates = self._list_declarations(name)
        directory = position.file.rpartition("/")[0]
        candidates = (
            [found for found in candidates if found.position.file == position.file]
            or [
                found for found in candidates if found.position.file.rpartition("/")[0] == directory
            ]
            or candidates
        )
        if not candidates:
            raise AvroSchemaError(position, f"{name!r} is not an Avro type or a declared name")
        for other in candidates[1:]:
            if other.node != candidates[0].node:
                files = f"{candidates[0].position.file} and {other.position.file}"
                raise AvroSchemaError(position, f"{name!r} is declared differently in {files}")
        return candidates[0]

    def _build_named_type(self, name: str, declaration: _Declaration, depth: int) -> AvroType:
        node, position = declaration
        if known_type := self._named_types.get(name):
            if known_type.attributes != node:
                raise AvroSchemaError(position, f"{name!r} is already declared differently")
            known_type.reference_count += 1
            return known_type
        kind = "record" if node["type"] == "error" else node["type"]
        avro_type = self._named_types[name] = AvroType(kind, position, node, name)
        if kind == "enum":
            _get_attribute(node, "symbols", list, position)
        elif kind == "fixed":
            if _get_attribute(node, "size", int, position) < 0:
                raise AvroSchemaError(position, "size is negative")
        else:
            for index, attributes in enumerate(_get_attribute(node, "fields", list, position)):
                field_position = position.append_tokens("fields", index)
                field_name = _get_attribute(attributes, "name", str, field_position)
                field_type = self._build_node(
                    _get_attribute(attributes, "type", object, field_position),
                    name.rpartition(".")[0],
                    field_position.append_tokens("type"),
                    depth + 1,
                )
                avro_type.fields.append(
                    AvroField(field_name, field_type, attributes, field_position)
                )
            if len({member.name for member in avro_type.fields}) < len(avro_type.fields):
                raise AvroSchemaError(position, f"{name!r} has two fields with the same name")
        return avro_type


def iter_types(root: AvroType) -> Iterator[AvroType]:
    """Yield each type that `root` reaches, once."""
    seen, stack = {root}, [root]
    while stack:
        yield (avro_type := stack.pop())
        for child in (*avro_type.children, *(member.type for member in avro_type.fields)):
            if child not in seen:
                seen.add(child)
                stack.append(child)


def build_standalone_schema(avro_type: AvroType, declared: set[AvroType] | None = None) -> Any:
    """Return the schema as one JSON value that declares each named type at its first use."""
    declared = set() if declared is None else declared
    if avro_type in declared:
        return avro_type.name
    if avro_type.kind in NAMED_KINDS:
        declared.add(avro_type)
    children = [build_standalone_schema(child, declared) for child in avro_type.children]
    match avro_type.kind:
        case "union":
            return children
        case "array":
            return {"type": "array", "items": children[0]}
        case "map":
            return {"type": "map", "values": children[0]}
        case kind if kind in PRIMITIVE_KINDS:
            return kind
    schema = avro_type.attributes | {"name": avro_type.name, "namespace": "", "logicalType": None}
    if avro_type.kind == "record":
        schema["fields"] = [
            member.attributes | {"type": build_standalone_schema(member.type, declared)}
            for member in avro_type.fields
        ]
    return schema


def _get_full_name(name: str, namespace: object) -> str:
    return name if "." in name or not namespace else f"{namespace}.{name}"


def _get_attribute(node: Any, key: str, expected_type: type, position: SchemaPosition) -> Any:
    if not (isinstance(node, dict) and key in node and isinstance(node[key], expected_type)):
        raise AvroSchemaError(position, f"the attribute {key!r} is missing or has the wrong type")
    return node[key]
