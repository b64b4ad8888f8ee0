"""Makes ``"anyrdma"`` a tensor transport of Ray. Import it before ``@ray.method`` names that."""

try:
    from ray.experimental import register_tensor_transport
    from torch import Tensor
except ModuleNotFoundError as error:
    error.add_note(
        "anyrdma.ray needs Ray and PyTorch. In anyrdma's clone, run: pip install '.[ray]'"
    )
    raise

from ._sources import Source
from ._transport import NAME, Location, Ticket, Transport

__all__: list[str] = []

# Ray pickles these, and a worker's threads may unpickle and import at once. Going through this
# module makes each wait for the registration below, where Ray would otherwise make a second.
for _class in Location, Source, Ticket, Transport:
    _class.__module__ = __name__

register_tensor_transport(NAME, ["cpu", "cuda"], Transport, Tensor)
