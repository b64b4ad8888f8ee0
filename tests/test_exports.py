"""The public names are a promise, so a change to them must be deliberate."""

import importlib
import subprocess
import sys

import pytest

import anyrdma

PUBLIC = """
    Acceptor Access Batch Capability Connection ConnectionRejectedError Domain Fabric GatherElement
    IncomingConnection MemoryRegion Message Options OutgoingConnection PendingWork RdmaAttribute
    RdmaError RdmaListener RdmaStream ReadWorkRequest ReceiveWorkRequest RemoteMemoryRegion
    ScatterElement SendWorkRequest UnsupportedError WorkCompletion WorkError WorkRequest WorkStatus
    WriteWorkRequest connect listen open_fabric
    CompareSwapWorkRequest DeviceInfo DeviceLimits Endpoint FetchAddWorkRequest GidEntry GidType
    LinkLayer PortInfo PortState PreparedConnection ProviderChoice Transport choose_provider devices
    exchange_endpoints ConnectionStatistics StreamStatistics COMPILED
"""
ADAPTERS = {
    "asyncio": """EventLoop Server StartedFabric create_connection create_server new_event_loop
        open_connection start_fabric start_server""",
    "dask": "Backend",
    "group": "Group GroupError open_group",
    "grpc": "Channel Server open_channel",
    "http": "Transport",
    "ray": "",
    "weights": """BlockingPublisher BlockingSubscriber Publisher Shard Subscriber open_publisher
        open_blocking_publisher open_blocking_subscriber open_subscriber""",
    "trio": "Listener Stream connect listen serve",
    "testing": "connection_pair stream_pair",
    "transfer": """Agent BlockingAgent BlockingOffer BlockingPeer BlockingPinned DeclinedError Offer
        Pages Peer Pinned Spec WithdrawnError open_agent open_blocking_agent AgentStatistics
        BlockingPublication Future PeerStatistics Publication PublicationStatistics RailStatistics
        RemoteError TransferStatistics""",
}


def test_the_public_names_are_these():
    assert sorted(anyrdma.__all__) == sorted(PUBLIC.split())


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapters_public_names_are_these(name):
    if name == "ray":
        pytest.importorskip("ray", reason="needs Ray")
    module = importlib.import_module(f"anyrdma.{name}")
    assert sorted(module.__all__) == sorted(ADAPTERS[name].split())


def test_every_public_name_is_documented():
    assert [name for name in anyrdma.__all__ if not getattr(anyrdma, name).__doc__] == []


def test_importing_loads_neither_a_provider_nor_an_event_loop():
    heavy = ["cffi", "trio", "numpy", "anyrdma._soft", "anyrdma._verbs.provider"]
    program = f"import anyrdma, sys; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
