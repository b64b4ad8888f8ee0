"""Which NICs are nearest to some memory, and which rails to an array's memory at both ends.

Each end gives every rail a *distance* from its own memory, as one byte. The sender's come in the
offer, and the reader adds its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..._util import cuda, topology
from ..._util.bounce import should_pin
from ..._util.layout import Buffer
from .._protocol.offers import Zone
from .nics import SOFT, Nic

#: The distance of a NIC that cannot carry the memory at all, as soft cannot a GPU's.
_UNREACHABLE = 255


class Nearness:
    """The distances of some NICs: an agent's, or one for each of a peer's rails."""

    def __init__(self, nics: Sequence[Nic]) -> None:
        self._nics = nics
        self._locations = [nic.location for nic in nics if nic.device != SOFT]
        self._has_nodes = len({each.node for each in self._locations} - {None}) > 1
        self._even = bytes(len(nics))
        self._by_gpu: dict[int | None, bytes] = {}

    def nearest(self, buffer: Buffer) -> list[Nic]:
        distances = self._distances(buffer)
        least = min(distances)
        return [nic for nic, each in zip(self._nics, distances, strict=True) if each == least]

    def zones(self, buffers: Sequence[Buffer]) -> list[Zone]:
        """Return the distances of a sender's arrays, wherever they differ from the one before."""
        zones: list[Zone] = []
        latest = self._even
        for number, buffer in enumerate(buffers if len(self._nics) > 1 else ()):
            # An array that is short enough to be copied goes with its neighbours.
            is_placed = buffer.size and should_pin(buffer.view, buffer.size)
            if is_placed and (distances := self._distances(buffer)) != latest:
                zones.append((number, latest := distances))
        return zones

    def tiers(self, buffer: Buffer, theirs: bytes, spare: int | None) -> list[list[int]]:
        """Return the numbers of the rails in groups that are equally near, the nearest first."""
        tiers: dict[tuple[bool, int], list[int]] = {}
        both = zip(self._distances(buffer), theirs or self._even, strict=False)
        for number, distances in enumerate(both):
            if _UNREACHABLE not in distances:
                tiers.setdefault((number == spare, sum(distances)), []).append(number)
        # If no rail can carry it, trying one gives the error that says why.
        return [tiers[rank] for rank in sorted(tiers)] or [[0]]

    def _distances(self, buffer: Buffer) -> bytes:
        if buffer.view is None:
            return self._from_gpu(buffer.address)
        if not self._has_nodes:
            return self._even
        # The first page may be shared with other data, and so lie on another node.
        node = topology.node_of(buffer.address + buffer.size // 2)
        return bytes(topology.distances_from_node(node, [nic.location for nic in self._nics]))

    def _from_gpu(self, address: int) -> bytes:
        gpu, location = None, topology.Location()
        # It is left to registration to say what is wrong with the driver.
        with suppress(OSError):
            if (gpu := cuda.driver().gpu_of(address)) not in self._by_gpu:
                location = topology.locate_gpu(cuda.driver().bus_id_of(gpu))
        if gpu not in self._by_gpu:
            distances = iter(topology.distances_from_gpu(location, self._locations))
            self._by_gpu[gpu] = bytes(
                _UNREACHABLE if nic.device == SOFT else next(distances) for nic in self._nics
            )
        return self._by_gpu[gpu]
