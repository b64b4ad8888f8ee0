"""The public names are a promise, so a change to them must be deliberate."""

import subprocess
import sys

import anyrdma

PUBLIC = """
    Acceptor Access Batch Capability Connection ConnectionRejectedError Domain Fabric GatherElement
    IncomingConnection MemoryRegion Message Options OutgoingConnection PendingWork RdmaAttribute
    RdmaError RdmaListener RdmaStream ReadWorkRequest ReceiveWorkRequest RemoteMemoryRegion
    ScatterElement SendWorkRequest UnsupportedError WorkCompletion WorkError WorkRequest WorkStatus
    WriteWorkRequest connect listen open_fabric
    CompareSwapWorkRequest DeviceInfo DeviceLimits Endpoint FetchAddWorkRequest GidEntry GidType
    LinkLayer PortInfo PortState PreparedConnection ProviderChoice Transport choose_provider devices
    exchange_endpoints ConnectionStatistics StreamStatistics
"""


def test_the_public_names_are_these():
    assert sorted(anyrdma.__all__) == sorted(PUBLIC.split())
    assert sorted(anyrdma.testing.__all__) == ["connection_pair", "stream_pair"]


def test_every_public_name_is_documented():
    assert [name for name in anyrdma.__all__ if not getattr(anyrdma, name).__doc__] == []


def test_importing_loads_neither_a_provider_nor_an_event_loop():
    heavy = ["cffi", "trio", "numpy", "anyrdma._soft", "anyrdma._verbs.provider"]
    program = f"import anyrdma, sys; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
