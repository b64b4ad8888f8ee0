"""An agent's NICs: finding those that ``rails`` names, and pairing them with a peer's."""

from __future__ import annotations

import ipaddress
import re
import resource
import socket
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import anyio
from anyio.abc import SocketAttribute

from ... import (
    DeviceInfo,
    PortState,
    RdmaAttribute,
    RdmaStream,
    Transport,
    UnsupportedError,
    choose_provider,
    devices,
)
from ..._util.interfaces import Host, local_addresses
from ..._util.topology import Location, locate_nic
from ..._util.typed import variable
from .._protocol.wire import MOST_NICS, Network, NicTerms

RailNames: TypeAlias = Host | Iterable[Host] | None
_Numbered: TypeAlias = list[tuple[int, NicTerms]]

SOFT = "soft"
#: Small pages need many READs in flight. This is also the most that soft allows.
_MOST_READS = 128
#: With a send queue this deep, small pages need a quarter as many wake-ups as with the default.
_DEEP_QUEUE = 1024
_NETWORKS = {
    Transport.IWARP: Network.IWARP,
    Transport.ROCE: Network.ROCE,
    Transport.INFINIBAND: Network.INFINIBAND,
}


class Nic(NamedTuple):
    device: str
    network: Network
    reads: int
    #: The least that its rails' send queues hold.
    depth: int
    #: Without one, it connects out of band.
    address: str | None
    port: int | None = None
    location: Location = Location()
    #: Whether it is offered only because it is the stream's.
    is_spare: bool = False
    #: Whether ``"nearest"`` came upon it, so that its faults must not fail a transfer.
    is_found: bool = False

    @property
    def terms(self) -> NicTerms:
        return NicTerms(self.network, self.address is not None, self.reads, self.is_spare)

    def __str__(self) -> str:
        return f"{self.device} at {self.address}" if self.address else self.device


def rail_names(rails: RailNames) -> tuple[list[str], str]:
    """Return what the argument, or else the environment, lists; and which of the two that was."""
    source = "rails"
    if rails is None:
        source, rails = "ANYRDMA_RAILS", variable("ANYRDMA_RAILS")
    items = [rails] if isinstance(rails, Host) or not isinstance(rails, Iterable) else list(rails)
    if not all(isinstance(item, Host) for item in items):
        raise TypeError(
            f'rails must be "all", "nearest", or addresses or names of devices, not {rails!r}'
        )
    names = re.findall(r"""[^\s,;'"]+""", " ".join(map(str, items)))
    return list(dict.fromkeys(names)), source


async def find_nics(names: Sequence[str], source: str, provider: str | None) -> list[Nic]:
    """Return the NICs with those names. None means the one that each peer's stream uses."""
    is_soft = (await choose_provider(None, provider)).provider == SOFT
    if [name.lower() for name in names] == ["all"]:
        nics = [] if is_soft else await active_nics()
    else:
        nics = [nic for name in names for nic in await _named(name, source, provider, is_soft)]
    if len(nics) > MOST_NICS:
        raise ValueError(f"{source} stands for {len(nics)} NICs, and an agent can use {MOST_NICS}")
    return nics


async def active_nics() -> list[Nic]:
    return [nic for info in await _devices() for nic in await _ports_of(info)]


async def _named(name: str, source: str, provider: str | None, is_soft: bool) -> list[Nic]:
    try:
        address = ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        known = {} if is_soft else {info.name.lower(): info for info in await _devices()}
        if name.lower() not in known:
            choices = ", ".join(info.name for info in known.values())
            raise ValueError(
                f'{source}: {name!r} is not a lone "all" or "nearest", a local IP address or an '
                f"RDMA device ({f'there are {choices}' if choices else 'none is in use here'})"
            ) from None
        if nics := await _ports_of(known[name.lower()]):
            return nics
        raise UnsupportedError(
            f"{source}: {name} has no active port, or as iWARP no IP address; see `anyrdma doctor`"
        ) from None
    if address.is_unspecified:
        raise ValueError(f'{source}: {name} is a wildcard; name each address, or pass "all"')
    try:
        # Unlike a list of interfaces, binding knows secondary addresses and all of 127.0.0.0/8.
        family, kind, _, _, place = socket.getaddrinfo(
            str(address), 0, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST
        )[0]
        with socket.socket(family, kind) as probe:
            probe.bind(place)
    except OSError as error:
        raise ValueError(
            f"{source}: {name} is not an address of this host; each agent names its own NICs"
        ) from error
    return [await nic_at(str(address), provider)]


