"""Runs one suite on every target and event loop. See docs/lab.md."""

import gc
import os
import secrets
import signal
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest
from strict_double import PROFILES, Adapter, adapter_for, installed, running
from targets import IN_LAB, Target, device_target, lab_targets, soft_target, strict_target

import anyrdma

FORM = "compiled" if anyrdma.COMPILED else "uncompiled"
TARGETS = pytest.StashKey[list[Target]]()
UVLOOP = ("asyncio", {"use_uvloop": True})
#: The suites that also run under each profile of the strict double.
PROFILED = [Path(__file__).parent / name for name in ("core", "stream", "trio_adapter")]
#: The suites that run both on rails alone and with the default shortcuts. See ``carrier``.
CARRIED = [Path(__file__).parent / name for name in ("transfer", "group", "weights")]
#: The suites that depend most on the device, and so have both of the lab's even with --alternate.
NEAR_THE_DEVICE = ["core", "faults", "links", "lowlevel", "memory", "stream", "verbs"]
PROFILE_TARGETS = [strict_target(profile) for profile in PROFILES]
#: These run only when they are named, as `nox -s ray` and `nox -s vllm` do.
collect_ignore = ["ray_plugin", "vllm_plugin"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--rdma-address",
        action="append",
        default=[],
        metavar="ADDR",
        help="run on the RDMA device that has this local address instead (repeatable)",
    )
    parser.addoption(
        "--form",
        choices=["compiled", "uncompiled"],
        help="refuse to run unless anyrdma is in this form",
    )
    parser.addoption(
        "--everything",
        action="store_true",
        help="run every case under every profile and on every event loop, instead of a slice",
    )
    parser.addoption(
        "--alternate",
        action="store_true",
        help="in the lab, run each case of the upper layers on just one of the two devices",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "carrier(*names): runs with these, and is not dealt")
    config.addinivalue_line("markers", "sweep: runs under profiles only with --everything")
    config.addinivalue_line("markers", "lengthy: takes so long in the lab that CI leaves it out")
    if config.getoption("--form") not in (None, FORM):
        raise pytest.UsageError(f"the anyrdma at {anyrdma.__file__} is {FORM}")
    # A shell's background job ignores SIGINT, and would pass that on to the programs under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if addresses := config.getoption("--rdma-address"):
            config.stash[TARGETS] = [device_target(address) for address in addresses]
        else:
            config.stash[TARGETS] = lab_targets() if IN_LAB else [soft_target(), strict_target()]
    except (LookupError, OSError, ValueError) as error:
        raise pytest.UsageError(str(error)) from error


