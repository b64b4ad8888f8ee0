"""The exceptions, and the check that a call comes from the right event loop."""

from anyio.lowlevel import current_token

from .. import RdmaError


class DeclinedError(RdmaError):
    """The peer declined the arrays, or its read failed or was cancelled."""


class WithdrawnError(RdmaError):
    """The sender took its arrays back before the read had ended. The destination holds garbage."""


class ProtocolError(Exception):
    """The peer broke the protocol. Programs see it as the cause of a ``BrokenResourceError``."""


class Owner:
    """The event loop on which it was made. A call from another would hang, or corrupt this one."""

    __slots__ = ("_token",)

    def __init__(self) -> None:
        self._token = current_token()

    def check_caller(self) -> None:
        if current_token() != self._token:
            raise RuntimeError(
                "this agent, with all that it made, belongs to another thread or event loop; open "
                "an agent in each, or use open_blocking_agent, which any thread may call"
            )
