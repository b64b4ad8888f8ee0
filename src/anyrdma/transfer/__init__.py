"""Moving tensors between agents: the sender lends arrays, and the receiver READs them."""

from .._util.describing import Pages
from .._util.layout import Spec
from .._util.loop_thread import Future
from ._agent import Agent, AgentStatistics, open_agent
from ._blocking import BlockingAgent, BlockingPinned, BlockingPublication, open_blocking_agent
from ._blocking_peer import BlockingOffer, BlockingPeer
from ._loans.pins import Pinned
from ._loans.session import DeclinedError, RemoteError, WithdrawnError
from ._loans.watching import TransferStatistics
from ._offer import Offer
from ._peer import Peer, PeerStatistics
from ._publishing import Publication, PublicationStatistics
from ._rails.rails import RailStatistics

__all__ = [
    "Agent",
    "AgentStatistics",
    "BlockingAgent",
    "BlockingOffer",
    "BlockingPeer",
    "BlockingPinned",
    "BlockingPublication",
    "DeclinedError",
    "Future",
    "Offer",
    "Pages",
    "Peer",
    "PeerStatistics",
    "Pinned",
    "Publication",
    "PublicationStatistics",
    "RailStatistics",
    "RemoteError",
    "Spec",
    "TransferStatistics",
    "WithdrawnError",
    "open_agent",
    "open_blocking_agent",
]

# Tracebacks and pickles should name the public module, which stays put when files move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
