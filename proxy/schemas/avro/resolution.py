"""Compares two Avro schemas by the specification's rules of schema resolution."""

from collections.abc import Iterator

from proxy.common.json_pointer import escape_pointer_token
from proxy.schemas.avro.model import NAMED_KINDS, AvroField, AvroType, SchemaPosition
from proxy.schemas.base import CompatibilityFinding, Direction

_PROMOTIONS = frozendict(
    {
        "int": ("long", "float", "double"),
        "long": ("float", "double"),
        "float": ("double",),
        "string": ("bytes",),
        "bytes": ("string",),
    }
)


def find_incompatibilities(
    old: AvroType, new: AvroType, direction: Direction
) -> list[CompatibilityFinding]:
    """Return why the reader's schema in `direction` cannot read all of the writer's data."""
    reader, writer = (new, old) if direction == "backward" else (old, new)
    return list(_Resolver(direction).compare_types(reader, writer, ""))


class _Resolver:
    def __init__(self, direction: Direction) -> None:
        self._direction: Direction = direction
        self._compared_pairs: set[tuple[AvroType, AvroType]] = set()

    def compare_types(
        self,
        reader: AvroType,
        writer: AvroType,
        pointer: str,
        positions: tuple[SchemaPosition, SchemaPosition] | None = None,
    ) -> Iterator[CompatibilityFinding]:
        """Yield the findings. `positions` are where the reader and the writer use these types."""
        positions = positions or (reader.position, writer.position)
        if writer.kind == "union":
            for branch in writer.children:
                yield from self.compare_types(reader, branch, pointer, positions)
            return
        candidates = reader.children if reader.kind == "union" else [reader]
        matches = [candidate for candidate in candidates if _is_same_type(candidate, writer)] or [
            candidate
            for candidate in candidates
            if candidate.kind in _PROMOTIONS.get(writer.kind, ())
        ]
        if not matches:
            expected = " or ".join(candidate.name for candidate in candidates)
            problem = f"the writer's {writer.name} cannot be read as {expected}"
            yield self._create_finding(problem, pointer, positions)
            return
        reader = next((match for match in matches if match.name == writer.name), matches[0])
        if (reader, writer) not in self._compared_pairs:
            self._compared_pairs.add((reader, writer))
            yield from self._compare_matching_types(reader, writer, pointer)

    def _compare_matching_types(
        self, reader: AvroType, writer: AvroType, pointer: str
    ) -> Iterator[CompatibilityFinding]:
        positions = (reader.position, writer.position)
        if reader.kind in ("array", "map"):
            yield from self.compare_types(reader.children[0], writer.children[0], f"{pointer}/*")
        elif reader.kind == "record":
            yield from self._compare_records(reader, writer, pointer)
        elif reader.kind == "enum" and "default" not in reader.attributes:
            for symbol in writer.attributes["symbols"]:
                if symbol not in reader.attributes["symbols"]:
                    problem = f"the reader's enum lacks the symbol {symbol} and has no default"
                    yield self._create_finding(problem, pointer, positions)
        elif reader.kind == "fixed" and reader.attributes["size"] != writer.attributes["size"]:
            yield self._create_finding(f"the size of {reader.name} differs", pointer, positions)
        if (writer.kind, reader.kind) == ("bytes", "string"):
            problem = "the writer's bytes may not be UTF-8, which the reader's string requires"
            yield self._create_finding(problem, pointer, positions)._replace(severity="undecided")
        descriptions = _describe_logical_type(reader), _describe_logical_type(writer)
        if reader.logical_type and descriptions[0] != descriptions[1]:
            problem = f"the writer's {descriptions[1]} is read as {descriptions[0]}"
            finding = self._create_finding(problem, pointer, positions)
            # Without a logical type, the writer's values may already have the reader's meaning.
            yield finding if writer.logical_type else finding._replace(severity="undecided")

    def _compare_records(
        self, reader: AvroType, writer: AvroType, pointer: str
    ) -> Iterator[CompatibilityFinding]:
        writer_fields = {member.name: member for member in writer.fields}
        for member in reader.fields:
            field_pointer = f"{pointer}/{escape_pointer_token(member.name)}"
            names = (member.name, *_get_aliases(member))
            if source := next(filter(None, map(writer_fields.get, names)), None):
                positions = (member.position, source.position)
                yield from self.compare_types(member.type, source.type, field_pointer, positions)
            elif "default" not in member.attributes:
                problem = f"the writer lacks the field {member.name}, which has no default"
                yield self._create_finding(
                    problem, field_pointer, (member.position, writer.position)
                )

    def _create_finding(
        self, problem: str, pointer: str, positions: tuple[SchemaPosition, SchemaPosition]
    ) -> CompatibilityFinding:
        new_position = positions[0 if self._direction == "backward" else 1]
        return CompatibilityFinding(
            "breaking", self._direction, problem, pointer, str(new_position)
        )


def _is_same_type(reader: AvroType, writer: AvroType) -> bool:
    if reader.kind != writer.kind or reader.kind not in NAMED_KINDS:
        return reader.kind == writer.kind
    namespace, _, short_name = reader.name.rpartition(".")
    aliases = _get_aliases(reader)
    return (
        short_name == writer.name.rpartition(".")[2]
        or writer.name in aliases
        or writer.name in (f"{namespace}.{alias}" for alias in aliases)
    )


def _get_aliases(owner: AvroType | AvroField) -> list[str]:
    aliases = owner.attributes.get("aliases")
    return list(map(str, aliases)) if isinstance(aliases, list) else []


def _describe_logical_type(avro_type: AvroType) -> str:
    if avro_type.logical_type == "decimal":
        attributes = avro_type.attributes
        return f"decimal({attributes['precision']}, {attributes.get('scale', 0)})"
    return avro_type.logical_type or avro_type.kind
