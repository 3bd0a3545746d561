"""Converts JSON parser exceptions to errors that contain no payload data."""

from proxy.schemas.result import PARSER_POSITION, DeadLetterReason

MAX_JSON_DEPTH = 127
"""The maximum nesting depth of a payload, which the parser of jsonschema-rs imposes."""


def classify_parse_error(error: Exception) -> tuple[DeadLetterReason, str]:
    """Return the reason and rule for an exception from jsonschema-rs or msgspec.

    Only the position is copied from the exception, because its message may quote the payload.
    """
    text = str(error)
    if isinstance(error, RecursionError) or "recursion limit" in text:
        return DeadLetterReason.TOO_LARGE, f"nested more than {MAX_JSON_DEPTH} levels deep"
    cause = "not valid JSON"
    if isinstance(error, UnicodeError) or "unicode code point" in text:
        cause = "not valid UTF-8"
    elif "EOF" in text or "truncated" in text:
        return DeadLetterReason.MALFORMED_BODY, "not valid JSON: empty or truncated"
    position = PARSER_POSITION.search(text)
    return DeadLetterReason.MALFORMED_BODY, f"{cause} at {position[0]}" if position else cause
