"""The host's cases: what is compared with what, and the target for the ratio."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import host_grpc as rpc
import host_workloads as work
from host_asyncio import AsyncioRoundTrip
from host_dask import DaskComm
from host_group import MovingPages
from host_holding import Holding
from host_isolation import Isolated
from host_sharing import BlockingRead, SharedBuffers, ShortTransfers
from host_transfer import Anyrdma, Layout, Mooncake, Nixl
from host_trial import Fastest, Side, Trial
from host_waking import SleepingReader
from host_weights import HALF_OF_THE_BYTES, Given, OneCopy, Planning, Sync
from host_workloads import MIB, PAGE

BACKENDS = ("asyncio", "trio")
TCP = "anyio TCP"


@dataclass(frozen=True)
class Case:
    #: A name and a unit for each figure that the trials return.
    figures: dict[str, str]
    ours: Side
    peer: Side
    peer_name: str = TCP
    target: float | None = None
    better: Literal["lower", "higher"] = "lower"
    backends: tuple[str, ...] = BACKENDS
    #: False if the figures do not vary, so that one round is enough.
    timed: bool = True


def beside_tcp(
    figures: dict[str, str], trial: Trial, better: Literal["lower", "higher"] = "lower"
) -> Case:
    return Case(figures, trial, replace(trial, transport="tcp"), better=better)


def busy(count: int) -> Trial:
    return Trial(work.echo, partial(work.busy, count=count))


def requests(count: int) -> Trial:
    return Trial(partial(work.lend, size=8 * count), partial(work.requests, count=count))


def pages(count: int) -> Trial:
    return Trial(partial(work.lend, size=PAGE * count), partial(work.pages, count=count))


def one_sided(name: str, read: bool) -> Case:
    ours = Trial(partial(work.lend, size=MIB), partial(work.one_sided, read=read))
    return Case({name: "GB/s"}, ours, replace(BULK, transport="tcp"), TCP, 0.8, "higher")


def footprint(count: int) -> Case:
    units = {"resident memory": "KiB", "registered memory": "KiB", "descriptors": "fds"}
    figures = {f"{name} per stream at {count:,}": unit for name, unit in units.items()}
    trial = Trial(work.echo, partial(work.footprint, count=count))
    return replace(beside_tcp(figures, trial), timed=False)


def grpc_cases(key: str, figures: dict[str, str], workload: rpc.Workload) -> dict[str, Case]:
    ours = rpc.Anyrdma(workload)
    return {
        f"{key}-grpclib": Case(figures, ours, rpc.Grpclib(workload), "grpclib", 1.0, "higher"),
        f"{key}-grpcio": Case(figures, ours, rpc.Grpcio(workload), "grpc.aio", None, "higher"),
    }


def asyncio_case(name: str, ours: AsyncioRoundTrip, target: float | None = None) -> Case:
    figures = {name: "µs", f"{name}, client": "CPU µs"}
    peer = replace(ours, transport="tcp")
    return Case(figures, ours, peer, "asyncio TCP", target, backends=("asyncio",))


def dask_case(name: str, size: int) -> Case:
    figures = {name: "GB/s" if size else "µs"}
    sides = DaskComm("rdma", size), DaskComm("tcp", size)
    return Case(figures, *sides, "tcp://", None, "higher" if size else "lower", ("asyncio",))


def broadcast_case(count: int) -> Case:
    layout = Layout(64, count, 2 * count)
    sides = MovingPages(layout, by_broadcast=True), MovingPages(layout, by_broadcast=False)
    return Case({f"a broadcast of {count:,} pages": "CPU ms"}, *sides, "a transfer", target=2.0)


def holding_case(name: str, ours: Holding) -> Case:
    return Case({f"register and send, {name}": "CPU µs"}, ours, Holding(), "nothing held", 1.2)


def transfer_cases(
    key: str, name: str, layout: Layout, target: float, shared_target: float
) -> dict[str, Case]:
    def beside(
        peer_name: str, *peers: Side, target: float | None = None, shared: bool = False
    ) -> Case:
        ours, peer = Isolated(Anyrdma(layout, shared)), Isolated(Fastest(peers))
        return Case({name: "ms"}, ours, peer, peer_name, target)

    def nixl(tcp: bool) -> list[Side]:
        return [Nixl(layout, tcp, progress_thread) for progress_thread in (True, False)]

    return {
        key: beside("NIXL, Mooncake", *nixl(tcp=True), Mooncake(layout), target=target),
        f"{key}-nixl": beside("NIXL on TCP", *nixl(tcp=True)),
        f"{key}-mooncake": beside("Mooncake on TCP", Mooncake(layout)),
        f"{key}-shared": beside(
            "NIXL's default", *nixl(tcp=False), target=shared_target, shared=True
        ),
    }


ROUND_TRIP = Trial(work.echo, work.round_trip)
BULK = Trial(work.sink, work.bulk)

CASES = {
    "round-trip": replace(beside_tcp({"64 B round trip": "µs"}, ROUND_TRIP), target=1.0),
    "bulk": replace(beside_tcp({"bulk in 1 MiB sends": "GB/s"}, BULK, "higher"), target=0.8),
    "write": one_sided("pipelined 1 MiB WRITEs", read=False),
    "read": one_sided("pipelined 1 MiB READs", read=True),
    "idle": Case(
        {"round trip beside 1,000 idle streams": "µs"},
        Trial(work.echo, partial(work.round_trip, idle=1000)),
        ROUND_TRIP,
        "no idle streams",
        target=1.2,
    ),
    "wake": Case(
        {"waking a reader beside 2,000 idle pairs": "CPU µs"},
        SleepingReader(idle_pairs=2000),
        SleepingReader(idle_pairs=0),
        "no idle pairs",
        target=1.3,
    ),
    "busy": beside_tcp({"64 busy streams": "µs/trip"}, busy(64)),
    "one-core": replace(
        beside_tcp({"round trip on one core": "µs"}, replace(ROUND_TRIP, one_core=True)), target=1.0
    ),
    "connect": replace(
        beside_tcp(
            {"connect, echo and close": "per s"}, Trial(work.echo, work.connections), "higher"
        ),
        target=0.6,
    ),
    "memory-100": footprint(100),
    "memory-1000": footprint(1000),
    # Ten times the work beside the usual amount. A ratio of 1 means that cost grows linearly.
    "scale-size": Case(
        {"bulk in 10 MiB sends": "GB/s"},
        Trial(work.sink, partial(work.bulk, size=10 * MIB)),
        BULK,
        "1 MiB sends",
        better="higher",
    ),
    "scale-streams": Case({"640 busy streams": "µs/trip"}, busy(640), busy(64), "64 streams"),
    "scale-requests": Case(
        {"10,240 WRITEs in one execute": "µs/WRITE"},
        requests(10240),
        requests(1024),
        "1,024 WRITEs",
    ),
    "scale-pages": Case(
        {"40,960 pages in one write_batch": "µs/page"}, pages(40960), pages(4096), "4,096 pages"
    ),
    "scale-pins": holding_case("1,000 regions", Holding(registrations=1000)),
    "scale-many-pins": holding_case("50,000 regions", Holding(registrations=50_000)),
    "scale-offers": holding_case("5,000 unread offers", Holding(offers=5000)),
    "scale-peers": holding_case("300 idle peers", Holding(peers=300)),
    "asyncio": asyncio_case("asyncio streams, round trip", AsyncioRoundTrip("soft"), 1.2),
    "asyncio-protocol": asyncio_case(
        "asyncio protocol, round trip", AsyncioRoundTrip("soft", "protocol")
    ),
    "asyncio-one-core": asyncio_case(
        "asyncio streams, one core", AsyncioRoundTrip("soft", one_core=True)
    ),
    **grpc_cases("unary", {"gRPC, one 64 B call at a time": "per s"}, rpc.unary),
    **grpc_cases("unary-32", {"gRPC, 32 calls at a time": "per s"}, partial(rpc.unary, tasks=32)),
    **grpc_cases("streaming", {"gRPC, a stream of 1 MiB messages": "GB/s"}, rpc.streaming),
    "dask-64m": replace(dask_case("Dask, 64 MiB frames", 64 * MIB), target=0.8),
    "dask-1m": dask_case("Dask, 1 MiB frames", MIB),
    "dask-small": dask_case("Dask, a small request and its reply", 0),
    **transfer_cases("transfer", "a transfer of 8 MiB", Layout(8 * MIB), 0.6, 1.5),
    **transfer_cases(
        "pages", "a transfer of 1,024 scattered pages", Layout(PAGE, 1024, 4096), 1.0, 0.5
    ),
    "short": Case(
        {"a transfer of 4 KiB, both ends": "CPU µs"},
        ShortTransfers(),
        ShortTransfers(on_stream=True),
        "a round trip",
    ),
    "busy-thread": Case(
        {"a blocking read of 64 MiB, beside a busy thread": "ms"},
        BlockingRead(is_busy=True),
        BlockingRead(is_busy=False),
        "an idle one",
        target=3.0,
        backends=("asyncio",),
    ),
    "shared-buffers": Case(
        {"shared by a busy peer, of 200": "KiB", "shared by a quiet peer, of 200": "KiB"},
        SharedBuffers(200),
        Given(16 << 10, 256),
        "the limit",
        target=1.0,
        backends=("asyncio",),
        timed=False,
    ),
    "broadcast-pages": broadcast_case(320_000),
    "broadcast-million": broadcast_case(1_000_000),
    "weights": Case(
        {"publishing and pulling 269 MB of weights": "ms"},
        Sync("time"),
        OneCopy(),
        "one copy",
        target=3.0,
    ),
    "weights-bytes": Case(
        {"moved for half of the columns": "MB"},
        Isolated(Sync("bytes", trainers=16, replicas=2)),
        Given(HALF_OF_THE_BYTES / 1e6),
        "those kept",
        target=1.05,
        timed=False,
    ),
    "weights-memory": Case(
        {"memory for a pull that casts": "MiB"},
        Sync("memory", trainers=16, replicas=2, dtype="float32"),
        Given(64),
        "the limit",
        target=1.0,
        timed=False,
    ),
    "weights-plan": Case(
        {"planning 1,000 tensors from 64 sources": "CPU ms"},
        Planning(1000),
        Given(100),
        "the limit",
        target=1.0,
        backends=("asyncio",),
    ),
    "weights-scale": Case(
        {"planning 10,000 tensors": "CPU ms"},
        Planning(10_000),
        Planning(1000),
        "1,000 tensors",
        target=12.0,
        backends=("asyncio",),
    ),
}
