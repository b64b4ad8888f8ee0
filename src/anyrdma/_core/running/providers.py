"""The providers that there are. Only this file of the core names them.

They are imported on first use, so that importing anyrdma loads neither.
"""

from functools import cache

from ..._model.provider import ProviderKind


@cache
def preferred() -> ProviderKind:
    """Return what ``auto`` takes for every address that this provider can serve."""
    from ..._verbs.kind import VerbsKind

    return VerbsKind()


@cache
def fallback() -> ProviderKind:
    """Return what ``auto`` takes otherwise. This one serves any address."""
    from ..._soft.kind import SoftKind

    return SoftKind()


def by_name() -> dict[str, ProviderKind]:
    return {kind.name: kind for kind in (preferred(), fallback())}
