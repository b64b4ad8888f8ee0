"""One Ray cluster for all of these tests. ``nox -s ray`` runs them."""

import tempfile
from pathlib import Path

import pytest
from only_loopback import has_only_loopback

if not has_only_loopback():
    raise pytest.UsageError("Ray contacts outside addresses: run pytest by tests/only_loopback.py")


@pytest.fixture(scope="session")
def cluster(_own_secret):
    """Yield the cluster's home folder. No secret is set up, as on a cluster that is new."""
    import ray

    # The paths of Ray's sockets would be too long under pytest's own folder.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.delenv("ANYRDMA_SECRET")
        patch.delenv("XDG_CONFIG_HOME")
        patch.setenv("HOME", home)
        patch.setenv("ANYRDMA_PROVIDER", "soft")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_raylet_start_wait_time_s", "120")
        ray.init(
            "local",
            num_cpus=1,
            object_store_memory=100 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        )
        try:
            yield Path(home)
        finally:
            ray.shutdown()
