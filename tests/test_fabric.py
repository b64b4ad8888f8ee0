"""Making a fabric, and subclassing it."""

import anyio
import pytest

from anyrdma import Fabric, open_fabric

pytestmark = pytest.mark.anyio


def test_calling_the_class_points_to_open_fabric():
    with pytest.raises(TypeError, match="open_fabric"):
        Fabric("soft")


async def test_a_subclass_shares_the_scope_of_its_source():
    class Renamed(Fabric):
        pass

    async with open_fabric("soft") as fabric:
        renamed = Renamed(fabric)
        listener = await renamed.listen("127.0.0.1", 0, domain=await fabric.open_domain())
    for call in listener.accept, renamed.open_domain:
        with pytest.raises(anyio.ClosedResourceError):
            await call()


@pytest.mark.parametrize(
    ("spin", "error"),
    [("1", TypeError), (-1, ValueError), (float("inf"), ValueError), (float("nan"), ValueError)],
)
async def test_a_bad_spin_is_named(spin, error):
    with pytest.raises(error, match="spin"):
        async with open_fabric("soft", spin):
            pass
