"""Forming a group: every rank joins rank 0, which then tells them all where the others are."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import anyio

from .._util.abridging import abridge
from .._util.interfaces import is_loopback
from .._util.scopes import open_task_group
from ..transfer import Agent, Peer
from . import _wire as wire
from ._secret import GroupSecret
from ._wire import Failure, Names

Address = tuple[str, int]

_KEY = "anyrdma/group"
#: In seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
#: After a rendezvous has failed, rank 0 goes on for this long telling latecomers why. A rank whose
#: own time has run out waits as long for rank 0 to tell it who is missing.
_FAILURE_LINGER = 1.0
_RANKS_SHOWN = 8
_ONLY_LOOPBACK = (
    "listens on loopback, which no other host can reach. For a group of several hosts, set "
    "MASTER_ADDR there to an address that they can reach, or with a store, set GLOO_SOCKET_IFNAME"
)


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> Any: ...


class Meeting(NamedTuple):
    #: Each rank's agent.
    addresses: list[Address]
    #: The control links: rank 0 has one to every other rank.
    links: dict[int, Peer]


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {abridge(ranks, most=_RANKS_SHOWN)}"


def refuse_join(
    notice: dict[str, Any], size: int, taken: Container[int], names: Names
) -> Failure | None:
    """Say what is wrong with a rank's request to join, if anything."""
    rank = int(notice["rank"])
    # This group may have no such rank, so it says itself what its global number is.
    number = int(notice.get("number", rank))
    if notice["version"] != wire.VERSION:
        versions = f"version {notice['version']} of the group's protocol, and rank {names[0]}"
        message = f"rank {number} speaks {versions} version {wire.VERSION}; upgrade all together"
        return names.failure(message)._replace(ranks=(number, names[0]))
    if notice["size"] != size or not 0 <= rank < size:
        message = f"rank {number} takes the group's size to be {notice['size']}, and rank"
        return names.failure(f"{message} {names[0]} {size}")._replace(ranks=(number, names[0]))
    if rank == 0 or rank in taken:
        return names.blame(rank, "has joined twice; give each process a rank of its own")
    return None


async def host_meeting(
    agent: Agent,
    secret: GroupSecret,
    size: int,
    own: Address,
    store: Store | None,
    seconds: float,
    names: Names,
    *,
    is_hidden: bool,
) -> Meeting:
    """Be rank 0. It ``is_hidden`` if it is on loopback although nobody has asked for that."""
    addresses = {0: own}
    links: dict[int, Peer] = {}
    failures: list[Failure] = []
    settled = anyio.Event()

    def fail(failure: Failure) -> None:
        if not settled.is_set():
            failures.append(failure)
            settled.set()

    def fail_for_absence(waited: float) -> None:
        missing = [rank for rank in range(size) if rank not in addresses]
        who = name_ranks([names[rank] for rank in missing])
        message = f"{who} did not join within {waited:g} s"
        if is_hidden:
            message += f". Rank {names[0]} {_ONLY_LOOPBACK}"
        fail(names.failure(message, *missing, is_timeout=True))

    async def listen_to(peer: Peer, rank: int) -> None:
        """A rank speaks again before the answer only when its own time has run out."""
        try:
            fail_for_absence(float((await _next_notice(peer))["waited"]))
        except (anyio.BrokenResourceError, anyio.EndOfStream):
            fail(names.blame(rank, "was lost during the rendezvous"))

    async def admit(peer: Peer) -> None:
        try:
            notice = await _next_notice(peer)
            if failure := refuse_join(notice, size, addresses, names):
                fail(failure)
            elif not failures:
                rank = int(notice["rank"])
                addresses[rank], links[rank] = (str(notice["host"]), int(notice["port"])), peer
                if len(addresses) == size:
                    settled.set()
                else:
                    with suppress(anyio.BrokenResourceError):
                        await peer.send(wire.encode_notice("wait"))
                async with open_task_group() as listener:
                    listener.start_soon(listen_to, peer, rank)
                    await settled.wait()
                    listener.cancel_scope.cancel()
            if failures:
                await peer.send(wire.encode_failure(failures[0]))
                await peer.aclose()
        except Exception:
            # Whatever else connects to this port is no rank, and no reason to fail.
            await anyio.aclose_forcefully(peer)

    async def accept() -> None:
        async for peer in agent:
            tasks.start_soon(admit, peer)

    await _publish(store, f"{own[0]} {own[1]} {secret.token}")
    async with open_task_group() as tasks:
        tasks.start_soon(accept)
        with anyio.move_on_after(seconds):
            await settled.wait()
        fail_for_absence(seconds)
        if failures:
            await anyio.sleep(_FAILURE_LINGER)
        tasks.cancel_scope.cancel()
    # The next group to use the store must not find this one's address and secret.
    await _publish(store, "")
    if failures:
        raise failures[0].error()
    table = [addresses[rank] for rank in range(size)]
    welcome = wire.encode_notice("welcome", addresses=table)
    for link in links.values():
        # The link's reader will report a rank that has gone.
        with suppress(anyio.BrokenResourceError):
            await link.send(welcome)
    return Meeting(table, links)