async def _devices() -> list[DeviceInfo]:
    return await anyio.to_thread.run_sync(devices)


async def _ports_of(info: DeviceInfo) -> list[Nic]:
    if info.transport not in _NETWORKS:
        return []
    active = [port for port in info.ports if port.state is PortState.ACTIVE]
    if info.transport is not Transport.IWARP:
        return [
            await _nic(info, None, port.number)
            for port in active
            if port.gids or info.transport is Transport.INFINIBAND
        ]
    # iWARP connects only by address.
    for _, address in await anyio.to_thread.run_sync(local_addresses) if active else ():
        is_scoped = address.version == 6 and address.is_link_local
        if not is_scoped and (await choose_provider(address, "auto")).device == info.name:
            return [await _nic(info, str(address))]
    return []


async def nic_at(host: Host | None, provider: str | None) -> Nic:
    choice = await choose_provider(host, provider)
    if choice.provider != SOFT and choice.device is None:
        raise UnsupportedError(f"no RDMA device serves {host or 'this host'}, and {choice.reason}")
    is_wildcard = str(host).strip("[]") in ("None", "0.0.0.0", "::")
    device = SOFT if choice.provider == SOFT else str(choice.device)
    return await _nic_on(device, None if is_wildcard else str(host))


async def nic_of(stream: RdmaStream) -> Nic:
    address = stream.extra(SocketAttribute.local_address)[0]
    return await _nic_on(stream.extra(RdmaAttribute.device), address)


async def _nic_on(device: str, address: str | None) -> Nic:
    if device == SOFT:
        return Nic(SOFT, Network.IWARP, _MOST_READS, _DEEP_QUEUE, address)
    for info in await _devices():
        if info.name == device:
            return await _nic(info, address)
    raise UnsupportedError(f"{device} cannot be opened; see `anyrdma doctor`")


async def _nic(info: DeviceInfo, address: str | None, port: int | None = None) -> Nic:
    limits = info.limits
    reads = min(limits.reads, _MOST_READS)
    depth = min(_DEEP_QUEUE, limits.queue_depth, limits.completion_queue_depth // 2)
    # A device may pin half a MiB for such a queue, and a limit is better spent on more peers.
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
        depth = 0
    location = await anyio.to_thread.run_sync(locate_nic, info.name)
    return Nic(info.name, _NETWORKS[info.transport], reads, depth, address, port, location)


def pair_up(ours: Sequence[NicTerms], theirs: Sequence[NicTerms]) -> list[tuple[int, int, bool]]:
    """Return each rail's two NICs by number, and whether it is the spare, which comes last.

    The peer comes to the same list, mirrored.
    """
    here, there = ([*enumerate(nics)] for nics in (ours, theirs))
    pairs = _in_order(_those(here, spare=False), _those(there, spare=False))
    spares = []
    if _those(here, spare=True) or _those(there, spare=True):
        spares = _in_order(_those(here, spare=True) or here, _those(there, spare=True) or there)
    if not (pairs and spares):
        return [(*pair, False) for pair in (pairs or spares)[:MOST_NICS]]
    return [*((*pair, False) for pair in pairs[: MOST_NICS - 1]), (*spares[0], True)]


def _those(nics: _Numbered, *, spare: bool) -> _Numbered:
    return [(number, nic) for number, nic in nics if nic.is_spare == spare]


def _in_order(ours: _Numbered, theirs: _Numbered) -> list[tuple[int, int]]:
    pairs = []
    for network in Network:
        here = [number for number, nic in ours if nic.network == network]
        there = [number for number, nic in theirs if nic.network == network]
        if here and there:
            count = max(len(here), len(there))
            pairs += [(here[n % len(here)], there[n % len(there)]) for n in range(count)]
    return pairs
