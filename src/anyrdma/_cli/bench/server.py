"""The end that answers."""

from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import anyio
from anyio.abc import SocketAttribute

import anyrdma

from ..output import FAILURES, describe
from ..parameters import Address, format_size
from ..roles import Reporter, peer_of
from . import requests
from .protocol import (
    MAX_CYCLES,
    MAX_SEED,
    VERSION,
    BenchError,
    Control,
    Trial,
    Workload,
    deadline,
    number,
)
from .streams import StreamWorkload


@dataclass(frozen=True)
class Server:
    fabric: anyrdma.Fabric
    max_bytes: int
    timeout: float
    reporter: Reporter

    async def serve(self, address: Address, *, once: bool) -> bool:
        """Serve clients in turn, as two at once would spoil each other's figures."""
        async with await self.fabric.listen(*address) as listener:
            self.reporter.report_listening(address.host, listener)
            async for stream in listener:
                async with stream:
                    succeeded = await self._serve_client(stream)
                if once:
                    return succeeded
        return True

    async def _serve_client(self, stream: anyrdma.RdmaStream) -> bool:
        report, peer = self.reporter.report, str(peer_of(stream))
        control, trials = Control(stream), 0
        try:
            with deadline(self.timeout):
                await control.expect_version()
                await control.send(version=VERSION)
            while (trial := await self._next_trial(control)) is not None:
                await self._run(control, stream.extra(SocketAttribute.local_address)[0], trial)
                trials += 1
        # A ValueError is a trial that exceeds the device's limits.
        except (*FAILURES, ValueError) as error:
            reason = describe(error)
            with suppress(*FAILURES), deadline(self.timeout):
                await control.send(error=reason)
            report("failed", f"{peer} failed: {reason}", peer=peer, error=reason)
            return False
        report("disconnected", f"{peer} left; trials: {trials}", peer=peer, trials=trials)
        return True

    async def _next_trial(self, control: Control) -> Trial | None:
        try:
            with deadline(self.timeout):
                trial = Trial.parse(await control.receive())
        except anyio.EndOfStream:
            return None
        if trial.cycle_bytes > self.max_bytes:
            raise BenchError(
                f"size times depth is {format_size(trial.cycle_bytes)}, "
                f"and the server's --max-bytes allows {format_size(self.max_bytes)}"
            )
        return trial

    async def _run(self, control: Control, host: str, trial: Trial) -> None:
        async with AsyncExitStack() as stack:
            with deadline(self.timeout):
                workload = await self._accept(stack, control, host, trial)
                message = await control.receive()
            while cycles := number(message, "cycles", 0, MAX_CYCLES):
                with deadline(self.timeout):
                    await workload.prepare(number(message, "seed", 0, MAX_SEED))
                    await control.send(ready=True)
                    await workload.answer(cycles)
                    # Only the client knows when its WRITEs have landed.
                    await control.receive()
                    await control.send(intact=workload.intact())
                    message = await control.receive()

    async def _accept(
        self, stack: AsyncExitStack, control: Control, host: str, trial: Trial
    ) -> Workload:
        keep = stack.enter_async_context
        if trial.test == "tcp":
            async with await anyio.create_tcp_listener(local_host=host) as sockets:
                await control.send(port=sockets.extra(SocketAttribute.local_port))
                socket = await keep(await sockets.listeners[0].accept())  # type: ignore[attr-defined]
            await control.send(remote=None)
            return StreamWorkload(socket, trial)
        if trial.test == "stream":
            listener = await keep(await self.fabric.listen(host, 0))
            await control.send(port=listener.extra(SocketAttribute.local_port))
            stream = await keep(await listener.accept())
            await control.send(remote=None)
            return StreamWorkload(stream, trial)
        acceptor = await keep(await self.fabric.create_acceptor(host, 0, requests.options(trial)))
        await control.send(port=acceptor.extra(SocketAttribute.local_port))
        connection = await (await keep(await acceptor.next_incoming())).accept()
        await keep(connection)
        slots = await requests.register_slots(connection, trial, serving=True)
        workload = await requests.request_workload(connection, trial, slots, None)
        await control.send(remote=slots.remote.to_bytes().hex())
        return workload