def pytest_report_header(config: pytest.Config) -> str:
    targets = ", ".join(f"{target.name} at {target.host}" for target in config.stash[TARGETS])
    return f"anyrdma: {FORM}; targets: {targets}"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "target" in metafunc.fixturenames:
        targets = metafunc.config.stash[TARGETS]
        if "strict" in metafunc.fixturenames:
            targets = [strict_target()]
        on_double = any(target.name == "strict" for target in metafunc.config.stash[TARGETS])
        if on_double and metafunc.definition.path.parent in PROFILED:
            targets = [*targets, *PROFILE_TARGETS]
        metafunc.parametrize("target", targets, ids=[t.id for t in targets], indirect=True)
    if metafunc.definition.path.parent in CARRIED:
        only = metafunc.definition.get_closest_marker("carrier")
        carriers = only.args if only else ["rails"] if IN_LAB else ["rails", "shortcuts"]
        metafunc.parametrize("carrier", carriers, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """Hide the suite's own million objects from the collector, which many tests run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    possible = list(filter(_belongs_here, items))
    kept = set(possible)
    if not config.getoption("--everything"):
        kept -= _outside_the_slice(possible) | _left_to_the_other_carrier(possible)
        if IN_LAB:
            kept -= _left_to_the_other_device(possible)
        else:
            kept -= _left_to_the_other_loop([item for item in possible if item in kept])
    if IN_LAB and config.getoption("--alternate"):
        kept -= _left_by_alternating([item for item in possible if item in kept])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def _outside_the_slice(items: list[pytest.Item]) -> set[pytest.Item]:
    """Keep one case of each test on uvloop, and one under each of two profiles."""
    cases = defaultdict(list)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        target = parameters.get("target")
        if isinstance(target, Target) and target.profile is not None:
            cases[item.path, item.originalname, target.profile].append(item)
        elif parameters.get("anyio_backend") == UVLOOP:
            cases[item.path, item.originalname, "uvloop"].append(item)
    left = set()
    for (_, name, variant), group in cases.items():
        # The name picks the profiles and the case, so each profile gets its share of the tests.
        case, first = divmod(zlib.crc32(name.encode()), len(PROFILES))
        profiles = (list(PROFILES) * 2)[first : first + 2]
        if variant == "uvloop":
            del group[case % len(group)]
        elif variant in profiles and not group[0].get_closest_marker("sweep"):
            # Half of a test's cases are on each event loop, so the second profile gets the other.
            del group[(case + profiles.index(variant) * len(group) // 2) % len(group)]
        left.update(group)
    return left


def _loop_twins(items: list[pytest.Item]) -> dict[tuple[Path, str], list[pytest.Item]]:
    """Pair the cases on a target that differ only in running on asyncio or on trio."""
    cases = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and {"target", "anyio_backend"} <= item.callspec.params.keys():
            cases[item.path, item.name.replace("asyncio", "").replace("trio", "")].append(item)
    return {case: twins for case, twins in cases.items() if len(twins) == 2}


def _left_to_the_other_device(items: list[pytest.Item]) -> set[pytest.Item]:
    """Run each case on asyncio on one of the lab's devices, and on trio on the other."""
    # The name shifts the deal, so that neither device always gets the same event loop.
    return {
        twins[(len(twins[0].originalname) + twins[0].callspec.params["target"].is_iwarp) % 2]
        for twins in _loop_twins(items).values()
    }


def _left_by_alternating(items: list[pytest.Item]) -> set[pytest.Item]:
    """Let the lab's devices take turns at the cases that both would run."""
    tests = defaultdict(lambda: ([], []))
    for item in items:
        if item.path.parent.name in NEAR_THE_DEVICE or item.get_closest_marker("lab"):
            continue
        tests[item.path, item.originalname][item.callspec.params["target"].is_iwarp].append(item)
    return {
        twins[(len(name) + number) % 2]
        for (_, name), (on_rxe, on_siw) in tests.items()
        if len(on_rxe) == len(on_siw)
        for number, twins in enumerate(zip(on_rxe, on_siw, strict=True))
    }


def _left_to_the_other_loop(items: list[pytest.Item]) -> set[pytest.Item]:
    """Run each case on the strict double on one event loop, where ``soft`` has it on both."""
    return {
        twins[zlib.crc32(name.encode()) % 2]
        for (_, name), twins in _loop_twins(items).items()
        if twins[0].callspec.params["target"].id == "strict"
        and "strict" not in twins[0].fixturenames
    }


def _left_to_the_other_carrier(items: list[pytest.Item]) -> set[pytest.Item]:
    """Run each case with one carrier, so that having two does not double the suite's time."""
    return {item for item in items if "carrier" in item.fixturenames and not _is_dealt(item)}


def _is_dealt(item: pytest.Item) -> bool:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    marker = item.get_closest_marker("carrier")
    if "carrier" not in parameters or (marker and len(marker.args) == 1):
        return True
    is_on_rails, backend = parameters["carrier"] == "rails", parameters.get("anyio_backend")
    if IN_LAB or getattr(parameters.get("target"), "provider", None) == "verbs":
        return is_on_rails
    if marker or backend == UVLOOP:
        return True
    if backend is not None:
        return (len(item.originalname) + is_on_rails + (backend == "trio")) % 2 == 0
    if "target" in parameters and "needs_second_process" not in item.fixturenames:
        # The strict double has the same case on rails.
        return not is_on_rails
    return zlib.crc32(item.originalname.encode()) % 2 == is_on_rails


def _belongs_here(item: pytest.Item) -> bool:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    target = parameters.get("target")
    on_device = IN_LAB or (isinstance(target, Target) and target.provider == "verbs")
    if on_device and parameters.get("anyio_backend") == UVLOOP:
        return False
    if item.get_closest_marker("lab"):
        return IN_LAB
    if IN_LAB:
        # The lab is slow, and a test without a target would learn nothing new there.
        on_its_devices = target in item.config.stash[TARGETS]
        return on_its_devices and not item.get_closest_marker("host")
    return True


@pytest.fixture(scope="session", autouse=True)
def _own_secret(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keep the tests, and the programs that they start, away from the user's own secret."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYRDMA_SECRET", secrets.token_hex())
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(autouse=True)
def carrier(request: pytest.FixtureRequest) -> Iterator[str]:
    """With "rails", even a short array between two agents on one host goes by READs."""
    name = getattr(request, "param", "shortcuts")
    with pytest.MonkeyPatch.context() as patch:
        if name == "rails":
            patch.setenv("ANYRDMA_SHARED_MEMORY", "0")
            patch.setattr("anyrdma.transfer._loans.lending.LONGEST_INLINE", -1)
        yield name


@pytest.fixture
def target(request: pytest.FixtureRequest) -> Iterator[Target]:
    if request.param.name == "strict":
        with installed(adapter_for(request.param.profile)):
            yield request.param
    else:
        yield request.param


@pytest.fixture
def strict(target: Target) -> Adapter:
    """The running double. A test that takes this has no other target."""
    return running()


@pytest.fixture
def needs_second_process(target: Target) -> None:
    if not target.spans_processes:
        pytest.skip("the target cannot be reached from a second process")


@pytest.fixture
def needs_waiting_sends(target: Target) -> None:
    if target.is_iwarp:
        pytest.skip("on kernel iWARP a SEND cannot wait for its receive")
    if adapter := running():
        adapter.allows_rnr = True


@pytest.fixture
def needs_mock_clock(target: Target) -> None:
    if target.is_iwarp:
        pytest.skip("a mock clock would jump while iWARP connects in a thread")


@pytest.fixture(
    params=["asyncio", "trio", *([] if IN_LAB else [pytest.param(UVLOOP, id="uvloop")])]
)
def anyio_backend(request: pytest.FixtureRequest) -> object:
    return request.param


@pytest.fixture
def no_launcher(monkeypatch: pytest.MonkeyPatch) -> None:
    """Hide whatever launched the tests themselves."""
    prefixes = "RANK WORLD_SIZE LOCAL_ MASTER_ GLOO_ TORCHELASTIC_ OMPI_ PMI MPI_ SLURM_"
    for name in list(os.environ):
        if name.startswith((*prefixes.split(), "ANYRDMA_GROUP_PORT", "ANYRDMA_JOB_ID")):
            monkeypatch.delenv(name)
