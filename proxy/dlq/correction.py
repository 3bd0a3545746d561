"""Applies the patch or transform of one replay, and builds its before-and-after preview."""

import copy
from itertools import islice
from typing import Any

from msgspec.structs import replace

from proxy.amqp.frames import Message
from proxy.dlq.changes import ABSENT, describe_change, iter_changes, mask_change
from proxy.dlq.models import DeadLetter
from proxy.dlq.patch import EditableBody, Patch, PatchError
from proxy.dlq.reader import DeadLetterReader
from proxy.dlq.transform import Transform, TransformEvaluator

MAX_SAMPLE_CHANGES = 20


class BodyCorrector:
    """An asynchronous context manager. Entering raises PatchError if a transform is malformed."""

    def __init__(self, reader: DeadLetterReader, correction: Patch | Transform) -> None:
        self._reader = reader
        self._engine = (
            TransformEvaluator(correction, reader.settings.limits.body)
            if isinstance(correction, Transform)
            else correction
        )

    async def __aenter__(self) -> None:
        if isinstance(self._engine, TransformEvaluator):
            try:
                await self._engine.start_process()
            except BaseException:
                await self._engine.aclose()
                raise

    async def __aexit__(self, *_: object) -> None:
        if isinstance(self._engine, TransformEvaluator):
            await self._engine.aclose()

    async def correct_message(self, dead_letter: DeadLetter) -> Message:
        """Return the corrected message of a dead letter that has a validator. Raises PatchError."""
        validator = self._reader.inspector.get_validator(dead_letter.source)
        assert validator
        body = EditableBody(validator, dead_letter.message)
        document = await self._correct_document(dead_letter, body.document)
        return replace(dead_letter.message, body=body.encode_document(document))

    async def build_sample(
        self, dead_letter: DeadLetter, corrected_body: bytes, *, reveal: bool
    ) -> dict[str, Any]:
        """Return the message id and the first MAX_SAMPLE_CHANGES changes, masked by default."""
        inspector, masker = self._reader.inspector, self._reader.masker
        corrected = replace(dead_letter, message=replace(dead_letter.message, body=corrected_body))
        all_changes = iter_changes(*map(inspector.get_unmasked_body, (dead_letter, corrected)))
        changes = list(islice(all_changes, MAX_SAMPLE_CHANGES))
        if not reveal:
            before = (await masker.mask_content(dead_letter, {})).body
            after = (await masker.mask_content(corrected, {})).body
            try:
                probe = await self._correct_document(dead_letter, copy.deepcopy(before))
            except PatchError:
                probe = ABSENT
            changes = [mask_change(change, before, after, probe) for change in changes]
        return {
            "message_id": dead_letter.get_property("message_id"),
            "changes": [describe_change(change) for change in changes],
            "omitted_change_count": sum(1 for _ in all_changes),
        }

    async def _correct_document(self, dead_letter: DeadLetter, document: Any) -> Any:
        assert dead_letter.source
        settings = self._reader.inspector.get_validation_settings(dead_letter.source)
        correctable = settings.correctable if settings else []
        if isinstance(self._engine, Patch):
            return self._engine.apply_to_document(document, correctable)
        return await self._engine.apply_to_document(document, correctable)
