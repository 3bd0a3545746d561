import asyncio
import contextlib

import pytest

from testkit.fake_registry import FakeSchemaRegistry
from tests.environment import ORDER_SCHEMA


@pytest.fixture
def server():
    with FakeSchemaRegistry() as server:
        server.register_schema("order", ORDER_SCHEMA)
        yield server


@pytest.fixture
def watch_schemas():
    """Return a context manager that opens a ValidatorFixture and runs its schema watcher."""

    @contextlib.asynccontextmanager
    async def run_watcher(fixture):
        async with fixture:
            task = asyncio.create_task(fixture.service.watch_schemas())
            try:
                yield fixture
                assert not task.done(), task.exception()
            finally:
                task.cancel()
                await asyncio.wait([task])

    return run_watcher
