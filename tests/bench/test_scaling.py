"""The checks that keep the scaling benchmark from timing a failure."""

import pytest

from bench.scaling import file_cases, inputs
from bench.scaling.measurement import ResultError, run_command


def test_failed_command_is_not_measured(tmp_path):
    with pytest.raises(ResultError, match="check exited with 2"):
        run_command(tmp_path, "check", "-c", "missing.yaml")


def test_command_that_does_part_of_the_work_is_not_measured(tmp_path, monkeypatch):
    [case] = [case for case in file_cases.CASES if case.feature == "`check`, JSON Schema"]
    assert case.measure(tmp_path / "complete", 3).peak_mib > 20
    monkeypatch.setattr(file_cases, "generate_types", lambda size: inputs.generate_types(size - 1))
    with pytest.raises(ResultError, match="the number of types is 2, expected 3"):
        case.measure(tmp_path / "partial", 3)
