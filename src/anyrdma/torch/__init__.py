"""Importing this makes ``"anyrdma"`` a back end of ``torch.distributed``, for CPU tensors."""

try:
    from torch.distributed import Backend
except ModuleNotFoundError as error:
    error.add_note("anyrdma.torch needs PyTorch. In anyrdma's clone, run: pip install '.[torch]'")
    raise

from ._process_group import NAME, ProcessGroupAnyrdma

__all__: list[str] = []

Backend.register_backend(NAME, ProcessGroupAnyrdma, devices=["cpu"])
