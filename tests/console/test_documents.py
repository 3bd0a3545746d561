"""The editor's patches, the search file and the display of schemas, without a broker."""

import json

import jsonpatch
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.loader import load_settings
from proxy.console import blob_file
from proxy.console.body_view import iter_patch_operations
from proxy.console.schema_documents import list_schema_documents
from proxy.dlq.patch import PatchError
from proxy.validation_service.service import ValidationService
from tests.environment import make_route

TEXTS = st.text("a/~", max_size=2)
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 0]) | TEXTS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(TEXTS, children, max_size=3),
    max_leaves=8,
)


@given(VALUES, VALUES)
def test_patch_reproduces_the_edited_document(before, after):
    operations = list(iter_patch_operations({"x": before}, {"x": after}))
    patched = jsonpatch.apply_patch({"x": before}, operations)
    assert json.dumps(patched, sort_keys=True) == json.dumps({"x": after}, sort_keys=True)


@pytest.mark.parametrize(
    "after",
    [
        [{"id": 2, "card": "***"}],
        [{"id": 2, "card": "***"}, {"id": 1, "card": "***"}],
        [{"id": 1, "renamed": "***"}, {"id": 2, "card": "***"}],
    ],
)
def test_edit_that_moves_a_masked_value_is_refused(after):
    before = [{"id": 1, "card": "***"}, {"id": 2, "card": "***"}]
    with pytest.raises(PatchError, match="mask"):
        list(iter_patch_operations(before, after))


@given(st.lists(st.text("ab", max_size=12)), st.text("ab", min_size=1, max_size=3))
def test_search_matches_within_each_blob_across_chunks(texts, needle):
    file = blob_file.BlobFile()
    for text in texts:
        file.append_blob(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blob_file, "_SEARCH_CHUNK_BYTES", 8)
        indexes = file.find_indexes(needle.encode())
    assert indexes == {index for index, text in enumerate(texts) if needle in text}


async def test_avro_and_protobuf_schemas_have_documents(tmp_path):
    record = {"type": "record", "name": "Refund", "fields": [{"name": "id", "type": "long"}]}
    (directory := tmp_path / "schemas").mkdir()
    (directory / "refund.avsc").write_text(json.dumps(record))
    (directory / "tree.proto").write_text(
        'syntax = "proto3"; message Tree { string name = 1; repeated Tree children = 2; }'
    )
    sections = {"broker": {"url": "amqp://localhost"}, "registry": {"path": "schemas"}}
    (file := tmp_path / "gate.yaml").write_text(json.dumps(sections | {"routes": [make_route()]}))
    async with ValidationService(load_settings(file)) as service:
        documents = {
            name: list(list_schema_documents(entry.list_definitions()[0]).values())
            for name, entry in service.catalog.entries.items()
        }
    assert documents == {
        "refund": [record],
        "Tree": [{"name": "string = 1", "children": "repeated Tree = 2"}],
    }
