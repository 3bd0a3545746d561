"""Searching and comparing parsed bodies."""

import pytest

from proxy.dlq.changes import Change, iter_changes
from proxy.dlq.masking import MessageContent


@pytest.mark.parametrize("text", ["zürich", 'a "b"', "c:\\d", "line\nbreak", "\x7f\u2028"])
def test_search_text_contains_each_key_and_value_unescaped(text):
    for body in ({text.upper(): 1}, [{"a": text.upper()}], text.upper()):
        assert text in MessageContent(body, {}).build_search_text()


@pytest.mark.parametrize("after", [True, 1.0])
def test_change_to_an_equal_value_of_another_type_is_found(after):
    changes = iter_changes({"a": [{"b": 1}], "c": [2]}, {"a": [{"b": after}], "c": [2]})
    assert list(changes) == [Change(("a", 0, "b"), 1, after)]
