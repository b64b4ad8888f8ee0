"""Moving tensors between agents: the sender lends arrays, and the receiver READs them."""

from .._util.describing import Pages
from .._util.layout import Spec
from ._agent import Agent, open_agent
from ._blocking import (
    BlockingAgent,
    BlockingOffer,
    BlockingPeer,
    BlockingPinned,
    open_blocking_agent,
)
from ._loans.pins import Pinned
from ._loans.session import DeclinedError, WithdrawnError
from ._offer import Offer
from ._peer import Peer

__all__ = [
    "Agent",
    "BlockingAgent",
    "BlockingOffer",
    "BlockingPeer",
    "BlockingPinned",
    "DeclinedError",
    "Offer",
    "Pages",
    "Peer",
    "Pinned",
    "Spec",
    "WithdrawnError",
    "open_agent",
    "open_blocking_agent",
]

# Tracebacks and pickles should name the public module, which stays put when files move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
