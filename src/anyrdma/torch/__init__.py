"""Makes ``"anyrdma"`` a back end of ``torch.distributed``, for CPU tensors.

From 2.14 on, PyTorch imports this itself when a program names the back end.
"""

try:
    from torch.distributed import Backend
except ModuleNotFoundError as error:
    error.add_note("anyrdma.torch needs PyTorch. In anyrdma's clone, run: pip install '.[torch]'")
    raise

from ._backend import create
from ._work import NAME

__all__: list[str] = []


def _register() -> None:
    """This is also the entry point in ``torch.distributed.backends``."""
    Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])


_register()
