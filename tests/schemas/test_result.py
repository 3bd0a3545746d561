import msgspec
import pytest

from proxy.schemas.result import ValidationResult, ValidationStatus, mask_error_positions
from tests.validation.helpers import create_validator_fixture


@pytest.mark.parametrize("status", ValidationStatus)
def test_is_accepted_follows_status_after_replace_and_serialization(status):
    expected = status in (ValidationStatus.VALID, ValidationStatus.UNVALIDATED)
    result = msgspec.structs.replace(ValidationResult(ValidationStatus.VALID), status=status)
    decoded = msgspec.json.decode(msgspec.json.encode(result), type=ValidationResult)
    assert result.is_accepted is decoded.is_accepted is expected


@pytest.mark.parametrize(
    ("settings", "bodies", "expected"),
    [
        ({}, [[1], [5, 5, 1]], "/*: minimum: must be at least 5"),
        ({}, [b"[x]", b"[5,\n 5, x]"], "not valid JSON at line * column *"),
        ({"payload": "/data"}, [b"{x}", b'{"data": x}'], "not valid JSON at byte *"),
    ],
)
def test_errors_that_differ_only_in_position_have_one_grouping_key(
    tmp_path, settings, bodies, expected
):
    fixture = create_validator_fixture(tmp_path, {"items": {"minimum": 5}}, **settings)
    errors = {fixture.validate_inline(body).error for body in bodies}
    assert len(errors) == 2
    assert set(map(mask_error_positions, errors)) == {expected}
