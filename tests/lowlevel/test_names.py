"""The public names are a promise, so a change to them must be deliberate."""

import subprocess
import sys
from types import FunctionType

from anyrdma import lowlevel

PUBLIC = """
    AddressHandle AsyncCompletionQueue AsyncEvent AsyncEventChannel AsyncEventType CmChannel CmEvent
    CmEventType CmId Completion CompletionChannel CompletionFlags CompletionQueue Context
    Destination MemoryRegion MemoryWindow Opcode ProtectionDomain QueuePair QueuePairAttributes
    QueuePairState QueuePairType SendBatch SharedReceiveQueue Span
"""


def test_the_public_names_are_these():
    assert sorted(lowlevel.__all__) == sorted(PUBLIC.split())
    assert sorted(name for name in vars(lowlevel) if name[0] != "_") == sorted(lowlevel.__all__)


def test_every_class_method_and_property_is_documented():
    classes = {name: getattr(lowlevel, name) for name in lowlevel.__all__}
    members = {
        f"{name}.{member}": value
        for name, cls in classes.items()
        for base in cls.__mro__
        if base.__module__.startswith("anyrdma")
        for member, value in vars(base).items()
        if member[0] != "_" and isinstance(value, FunctionType | classmethod | property)
    }
    assert "QueuePair.post_send" in members
    assert [name for name, value in (classes | members).items() if not value.__doc__] == []


def test_it_is_imported_on_request_and_loads_no_library():
    program = (
        "import sys, anyrdma; print('anyrdma.lowlevel' in sys.modules); "
        "import anyrdma.lowlevel; print('cffi' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\nFalse\n"
