from functools import partial

import pytest
from stand_in_gpu import gpu, libcuda  # noqa: F401

from anyrdma.testing import connection_pair


@pytest.fixture
def pair(target):
    return partial(connection_pair, target.provider, host=target.host)
