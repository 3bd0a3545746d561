"""The process that evaluates a jq expression, which cannot be interrupted within a process.

The protocol has one line for each request and response. The first request is the expression as a
JSON string, and each later one is a document. A response is `=` and JSON, or `!` and an error.
"""

import json
import os
import resource
import signal
import sys
from itertools import islice
from typing import Any

lazy import jq

CPU_SECONDS = 1
"""The time limit for one document, and the additional time for each MiB of it."""
MEMORY_LIMIT_BYTES = 1 << 30


def _compile_expression(expression: str) -> Any:
    """Raises ValueError, whose text quotes only `expression`."""
    try:
        # Within parentheses, `import` and `include` are syntax errors, so no file is read.
        # `tojson` bypasses the binding's conversion of numbers to floats.
        program = jq.compile(f"def modulemeta: error; ({expression}\n) | tojson")
    except ValueError:
        if "import" in expression or "include" in expression:
            raise
        jq.compile(expression)  # Raises the same error with the positions of `expression`.
        raise
    jq.compile(expression)  # Rejects an expression that closes the parentheses.
    return program


def _evaluate_document(program: Any, line: bytes, max_bytes: int) -> bytes:
    try:
        outputs = list(islice(program.input_text(line.decode()), 2))
    except ValueError:
        return b"!the transform raises an error; jq's message is omitted because it quotes values"
    if len(outputs) != 1:
        return b"!the transform yields %b result" % (b"more than one" if outputs else b"no")
    if len(output := outputs[0].encode()) > max_bytes:
        return b"!the result of the transform is larger than limits.body"
    return b"=%b" % output


def main() -> None:
    """Answer requests until standard input is closed. The argument is the maximum result size."""
    # `os.environ.clear` would set `environ` to NULL, which crashes jq.
    for name in list(os.environ):
        del os.environ[name]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard_limit == resource.RLIM_INFINITY or hard_limit > MEMORY_LIMIT_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, hard_limit))
    program = None
    for line in sys.stdin.buffer:
        # SIGPROF terminates the process.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS * (1 + len(line) / (1 << 20)))
        if program is None:
            try:
                program, response = _compile_expression(json.loads(line)), b"=null"
            except ValueError as error:
                first_line = str(error).partition("\n")[0].removeprefix("jq: error: ").rstrip(":")
                response = b"!not a jq expression: " + first_line.encode(errors="replace")
        else:
            response = _evaluate_document(program, line, int(sys.argv[1]))
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(response + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
