"""Corrects a body with a jq expression, restricted to the `correctable` JSON pointers."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from proxy.common.json_pointer import join_pointer
from proxy.dlq import transform_worker
from proxy.dlq.changes import ABSENT, Change, apply_change, iter_changes
from proxy.dlq.masking import iter_texts
from proxy.dlq.patch import PatchError, is_correctable
from proxy.dlq.transform_worker import CPU_SECONDS, MEMORY_LIMIT_BYTES
from proxy.validation.body_codec import parse_exact_number

MAX_EXPRESSION_LENGTH = 64 << 10
MAX_CONSECUTIVE_CRASHES = 3
"""After this many documents in a row exceed a limit, the others are not evaluated."""
_MAX_EXACT_DIGITS = 15
_MAX_EXACT_INTEGER = 2**53 - 1
_MAX_ERROR_BYTES = 1 << 20
_EXIT_CAUSES = frozendict[int, str](
    {
        -signal.SIGPROF: f"exceeds the time limit of {CPU_SECONDS} s",
        -signal.SIGABRT: f"exceeds the memory limit of {MEMORY_LIMIT_BYTES >> 20} MiB",
    }
)
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:[eE][-+]?\d{1,9})?")
_decode_json = msgspec.json.Decoder(float_hook=parse_exact_number).decode
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class Transform:
    """A jq expression. The constructor raises PatchError; TransformEvaluator checks the syntax."""

    def __init__(self, expression: str) -> None:
        if not expression.strip() or "\0" in expression:
            raise PatchError("expected a jq expression, such as '.amount |= tonumber'")
        if len(expression) > MAX_EXPRESSION_LENGTH:
            raise PatchError(f"longer than {MAX_EXPRESSION_LENGTH} characters")
        self.expression = expression
        digest = hashlib.sha256(expression.encode(errors="replace")).hexdigest()
        self.summary = f"sha256:{digest} jq"
        """The description for the audit log. The expression may contain payload data."""


class TransformEvaluator:
    """Evaluates one transform in a child process. Call `aclose` afterwards."""

    def __init__(self, transform: Transform, max_body_bytes: int) -> None:
        self._expression, self._max_body_bytes = transform.expression, max_body_bytes
        self._process: Process | None = None
        self._crash_count = 0

    async def start_process(self) -> None:
        """Start the process and compile the expression. Raises PatchError for a syntax error."""
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", transform_worker.__name__, str(self._max_body_bytes)),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,  # jq's `debug` and `stderr` print values.
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            limit=self._max_body_bytes + _MAX_ERROR_BYTES,
            start_new_session=True,  # After Ctrl-C, the current batch still completes.
        )
        await self._send_request(json.dumps(self._expression).encode())

    async def aclose(self) -> None:
        """Terminate the process."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def apply_to_document(self, document: Any, correctable: list[str]) -> Any:
        """Return the corrected `document`, which is modified in place. Raises PatchError."""
        if self._crash_count >= MAX_CONSECUTIVE_CRASHES:
            raise PatchError(
                f"not evaluated, because the transform exceeded a limit {self._crash_count} "
                "times in a row"
            )
        if self._process is None:
            await self.start_process()
        try:
            text = _encode_json(document)
            self._crash_count += 1
            try:
                output = await self._send_request(text)
            finally:
                if self._process:
                    self._crash_count = 0
            # Applying only the differences preserves the values that JSON cannot represent.
            changes = list(iter_changes(_decode_json(text), _decode_json(output)))
        except msgspec.MsgspecError, RecursionError:
            raise PatchError("the body or the result of the transform is too deep") from None
        for change in changes:
            self._check_pointer(change, correctable)
            document = apply_change(document, change)
        self._check_numbers(changes, text)
        return document

    async def _send_request(self, line: bytes) -> bytes:
        process = self._process
        assert process and process.stdin and process.stdout
        response = b""
        # uvloop raises RuntimeError for a write to a closed pipe.
        with contextlib.suppress(ConnectionError, RuntimeError):
            process.stdin.write(line + b"\n")
            response = await process.stdout.readline()
        if not response.endswith(b"\n"):
            self._process = None
            cause = _EXIT_CAUSES.get(await process.wait(), "crashes jq")
            raise PatchError(f"the transform {cause}")
        if response.startswith(b"!"):
            raise PatchError(response[1:-1].decode())
        return response[1:]

    def _check_pointer(self, change: Change, correctable: list[str]) -> None:
        tokens = change.tokens
        is_append = change.before is ABSENT and isinstance(tokens[-1], int)
        if is_correctable(join_pointer(tokens), correctable) or (
            is_append and is_correctable(join_pointer((*tokens[:-1], "-")), correctable)
        ):
            return
        # A key may be payload data, unless the operator wrote it.
        known_text = " ".join([self._expression, *correctable])
        pointer = join_pointer(
            token if isinstance(token, int) or token in known_text else "*" for token in tokens
        )
        raise PatchError(f"{pointer or 'the whole body'} is not correctable")

    def _check_numbers(self, changes: list[Change], original_text: bytes) -> None:
        """Refuse a number that jq may have rounded: it preserves literals, but computes floats."""
        added_values = [change.after for change in changes if change.after is not ABSENT]
        if numbers := set(_iter_inexact_numbers(added_values)):
            literals = _NUMBER.findall(f"{original_text.decode()} {self._expression}")
            if not numbers <= set(map(Decimal, literals)):
                raise PatchError(
                    f"the transform computes a number with more than {_MAX_EXACT_DIGITS} digits, "
                    "which jq rounds; use `round` on the result, or string operations"
                )


def _iter_inexact_numbers(value: Any) -> Iterator[Decimal]:
    """Yield the magnitude of each number that a 64-bit float may not represent exactly."""
    for text in iter_texts(value, include_strings=False):
        number = Decimal(text).copy_abs()
        if number > _MAX_EXACT_INTEGER or (
            number != number.to_integral_value()
            and len(number.as_tuple().digits) > _MAX_EXACT_DIGITS
        ):
            yield number
