"""Keeping a model's weights in step between any two shardings, one whole version at a time."""

from ._blocking import (
    BlockingPublisher,
    BlockingSubscriber,
    open_blocking_publisher,
    open_blocking_subscriber,
)
from ._publisher import Publisher, open_publisher
from ._shards import Shard
from ._subscriber import Subscriber, open_subscriber

__all__ = [
    "BlockingPublisher",
    "BlockingSubscriber",
    "Publisher",
    "Shard",
    "Subscriber",
    "open_blocking_publisher",
    "open_blocking_subscriber",
    "open_publisher",
    "open_subscriber",
]

# Tracebacks and pickles should name the public module, which stays put when files move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
