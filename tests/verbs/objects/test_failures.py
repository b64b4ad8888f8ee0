"""Errors name the call, the cause and the remedy."""

import errno
import resource

import pytest

from anyrdma._model.errors import UnsupportedError
from anyrdma._verbs import discovery
from anyrdma._verbs.objects import failures, library
from anyrdma._verbs.provider import VerbsProvider


def test_a_missing_library_is_named_with_its_package(monkeypatch):
    monkeypatch.setattr(library, "VERBS_LIBRARY", "libibverbs-absent.so.1")
    library.load.cache_clear()
    with pytest.raises(UnsupportedError, match=r"libibverbs-absent\.so\.1.*install rdma-core"):
        VerbsProvider()


@pytest.mark.parametrize(
    ("devices", "nodes", "name", "code", "text"),
    [
        ([], [], None, errno.ENODEV, "no RDMA device"),
        (["rxe0"], [], "rxe9", errno.ENODEV, "'rxe9'; try rxe0"),
        (["rxe0"], ["uverbs0"], None, errno.ENOENT, "modprobe"),
        (["rxe0"], ["rdma_cm"], None, errno.ENOENT, "modprobe"),
        (["rxe0"], ["rdma_cm", "uverbs0"], None, errno.ENODEV, "rxe0.*ibverbs-providers"),
    ],
)
def test_the_reason_for_having_no_device_is_worked_out(
    tmp_path, monkeypatch, devices, nodes, name, code, text
):
    for node in nodes:
        (tmp_path / node).touch()
    monkeypatch.setattr(failures, "DEVICE_NODES", tmp_path)
    monkeypatch.setattr(discovery, "device_names", lambda: devices)
    with pytest.raises(UnsupportedError, match=f"the_call: .*{text}") as caught:
        raise failures.no_device("the_call", errno.ENODEV, name)
    assert caught.value.errno == code


def test_the_locked_memory_limit_is_blamed_only_if_there_is_one(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    error = failures.pinning_failed("ibv_reg_mr", errno.ENOMEM)
    assert error.errno == errno.ENOMEM
    assert "(RLIMIT_MEMLOCK) is 64 KiB" in str(error)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert "RLIMIT_MEMLOCK" not in str(failures.pinning_failed("ibv_reg_mr", errno.ENOMEM))
