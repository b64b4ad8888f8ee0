from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import pytest

from anyrdma import weights


@pytest.fixture
def cluster(target):
    """``async with cluster(n) as (publishers, subscribe)``."""
    keywords = {"provider": target.provider, "spin": 0}

    @asynccontextmanager
    async def open_cluster(count):
        async with AsyncExitStack() as stack:
            opening = partial(weights.open_publisher, target.host, **keywords)
            publishers = [await stack.enter_async_context(opening()) for _ in range(count)]

            def subscribe(*others):
                ports = [each.port for each in (*publishers, *others)]
                return weights.open_subscriber([(target.host, port) for port in ports], **keywords)

            yield publishers, subscribe

    return open_cluster
