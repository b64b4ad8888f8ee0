"""These need vLLM, which may run only where it cannot reach a network: ``nox -s vllm``."""

import os
import sys
from pathlib import Path

import pytest
from only_loopback import has_only_loopback

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TEST_START_METHOD": "fork",
}

if not has_only_loopback():
    raise pytest.UsageError("run vLLM's tests with `nox -s vllm`, or under tests/only_loopback.py")
# vLLM reads some of these as it is imported.
os.environ.update(ENVIRONMENT)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --everything")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--everything"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
    for item in items:
        if item.path.parent == HERE:
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session", autouse=True)
def _cpu_kernels(tmp_path_factory, _own_secret):
    """Have every process that runs vLLM find cpu_kernels.py as an installed plug-in."""
    folder = tmp_path_factory.mktemp("plugin")
    (info := folder / "cpu_kernels-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cpu_kernels\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu = cpu_kernels:install\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{HERE}", prepend=os.pathsep)
        patch.setenv("VLLM_CACHE_ROOT", str(folder / "cache"))
        yield