async def join_meeting(
    agent: Agent,
    secret: GroupSecret,
    rank: int,
    size: int,
    own: Address,
    first: Address | None,
    store: Store | None,
    seconds: float,
    names: Names,
) -> Meeting:
    """Be any other rank. ``first`` is rank 0's address, unless the store has that."""
    deadline = anyio.current_time() + seconds
    request = wire.encode_notice(
        "join",
        version=wire.VERSION,
        rank=rank,
        number=names[rank],
        size=size,
        host=own[0],
        port=own[1],
    )
    link, notice = await _reach(agent, secret, request, own[0], first, store, seconds, names)
    try:
        with anyio.CancelScope(deadline=deadline):
            if notice["kind"] == "wait":
                notice = await _next_notice(link)
        if notice["kind"] == "wait":
            # Only rank 0 knows who is missing.
            await link.send(wire.encode_notice("tired", waited=seconds))
            with anyio.move_on_after(_FAILURE_LINGER):
                notice = await _next_notice(link)
    except (anyio.BrokenResourceError, anyio.EndOfStream) as error:
        raise names.blame(0, "was lost during the rendezvous").error() from error
    if notice["kind"] == "wait":
        raise names.blame(0, f"did not answer within {seconds:g} s", is_timeout=True).error()
    if notice["kind"] != "welcome":
        raise wire.decode_failure(notice).error()
    table = [(str(host), int(port)) for host, port in notice["addresses"]]
    # Rank 0 may know itself by a wildcard, or by a name that means something else here.
    table[0] = first or table[0]
    return Meeting(table, {0: link})


async def _next_notice(link: Peer) -> dict[str, Any]:
    return wire.decode_notice((await link.receive()).header)


async def _reach(
    agent: Agent,
    secret: GroupSecret,
    request: bytes,
    own_host: str,
    first: Address | None,
    store: Store | None,
    seconds: float,
    names: Names,
) -> tuple[Peer, dict[str, Any]]:
    """Get a first answer from rank 0, which may start later, or still be in an earlier group."""
    pause, reason = _FIRST_PAUSE, "it has put no address in the store"
    refused = None
    with anyio.move_on_after(seconds):
        while True:
            if address := first or await _look_up(store, secret):
                reason = f"{address[0]} port {address[1]} does not answer"
                try:
                    link = await agent.connect(*address)
                except PermissionError as error:
                    # A store may hold what a group that crashed left there. Rank 0 replaces that
                    # as soon as it listens, so a second refusal with the same entry is final.
                    reason = str(error.strerror)
                    if store is None or refused == secret.token:
                        message = f"cannot join rank {names[0]}: {reason}"
                        raise names.failure(message, 0).error() from error
                    refused, pause = secret.token, _FAILURE_LINGER
                except (ConnectionError, TimeoutError) as error:
                    reason = str(error)
                    if store is not None and is_loopback(address[0]) and not is_loopback(own_host):
                        # Waiting cannot help, unless this entry too is about to be replaced.
                        if refused == secret.token:
                            raise names.blame(0, _ONLY_LOOPBACK).error() from error
                        refused, pause = secret.token, _FAILURE_LINGER
                else:
                    with suppress(anyio.BrokenResourceError, anyio.EndOfStream):
                        await link.send(request)
                        return link, await _next_notice(link)
                    reason = "it has hung up, as it does while it is in an earlier group"
                    await anyio.aclose_forcefully(link)
            await anyio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
    raise names.blame(0, f"did not join within {seconds:g} s: {reason}", is_timeout=True).error()


# A store is called in a thread, because its calls block.


async def _publish(store: Store | None, value: str) -> None:
    if store is not None:
        await anyio.to_thread.run_sync(store.set, _KEY, value.encode(), abandon_on_cancel=True)


def _read(store: Store) -> Any:
    """Return the entry, without waiting for it if the store has a way to ask.

    PyTorch's ``get`` waits for the key. It gives up after the store's timeout and not the group's,
    and until then it holds up every other call on the store, even once the group has given up.
    """
    if check := getattr(store, "check", None):
        # A subclass of PyTorch's Store need not implement this. A store that has failed will
        # raise again below.
        with suppress(RuntimeError):
            if not check([_KEY]):
                return None
    return store.get(_KEY)


async def _look_up(store: Store | None, secret: GroupSecret) -> Address | None:
    """Return rank 0's address, and take up the token that comes with it."""
    assert store is not None
    try:
        value = await anyio.to_thread.run_sync(_read, store, abandon_on_cancel=True)
    except KeyError:
        return None
    text = value.decode() if isinstance(value, bytes) else value
    if not text:
        return None
    # An older rank 0 gives no token. Connecting to it then says to upgrade.
    host, port, *token = text.split()
    if token:
        secret.use_token(token[0])
    return host, int(port)
