"""The first two messages each way, which prove the secret and settle the rails."""

from __future__ import annotations

import errno
import mmap
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import anyio

from ... import Options, RdmaStream, UnsupportedError
from ..._util.secret import Secret
from .._protocol import wire
from .._protocol.proofs import Proofs, Purpose
from .._protocol.wire import ProtocolError
from .joining import Route
from .nics import SOFT, Nic, pair_up
from .sharing import attach, invite

#: In seconds. A cancelled read waits this long for its READs, and then gives up their connection.
_CANCEL_TIMEOUT = 0.5


async def greet(
    stream: RdmaStream, nics: Sequence[Nic], options: Options, secret: Secret, *, dials: bool
) -> tuple[list[Route], mmap.mmap | None]:
    """Swap greetings, and read nothing beyond the peer's. Return the rails and any shared memory.

    The end that connects lists a way to map that memory after its NICs, and the other says after
    its own whether it has.

    :raises PermissionError: if the secrets differ
    """
    ours = [nic.terms for nic in nics]
    shares = options.shared_memory and all(nic.device == SOFT for nic in nics)
    with (
        invite() if shares and dials else nullcontext((None, b"")) as (memory, invitation),
        ExitStack() as unless_kept,
    ):
        if memory is not None:
            unless_kept.enter_context(memory)

        async def own_list(heard: bytes | None) -> bytes:
            nonlocal memory
            if heard is None:
                return wire.encode_nics(ours) + invitation
            if shares and (memory := await attach(wire.after_nics(heard))) is not None:
                unless_kept.enter_context(memory)
            return wire.encode_nics(ours) + (b"" if memory is None else b"\1")

        proofs, listed = await _prove(stream, secret, own_list, dials)
        routes = _routes(nics, wire.decode_nics(listed), options, proofs, dials)
        if dials and not wire.after_nics(listed).startswith(b"\1"):
            return routes, None
        unless_kept.pop_all()
        return routes, memory


def _routes(
    nics: Sequence[Nic],
    theirs: Sequence[wire.NicTerms],
    options: Options,
    proofs: Proofs,
    dials: bool,
) -> list[Route]:
    ours = [nic.terms for nic in nics]
    routes = [
        Route(
            nics[own],
            own,
            peer,
            _rail_options(options, nics[own], theirs[peer]),
            out_of_band=not (ours[own].has_address and theirs[peer].has_address),
            dials=dials,
            proofs=proofs,
            is_spare=is_spare,
        )
        for own, peer, is_spare in pair_up(ours, theirs)
    ]
    if not routes:
        raise UnsupportedError(
            f"this agent's rails are on {_networks(ours)}, and the peer's on {_networks(theirs)}; "
            f"give both agents rails on one kind of network"
        )
    return routes


async def _prove(
    stream: RdmaStream,
    secret: Secret,
    own_list: Callable[[bytes | None], Awaitable[bytes]],
    dials: bool,
) -> tuple[Proofs, bytes]:
    """Return the stream's proofs, and the peer's list of NICs, once the peer has proven itself.

    The end that connects goes first. So a stranger who connects learns nothing about the agent,
    and gets no hash against which to try guesses.
    """
    own_end, other_end = (
        (wire.CONNECTED, wire.ACCEPTED) if dials else (wire.ACCEPTED, wire.CONNECTED)
    )
    own_hello = wire.encode_hello(secrets.token_bytes(wire.CHALLENGE_SIZE))
    await stream.send(wire.frame(wire.HELLO, own_end, own_hello))
    hello = await _receive(stream, wire.HELLO, other_end)
    wire.check_hello(hello)
    proofs = Proofs(secret.key, own_hello, hello, dials=dials)

    async def own_proof(heard: bytes | None) -> bytes:
        nics = await own_list(heard)
        return proofs.make(Purpose.STREAM, nics) + nics

    if dials:
        await stream.send(wire.frame(wire.PROOF, own_end, await own_proof(None)))
    proof = await _receive(stream, wire.PROOF, other_end)
    listed = proof[wire.PROOF_SIZE :]
    is_proven = proofs.is_proven(Purpose.STREAM, listed, proof)
    if not dials:
        answer = await own_proof(listed) if is_proven else bytes(wire.PROOF_SIZE)
        await stream.send(wire.frame(wire.PROOF, own_end, answer))
    if not is_proven:
        raise PermissionError(errno.EACCES, f"the secrets differ: {secret.advice}")
    return proofs, listed


async def _receive(stream: RdmaStream, kind: int, end: int) -> bytes:
    # Another kind of server may answer with less than a frame, and then wait.
    if (start := await _receive_exactly(stream, 1))[0] != kind:
        raise ProtocolError(wire.NO_AGENT)
    start += await _receive_exactly(stream, wire.FRAME.size - 1)
    try:
        _, length, number = wire.unpack_frame(start)
    except ProtocolError:
        raise ProtocolError(wire.NO_AGENT) from None
    if number != end:
        raise ProtocolError(wire.NO_AGENT)
    return await _receive_exactly(stream, length)


def _rail_options(options: Options, own: Nic, peer: wire.NicTerms) -> Options:
    reads = min(own.reads, peer.reads)
    return replace(
        options,
        close_timeout=min(options.close_timeout, _CANCEL_TIMEOUT),
        connect_timeout=min(options.connect_timeout, options.handshake_timeout),
        max_reads=min(options.max_reads or reads, reads),
        send_depth=max(options.send_depth, own.depth),
        max_elements=1,
        receive_depth=1,
        receive_buffers=0,
    )


def _networks(nics: Sequence[wire.NicTerms]) -> str:
    names = {1: "iWARP or soft", 2: "RoCE", 3: "InfiniBand"}
    return " and ".join(sorted({names.get(nic.network, "another kind") for nic in nics}))


async def _receive_exactly(stream: RdmaStream, size: int) -> bytes:
    data = b""
    try:
        while len(data) < size:
            data += await stream.receive(size - len(data))
    except anyio.EndOfStream:
        raise ProtocolError("it disconnected without greeting as a transfer agent") from None
    return data
