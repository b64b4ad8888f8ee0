"""What prefill and decode say to each other, through the proxy and directly.

When prefill finishes a request, each of its workers publishes its part of the blocks under a
*lease*. The proxy carries a *ticket* to decode, which names the lease and the workers. From the
moment that decode has the request, each of its workers *renews* the lease at those of prefill's
that have its heads. Once it has blocks to load into, it fetches the publication. However that ends,
it then *releases* the lease. So a lease runs out only if decode never comes, dies or freezes.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any, Final, NamedTuple, Self

VERSION: Final = 1
#: Where a ticket is in ``kv_transfer_params``. The other keys there are those of vLLM's proxies.
_KEY: Final = "anyrdma"
_MOST_WORKERS = 1024


class Rank(NamedTuple):
    """One of an engine's tensor-parallel workers."""

    number: int
    size: int

    def share_of(self, count: int) -> range:
        """Return those of ``count`` equal parts of a whole that overlap this rank's part of it.

        Of a model's KV heads, they are the ones that the rank has, even if it shares one with its
        neighbours. Of another engine's ranks, they are the ones with which it has to deal.
        """
        return range(self.number * count // self.size, -(-(self.number + 1) * count // self.size))


class Address(NamedTuple):
    """Where one of prefill's workers listens."""

    host: str
    port: int
    #: Random, so that a ticket means nothing to a later worker at the same port.
    instance: str


class Lease(NamedTuple):
    request_id: str
    #: It rises, so a worker can tell a lease that has ended from one that it has yet to hear of.
    serial: int
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.serial} {self.tokens} {self.request_id}"


class Ticket(NamedTuple):
    lease: Lease
    workers: tuple[Address, ...]
    #: A digest of the prompt. A ticket without one serves any, which lets a test see whose
    #: blocks decode has used.
    prompt: str | None = None

    def as_params(self) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_request_id": self.lease.request_id,
            "remote_num_tokens": self.lease.tokens,
            "remote_host": self.workers[0].host,
            "remote_port": self.workers[0].port,
            "tp_size": len(self.workers),
            _KEY: {
                "version": VERSION,
                "serial": self.lease.serial,
                "workers": [list(worker) for worker in self.workers],
                "prompt": self.prompt,
            },
        }

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> Self:
        """They come from an HTTP client, so they may be anything."""
        own = params.get(_KEY)
        if not isinstance(own, dict):
            raise ValueError("its kv_transfer_params are not from a prefill with AnyRdmaConnector")
        if own.get("version") != VERSION:
            raise ValueError("prefill has another version of anyrdma; upgrade the older of the two")
        try:
            lease = Lease(params["remote_request_id"], own["serial"], params["remote_num_tokens"])
            workers = tuple(Address(*worker) for worker in own["workers"])
            is_sound = (
                list(map(type, lease)) == [str, int, int]
                and lease.tokens > 0
                and isinstance(own.get("prompt"), str | None)
                and 0 < len(workers) <= _MOST_WORKERS
                and all(list(map(type, worker)) == [str, int, str] for worker in workers)
            )
        except (KeyError, TypeError):
            is_sound = False
        if not is_sound:
            raise ValueError("its kv_transfer_params are not as prefill returned them")
        return cls(lease, workers, own.get("prompt"))


class Message(NamedTuple):
    """From decode's worker to prefill's. A renewal is a call, whose reply is the ``Terms``."""

    is_release: bool
    instance: str
    lease: Lease
    sender: Rank

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        is_release, instance, lease, sender = json.loads(data)
        return cls(is_release, instance, Lease(*lease), Rank(*sender))


@dataclass(frozen=True)
class Terms:
    #: How long the lease lasts from each renewal.
    seconds: float
    #: What has to be the same in two engines for one to use the other's blocks.
    traits: dict[str, str]

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(**json.loads(data))

    def check(self, traits: dict[str, str]) -> None:
        differences = [
            f"{name} is {self.traits.get(name)} at prefill and {value} at decode"
            for name, value in traits.items()
            if self.traits.get(name) != value
        ]
        if differences:
            raise ValueError(f"the engines differ: {'; '.join(differences)}")
