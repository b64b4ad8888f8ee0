"""Which NICs an agent offers to each peer: those that ``rails`` names, or else the default.

With ``"nearest"`` it offers all its devices, and the NIC of the peer's stream as a *spare*. That
one carries arrays only while the others cannot, so what works without them never fails with them.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyio.abc import SocketAttribute

from ... import RdmaStream, choose_provider
from ..._util.interfaces import Host, is_loopback
from ..._util.layout import Buffer
from ..._util.peer_log import logger
from ..._util.typed import variable
from .._protocol.wire import MOST_NICS
from .devices import Device, Devices
from .joining import Route
from .nearness import Nearness
from .nics import SOFT, Nic, RailNames, active_nics, find_nics, nic_at, nic_of, rail_names


async def choose_nics(rails: RailNames, provider: str | None) -> NicChoice:
    names, source = rail_names(rails)
    if names and [name.lower() for name in names] != ["nearest"]:
        return NicChoice(await find_nics(names, source, provider))
    if (await choose_provider(None, provider)).provider == SOFT:
        return NicChoice()
    if (provider or variable("ANYRDMA_PROVIDER").lower()) == "verbs":
        # This setting forbids TCP, so there is no spare.
        return NicChoice((await active_nics())[:MOST_NICS] if names else ())
    try:
        return NicChoice(found=(await active_nics())[: MOST_NICS - 1], is_default=not names)
    except OSError as error:
        return NicChoice(fault=str(error), is_default=not names)


class NicChoice:
    """What one agent has made of its ``rails``.

    :param named: the NICs that every peer is offered, without a spare
    :param found: those of ``"nearest"``
    :param fault: why none was found, although the host has a device
    :param is_default: whether those are only for a peer on another host whose stream is on soft
    """

    def __init__(
        self,
        named: Sequence[Nic] = (),
        *,
        found: Sequence[Nic] = (),
        fault: str = "",
        is_default: bool = True,
    ) -> None:
        self.named = named
        self._found = [nic._replace(is_found=True) for nic in found]
        self._fault = fault
        self._is_default = is_default
        self._nearness = Nearness(self._found)
        self._own_nic: Nic | None = None
        #: Whether peers use what was found, or are likely to.
        self._uses_found = bool(found) and not is_default
        self._has_warned = False

    @property
    def explains_tcp(self) -> bool:
        """Whether a stream over TCP says nothing about the way that arrays will go."""
        return bool(self.named or self._found or self._fault)

    async def note_host(self, host: Host | None, provider: str | None) -> None:
        """Learn the agent's own address, from which to guess what its peers will use."""
        if not self.named:
            self._own_nic = own = await nic_at(host or None, provider)
            if self._found and own.device == SOFT and not is_loopback(own.address or ""):
                self._uses_found = True

    async def nics_for(self, stream: RdmaStream) -> Sequence[Nic]:
        if self.named:
            return self.named
        spare = (await nic_of(stream))._replace(is_spare=True)
        remote = stream.extra(SocketAttribute.remote_address)[0]
        # Within a host, shared memory or TCP is sure to work. Linux gives such a stream the same
        # address at both ends, unless it goes to a secondary one, for which a device serves.
        is_local = remote == spare.address or is_loopback(remote)
        if self._is_default and (is_local or spare.device != SOFT):
            return [spare]
        if self._fault:
            self.warn_of_spare(remote, self._fault)
        self._uses_found = bool(self._found)
        return [*self._found, spare]

    def check_routes(self, peer: str, nics: Sequence[Nic], routes: Sequence[Route]) -> None:
        """Warn if the greeting has left a peer with nothing but TCP, although it had a choice."""
        is_spare = all(route.nic.is_spare and route.nic.device == SOFT for route in routes)
        if is_spare and len(nics) > 1:
            devices = ", ".join(dict.fromkeys(nic.device for nic in self._found))
            self.warn_of_spare(
                peer, f"it offers no device on the same kind of network as {devices}"
            )

    def warn_of_spare(self, peer: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "no RDMA rail reaches the peer at %s, so arrays take the network of the headers "
                "(%s); see `anyrdma doctor`, or set ANYRDMA_PROVIDER=soft if TCP is what you want",
                peer,
                reason,
            )

    async def devices_for(self, devices: Devices, buffer: Buffer) -> list[tuple[Device, bool]]:
        """Return the devices on which to pin a buffer now, each with whether it may refuse.

        Any other device pins it when it first carries some of it.
        """
        own, nics = self._own_nic, self.named
        if self._uses_found:
            # Host memory can be copied or take the spare, so pinning it must not fail a job.
            is_optional, chosen = buffer.view is not None, []
            for nic in self._nearness.nearest(buffer):
                try:
                    chosen.append((await devices.open(nic), is_optional))
                except OSError:
                    if not is_optional:
                        raise
            return chosen
        # With a wildcard for a host, the devices in use are a better guess than the first.
        if own and (own.address or not devices.opened):
            nics = [own]
        for nic in nics:
            await devices.open(nic)
        return [(device, False) for device in devices.opened.values()]
