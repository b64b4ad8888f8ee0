from functools import partial

import pytest
from stand_in_gpu import gpu, libcuda  # noqa: F401
from transfer_helpers import open_ends


@pytest.fixture
def agents(target):
    """``async with agents(options=...) as ends``."""
    return partial(open_ends, target)
