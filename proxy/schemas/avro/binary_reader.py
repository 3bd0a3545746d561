"""Compiles an Avro type to a Python function that reads its binary encoding strictly.

Avro libraries accept trailing bytes, negative indexes and integers out of range, and allocate
whatever a block count claims. The generated code checks all of these, and allocates nothing when it
only validates. Schema text enters the code only through `repr`.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from proxy.common.json_pointer import escape_pointer_token
from proxy.schemas.avro import primitives
from proxy.schemas.avro.model import INTEGER_RANGES, MAX_DEPTH, AvroType
from proxy.schemas.avro.primitives import MAX_EMPTY_VALUES, AvroError, create_malformed_error
from proxy.schemas.result import DeadLetterReason

type BinaryReader = Callable[[bytes, int], Any]
"""Reads from an offset to the end of a payload. Raises AvroError."""

_MAX_INLINE_INDENT = 10
"""Python limits the nesting of blocks, so a deeper type gets its own function."""
_RANGES_BY_LOGICAL_TYPE = frozendict(
    {"time-millis": range(86_400_000), "time-micros": range(86_400_000_000)}
)
_FLOAT_FORMATS = frozendict({"float": "<f", "double": "<d"})


def compile_reader(root: AvroType, *, builds_value: bool) -> BinaryReader:
    """Return a validator or, with `builds_value`, a decoder that returns Avro's JSON form.

    The decoder accepts out-of-range values, so that a dead letter can be shown and fixed.
    """
    namespace = vars(primitives) | {"unpack_from": struct.unpack_from, "LIMIT": _create_limit_error}
    generator = _CodeGenerator(builds_value, namespace)
    exec(generator.generate_module(root), namespace)
    read_root: Any = namespace["read_0"]

    def read_payload(data: bytes, offset: int) -> Any:
        try:
            value, offset = read_root(data, offset, 0, [MAX_EMPTY_VALUES])
        except IndexError, struct.error:
            offset = len(data) + 1
        if offset > len(data):
            raise create_malformed_error("the body is truncated")
        if offset < len(data):
            raise create_malformed_error("the body has trailing bytes")
        return value

    return read_payload


def _create_limit_error(rule: str) -> AvroError:
    return AvroError(rule, reason=DeadLetterReason.TOO_LARGE)


class _CodeGenerator:
    """Each `_emit_*` method appends the code that reads one value, and returns its expression.

    `pointer` is always a Python expression for the JSON pointer within the current function.
    """

    def __init__(self, builds_value: bool, namespace: dict[str, Any]) -> None:
        self._builds_value, self._namespace = builds_value, namespace
        self._lines: list[str] = []
        self._indent = 0
        self._nesting = 0
        """The containers that are open within the current function."""
        self._serial_numbers = count()
        self._function_names: dict[AvroType, str] = {}
        self._pending_functions: list[AvroType] = []
        self._empty_value_counts: dict[AvroType, int] = {}

    def generate_module(self, root: AvroType) -> str:
        """Return the source code, in which `read_0` reads `root`."""
        self._get_function_name(root)
        while self._pending_functions:
            avro_type = self._pending_functions.pop()
            with self._open_block(
                f"def {self._function_names[avro_type]}(data, offset, depth, quota):"
            ):
                rule = f"nested more than {MAX_DEPTH} levels deep"
                self._add_line(f"if depth > {MAX_DEPTH}: raise LIMIT({rule!r})")
                self._add_line(f"return {self._emit_inline(avro_type, "''")}, offset")
        return "\n".join(self._lines)

    def _add_line(self, line: str) -> None:
        self._lines.append(" " * self._indent + line)

    @contextmanager
    def _open_block(self, header: str) -> Iterator[None]:
        self._add_line(header)
        self._indent += 1
        line_count = len(self._lines)
        yield
        if len(self._lines) == line_count:
            self._add_line("pass")
        self._indent -= 1

    def _create_name(self, prefix: str) -> str:
        return f"{prefix}_{next(self._serial_numbers)}"

    def _add_constant(self, value: object) -> str:
        self._namespace[name := self._create_name("constant")] = value
        return name

    def _store_value(self, expression: str) -> str:
        if not self._builds_value:
            return "None"
        self._add_line(f"{(name := self._create_name('value'))} = {expression}")
        return name

    def _add_check(self, failure_condition: str, rule: str, pointer: str) -> None:
        self._add_line(f"if {failure_condition}: raise AvroError({rule!r}, {pointer})")

    def _get_function_name(self, avro_type: AvroType) -> str:
        if avro_type not in self._function_names:
            self._function_names[avro_type] = f"read_{len(self._function_names)}"
            self._pending_functions.append(avro_type)
        return self._function_names[avro_type]

    def _count_empty_values(self, avro_type: AvroType) -> int:
        """Return the number of values in a type that occupies no bytes, and otherwise 0."""
        if avro_type.kind != "record":
            is_empty_fixed = avro_type.kind == "fixed" and not avro_type.attributes["size"]
            return int(avro_type.kind == "null" or is_empty_fixed)
        if avro_type not in self._empty_value_counts:
            self._empty_value_counts[avro_type] = 0
            counts = [self._count_empty_values(member.type) for member in avro_type.fields]
            self._empty_value_counts[avro_type] = 1 + sum(counts) if all(counts) else 0
        return self._empty_value_counts[avro_type]

    def _charge_quota(self, value_count: str) -> None:
        self._add_line(f"quota[0] -= {value_count}")
        rule = f"has more than {MAX_EMPTY_VALUES} values that occupy no bytes"
        self._add_line(f"if quota[0] < 0: raise LIMIT({rule!r})")

    def _emit_value(self, avro_type: AvroType, pointer: str) -> str:
        if avro_type.kind == "record" and (empty_count := self._count_empty_values(avro_type)) > 1:
            self._charge_quota(str(empty_count))
            if not self._builds_value:
                return "None"
        is_shared = avro_type.kind == "record" and avro_type.reference_count > 1
        is_container = bool(avro_type.fields or avro_type.children)
        if is_shared or (is_container and self._indent > _MAX_INLINE_INDENT):
            return self._emit_call(self._get_function_name(avro_type), pointer)
        return self._emit_inline(avro_type, pointer)

    def _emit_call(self, function: str, pointer: str) -> str:
        value = self._create_name("value")
        depth = f"depth + {max(self._nesting, 1)}"
        self._add_line(f"try: {value}, offset = {function}(data, offset, {depth}, quota)")
        self._add_line(
            f"except AvroError as error: error.pointer = {pointer} + error.pointer; raise"
        )
        return value

    def _emit_inline(self, avro_type: AvroType, pointer: str) -> str:
        match avro_type.kind:
            case "null":
                return "None"
            case "boolean":
                if not self._builds_value:
                    self._add_check("data[offset] > 1", "type: a boolean must be 0 or 1", pointer)
                value = self._store_value("data[offset] == 1 if data[offset] < 2 else data[offset]")
                self._emit_skip(1)
                return value
            case "int" | "long":
                return self._emit_integer(avro_type, pointer)
            case "float" | "double":
                layout = _FLOAT_FORMATS[avro_type.kind]
                value = self._store_value(
                    f"convert_float(unpack_from({layout!r}, data, offset)[0])"
                )
                self._emit_skip(struct.calcsize(layout))
                return value
            case "string":
                return self._emit_string(pointer, is_uuid=avro_type.logical_type == "uuid")
            case "bytes" | "fixed":
                return self._emit_bytes(avro_type, pointer)
            case "enum":
                return self._emit_enum(avro_type, pointer)
            case "union":
                return self._emit_union(avro_type, pointer)
        self._nesting += 1
        emit = self._emit_record if avro_type.kind == "record" else self._emit_blocks
        value = emit(avro_type, pointer)
        self._nesting -= 1
        return value

    def _emit_skip(self, size: int) -> None:
        """Advance by `size` bytes, in the same statement as a directly preceding skip."""
        if self._lines[-1].startswith(" " * self._indent + "offset += "):
            self._lines[-1] += f" + {size}"
        else:
            self._add_line(f"offset += {size}")

    def _emit_long(self, variable: str) -> None:
        """Read an integer, with a shortcut for one from 0 to 63."""
        self._add_line(f"if ({variable} := data[offset]) & 129:")
        self._add_line(f" {variable}, offset = read_long(data, offset)")
        self._add_line(f"else: {variable} >>= 1; offset += 1")

    def _emit_integer(self, avro_type: AvroType, pointer: str) -> str:
        if self._builds_value:
            self._emit_long(value := self._create_name("value"))
            return value
        bounds = _RANGES_BY_LOGICAL_TYPE.get(avro_type.logical_type or "")
        header = "if True:"
        if bounds is None:
            # Every integer of up to 4 bytes is an int, and every one of up to 9 is a long.
            bounds, header = INTEGER_RANGES[avro_type.kind], "else:"
            self._add_line("if data[offset] < 128: offset += 1")
            for index in range(1, 4 if avro_type.kind == "int" else 7):
                self._add_line(f"elif data[offset + {index}] < 128: offset += {index + 1}")
        with self._open_block(header):
            self._add_line("number, offset = read_long(data, offset)")
            rule = f"range: {avro_type.logical_type or avro_type.kind} must be from"
            rule += f" {bounds[0]} to {bounds[-1]}"
            self._add_check(f"not {bounds.start} <= number < {bounds.stop}", rule, pointer)
        return "None"

    def _emit_length(self) -> None:
        """Set `start` and `offset` to the bounds of a length-prefixed value.

        A prefix of one or two bytes has a shortcut.
        """
        self._add_line("if not (length := data[offset]) & 129:")
        self._add_line(" start = offset + 1; offset = start + (length >> 1)")
        end = "offset + (high << 6) + (length >> 1) - 62"
        self._add_line(
            "elif not length & 1 and (high := data[offset + 1]) < 128"
            f" and (end := {end}) <= len(data):"
        )
        self._add_line(" start = offset + 2; offset = end")
        self._add_line("else: length, start = read_length(data, offset); offset = start + length")

    def _emit_string(self, pointer: str, *, is_uuid: bool = False) -> str:
        self._emit_length()
        self._add_line("try: text = data[start:offset].decode()")
        self._add_line("except UnicodeDecodeError:")
        self._add_line(
            f" raise create_malformed_error('a string is not UTF-8', {pointer}) from None"
        )
        if is_uuid and not self._builds_value:
            condition = "not UUID_PATTERN.fullmatch(text) and offset <= len(data)"
            self._add_check(condition, "logicalType: must be a uuid", pointer)
        return self._store_value("text")

    def _emit_bytes(self, avro_type: AvroType, pointer: str) -> str:
        if avro_type.kind == "fixed":
            self._add_line(f"start = offset; offset += {avro_type.attributes['size']:d}")
        else:
            self._emit_length()
        if avro_type.logical_type == "decimal" and not self._builds_value:
            precision = avro_type.attributes["precision"]
            bound = self._add_constant(10**precision)
            self._add_line("number = int.from_bytes(data[start:offset], signed=True)")
            self._add_check(
                f"offset == start or abs(number) >= {bound}",
                f"logicalType: must be a decimal of at most {precision} digits",
                pointer,
            )
        return self._store_value("data[start:offset].decode('latin-1')")

    def _emit_enum(self, avro_type: AvroType, pointer: str) -> str:
        symbols = avro_type.attributes["symbols"]
        self._emit_long("number")
        is_in_range = f"0 <= number < {len(symbols)}"
        if not self._builds_value:
            rule = f"enum: the index must select one of {len(symbols)} symbols"
            self._add_check(f"not {is_in_range}", rule, pointer)
        return self._store_value(
            f"{self._add_constant(symbols)}[number] if {is_in_range} else number"
        )

    def _emit_union(self, avro_type: AvroType, pointer: str) -> str:
        selector, branch_count = self._create_name("branch"), len(avro_type.children)
        self._emit_long(selector)
        rule = f"union: the index must select one of {branch_count} branches"
        self._add_check(f"not 0 <= {selector} < {branch_count}", rule, pointer)
        result = self._create_name("value") if self._builds_value else "None"
        self._emit_branches(list(enumerate(avro_type.children)), selector, result, pointer)
        return result

    def _emit_branches(
        self, branches: list[tuple[int, AvroType]], selector: str, result: str, pointer: str
    ) -> None:
        """Select a branch by binary search, so that the cost hardly depends on their number."""
        if len(branches) > 1:
            middle = len(branches) // 2
            with self._open_block(f"if {selector} < {branches[middle][0]}:"):
                self._emit_branches(branches[:middle], selector, result, pointer)
            with self._open_block("else:"):
                self._emit_branches(branches[middle:], selector, result, pointer)
        elif branches:
            [(_, branch)] = branches
            value = self._emit_value(branch, _append_token(pointer, branch.name))
            if self._builds_value:
                wrapped = "None" if branch.kind == "null" else f"{{{branch.name!r}: {value}}}"
                self._add_line(f"{result} = {wrapped}")

    def _emit_record(self, avro_type: AvroType, pointer: str) -> str:
        members = [
            f"{member.name!r}: {self._emit_value(member.type, _append_token(pointer, member.name))}"
            for member in avro_type.fields
        ]
        return self._store_value(f"{{{', '.join(members)}}}")

    def _emit_blocks(self, avro_type: AvroType, pointer: str) -> str:
        """Read an array or a map: blocks of items, of which a negative count precedes a size."""
        [item_type], is_map = avro_type.children, avro_type.kind == "map"
        total, index, end = (self._create_name(prefix) for prefix in ("total", "index", "end"))
        result = self._store_value("{}" if is_map else "[]")
        self._add_line(f"{total} = 0")
        with self._open_block("while True:"):
            self._emit_long("number")
            self._add_line("if not number: break")
            self._add_line(f"{end} = None")
            self._add_line("if number < 0:")
            self._add_line(" length, offset = read_length(data, offset)")
            self._add_line(f" number = -number; {end} = offset + length")
            if is_map or not self._count_empty_values(item_type):
                error = f"create_malformed_error('a block count exceeds the body', {pointer})"
                self._add_line(f"if number > len(data) - offset: raise {error}")
            else:
                self._charge_quota("number")
            self._add_line(f"{total} += number")
            with self._open_block(f"for {index} in range({total} - number, {total}):"):
                # A map's keys are payload data, which a pointer must not contain.
                item_pointer = f"{pointer} + '/*'" if is_map else f"{pointer} + f'/{{{index}}}'"
                key = self._emit_string(pointer) if is_map else ""
                item = self._emit_value(item_type, item_pointer)
                if self._builds_value:
                    self._add_line(
                        f"{result}[{key}] = {item}" if is_map else f"{result}.append({item})"
                    )
            error = f"create_malformed_error('a block has the wrong size', {pointer})"
            self._add_line(f"if {end} is not None and {end} != offset: raise {error}")
        return result


def _append_token(pointer: str, token: str) -> str:
    return f"{pointer} + {'/' + escape_pointer_token(token)!r}"
