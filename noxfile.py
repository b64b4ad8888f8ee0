"""The project's checks. See CONTRIBUTING.md."""

import fcntl
import hashlib
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
DEPENDENCIES = PROJECT["project"]["dependencies"]
# These are too large for any session but their own.
EXTRAS = [
    requirement
    for name, extra in PROJECT["project"]["optional-dependencies"].items()
    for requirement in extra
    if name not in ("ray", "torch", "vllm")
]
THIS_PYTHON = sysconfig.get_python_version()
SUPPORTED = nox.project.python_versions(PROJECT)
PYTHONS = sorted({*SUPPORTED, "3.15", THIS_PYTHON})
PLAIN = ["lint", "types", "docs", "package", "uncompiled", f"tests-{THIS_PYTHON}"]
TWO_WORKERS = ["--numprocesses=2", "--dist=worksteal"]

nox.options.sessions = PLAIN
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.download_python = "never"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = False
# So that the Python which runs nox is always found, and its tests are never skipped.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
# The first could hide the anyrdma that a session installs. With the second, each of the hundreds
# of processes that tests start would compile all that it imports.
for variable in "PYTHONPATH", "PYTHONDONTWRITEBYTECODE":
    os.environ.pop(variable, None)


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def python_of(session: nox.Session) -> str:
    return str(Path(session.bin, "python").absolute())


def build(session: nox.Session, **env: str) -> Path:
    """Return a folder with the sdist and the wheel made from it, built anew only after a change."""
    package = (path for path in Path("src/anyrdma").rglob("*.*") if path.suffix != ".pyc")
    files = [*map(Path, ["LICENSE", "README.md", "pyproject.toml", "setup.py"]), *sorted(package)]
    sources = {path: path.read_bytes() for path in files}
    settings = [(os.environ | env).get(name) for name in ("ANYRDMA_COMPILE", "CC", "CFLAGS")]
    builds = (
        session.cache_dir.absolute() / "builds" / digest(session.python or THIS_PYTHON, settings)
    )
    folder = builds / digest(sources)
    builds.parent.mkdir(exist_ok=True)
    # Sessions that run side by side wait for one build.
    with builds.with_suffix(".lock").open("w") as lock, tempfile.TemporaryDirectory() as copy:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.whl")):
            shutil.rmtree(builds, ignore_errors=True)
            # setuptools writes beside the source, where it would meet other sessions' installs.
            for path, content in sources.items():
                Path(copy, path).parent.mkdir(parents=True, exist_ok=True)
                Path(copy, path).write_bytes(content)
            session.install(*group("build"))
            command = ["python", "-m", "build", "--installer=uv", "--outdir", str(folder), copy]
            session.run_install(*command, env=env, silent=True)
    return folder


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def install_wheel(session: nox.Session, **env: str) -> None:
    for wheel in build(session, **env).glob("*.whl"):
        # The version stays the same when the source changes.
        session.install("--force-reinstall", "--no-deps", str(wheel))


def install_compiled(session: nox.Session, *requirements: str) -> None:
    session.install("--no-compile", *DEPENDENCIES, *requirements)
    install_wheel(session)
    check = "import anyrdma; assert anyrdma.COMPILED, 'this session needs a C compiler'"
    session.run("python", "-c", check, log=False)


def install_uncompiled(session: nox.Session, *requirements: str) -> None:
    """setup.py compiles nothing for an editable install."""
    session.install("--no-compile", "--editable", ".", *requirements)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the layers."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "src"})


@nox.session
def types(session: nox.Session) -> None:
    """Type-check the package, the examples and the scripts."""
    install_uncompiled(session, *EXTRAS, *group("types"))
    session.run("mypy")
    session.run("mypy", "examples", "tests/soak", "noxfile.py")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/docs."""
    install_uncompiled(session, *EXTRAS, *group("docs"))
    session.run("sphinx-build", "-EqW", "--keep-going", "-b", "html", "docs", "build/docs")


@nox.session
def package(session: nox.Session) -> None:
    """Install in each way that a user would, with and without a compiler, and use the result."""
    session.install(*group("package"))
    built = build(session)
    (wheel,), (sdist,) = built.glob("*.whl"), built.glob("*.tar.gz")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.unpack_archive(sdist, folder)
        repository = folder / sdist.name.removesuffix(".tar.gz")
        git = ["git", "-C", str(repository), "-c", "user.name=nox", "-c", "user.email="]
        for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Check"]:
            session.run(*git, *step, external=True, silent=True)
        url = f"git+{repository.as_uri()}"

        ways = [
            (str(sdist), {"CC": "false"}, "uncompiled"),
            (url, {"CC": "false"}, "uncompiled"),
            (url, {"CFLAGS": "-O0"}, "compiled"),  # Without optimization, only to save time.
            (str(wheel), {"CC": "false"}, "compiled"),
        ]
        for index, (source, env, form) in enumerate(ways):
            session.run("python", "-m", "venv", "--without-pip", folder / str(index))
            python = str(folder / str(index) / "bin/python")
            pip = ["python", "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
            session.run(*pip, source, env=env)
            try_out(session, python, form)

        shutil.copy("tests/package/typed_program.py", folder)
        with session.chdir(folder):
            session.run(*pip, f"{wheel}[grpc,http]", "types-grpcio")
            session.run(python, "-IW", "error", "typed_program.py", external=True)
            session.run("mypy", "--strict", "--python-executable", python, "typed_program.py")
            session.run("pyright", "--pythonpath", python, "typed_program.py")


@nox.session(python=SUPPORTED, reuse_venv=False)
def wheels(session: nox.Session) -> None:
    """Build a wheel into dist/ for each supported Python that is present, and try it out."""
    install_compiled(session)
    try_out(session, python_of(session), "compiled")
    shutil.copytree(build(session), "dist", dirs_exist_ok=True)


def try_out(session: nox.Session, python: str, form: str) -> None:
    """Use an install that has no extras. With -I, Python imports nothing from the checkout."""
    session.run(python, "-IW", "error", "tests/package/bare_install.py", form, external=True)
    session.run(python, "-IW", "error", "examples/echo.py", external=True)


@nox.session(python=PYTHONS)
def tests(session: nox.Session) -> None:
    """Run the suite on the soft provider, or with ``-- --rdma-address ADDR`` on a device."""
    install_compiled(session, *EXTRAS, *group("test"))
    session.run("pytest", "--form=compiled", *(session.posargs or TWO_WORKERS))


@nox.session
def uncompiled(session: nox.Session) -> None:
    """Test the hot path as it is installed where there is no compiler."""
    install_uncompiled(session, *EXTRAS, *group("test"))
    hot_path = [*TWO_WORKERS, "tests/core", "tests/stream", "tests/soft"]
    session.run("pytest", "--form=uncompiled", *(session.posargs or hot_path))


@nox.session(python=PYTHONS[0])
def lowest(session: nox.Session) -> None:
    """Run the suite with the oldest version of each dependency that is declared to work."""
    pins = [requirement.replace(">=", "==") for requirement in DEPENDENCIES + EXTRAS]
    pins.append("pyarrow==17")  # For the tests' data frames. The newest refuses NumPy 1.
    session.install("uv")  # pip takes many minutes to find test tools that fit those.
    session.run_install("uv", "pip", "install", "--quiet", *pins, *group("test"))
    install_compiled(session)
    session.run("pytest", "--form=compiled", *(session.posargs or TWO_WORKERS))


# The oldest PyTorch is installed with pip, whose settings are where people choose its CPU build.
@nox.session(venv_backend="virtualenv")
def torch(session: nox.Session) -> None:
    """Type-check and test what needs PyTorch, with the oldest release that is declared to work."""
    install_compiled(session, *group("torch"))
    # Files that are named are checked in spite of mypy's `exclude`.
    session.run("mypy", *Path("src/anyrdma/torch").glob("*.py"), "examples/torch_ddp.py")
    # The tests run offline. Where the hub cannot be reached, the one that needs this is skipped.
    download = (
        "from huggingface_hub import snapshot_download; snapshot_download("
        "'HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['config.json', '*.safetensors'])"
    )
    session.run("python", "-c", download, success_codes=[0, 1])
    session.run("pytest", "--form=compiled", "tests/pytorch", *session.posargs)


# pip takes minutes over the gigabytes of a CUDA build. UV_TORCH_BACKEND=cpu avoids those.
@nox.session(venv_backend="uv")
def torch_newest(session: nox.Session) -> None:
    """Test what depends on PyTorch's version, with its newest release."""
    install_compiled(session, "--upgrade-package=torch", "torch", *group("torch-tests"))
    session.run("python", "-c", "from importlib.metadata import version; print(version('torch'))")
    # These files use a tensor only as memory, and other tests cover all that the example does.
    names = "tensors", "transfer", "transfer_layouts"
    left_out = [f"--ignore=tests/pytorch/test_{name}.py" for name in names]
    left_out.append("--deselect=tests/pytorch/test_distributed.py::test_the_example_learns")
    session.run("pytest", "--form=compiled", "tests/pytorch", *left_out, *session.posargs)


@nox.session(venv_backend="virtualenv")
def torch_lab(session: nox.Session) -> None:
    """Run an all-reduce and a DDP step on rxe. PyTorch is too slow in the lab for CI."""
    install_compiled(session, *group("torch"))
    prepare_for_lab(session, "tests/pytorch/test_lab.py")
    session.run(
        *("lab/rdma-lab", "--timeout", "900", "--", python_of(session)),
        *("-m", "pytest", "--form=compiled", "tests/pytorch/test_lab.py", *session.posargs),
        external=True,
    )


@nox.session(venv_backend="virtualenv")
def ray(session: nox.Session) -> None:
    """Type-check the Ray plug-in, and test it against Ray with only loopback."""
    # As above, pip chooses PyTorch's build. uv is several times quicker at the rest.
    session.install("--no-compile", "uv", "torch==2.13.0")
    session.run_install("uv", "pip", "install", "--quiet", *group("ray"))
    install_uncompiled(session)  # Compiling would take longer than all the rest.
    session.run("mypy", *Path("src/anyrdma/ray").glob("*.py"))
    exports = "tests/test_exports.py::test_an_adapters_public_names_are_these[ray]"
    tests = ["pytest", "--form=uncompiled", "tests/ray_plugin", exports, *session.posargs]
    session.run("python", "tests/only_loopback.py", *tests)


@nox.session(venv_backend="uv")
def vllm(session: nox.Session) -> None:
    """Type-check the vLLM plug-ins, and test them with real engines and only loopback."""
    install_uncompiled(session, *group("vllm"))
    session.run("mypy", *Path("src/anyrdma/vllm").glob("*.py"))
    download = (
        "from huggingface_hub import snapshot_download; snapshot_download("
        "'HuggingFaceTB/SmolLM2-135M-Instruct', "
        "allow_patterns=['*.json', '*.safetensors', '*.txt'])"
    )
    session.run("python", "-c", download)
    tests = ["pytest", "--form=uncompiled", "tests/vllm_plugin", *session.posargs]
    session.run("python", "tests/only_loopback.py", *tests)


@nox.session
def lab(session: nox.Session) -> None:
    """Run the suite on rxe and siw in a virtual machine. See docs/lab.md."""
    install_compiled(session, *EXTRAS, *group("test"))
    prepare_for_lab(session)
    # Each test has its own limit. This one is for a dead guest: a busy host can double the run.
    session.run(
        *("lab/rdma-lab", "--timeout", "5400", "--", python_of(session)),
        *("-m", "pytest", "--form=compiled", "--timeout=180", *session.posargs),
        external=True,
    )


def cache_bytecode(session: nox.Session) -> None:
    """The guest's writes are thrown away, so it would otherwise make bytecode on every boot."""
    session.run(
        *("python", "-m", "compileall", "-qq", "-x", "/tests?/"),
        *("src", session.virtualenv.location),
        success_codes=[0, 1],  # Some packages hold files for newer Pythons.
    )
    stdlib = sysconfig.get_path("stdlib")
    session.run(
        *("python", "-m", "compileall", "-qq", "-x", "/(site-packages|tests?)/", stdlib),
        success_codes=[0, 1],  # A system Python is read-only, and already compiled.
    )


def prepare_for_lab(session: nox.Session, *pytest_arguments: str) -> None:
    cache_bytecode(session)
    # Collecting caches the tests with their assertions rewritten, which compileall cannot do.
    session.run(
        *("pytest", "--collect-only", "-q", *pytest_arguments),
        success_codes=[0, 5],  # 5 means that none was selected, as when all run only in the lab.
        silent=True,
    )


@nox.session(python=False)
def everything(session: nox.Session) -> None:
    """Run every check, with all the cases of which the other sessions take a slice."""
    whole = {
        f"tests-{THIS_PYTHON}": ["--everything", *TWO_WORKERS],
        "torch": ["--everything"],
        "torch_newest": ["--everything"],
        "vllm": ["--everything"],
        "lab": ["--everything"],
    }
    others = [*(f"wheels-{python}" for python in SUPPORTED), "lowest"]
    for name in *PLAIN, *others, "torch", "torch_newest", "torch_lab", "ray", "vllm", "lab":
        session.notify(name, whole.get(name, []))


@nox.session
def coverage(session: nox.Session) -> None:
    """Measure branch coverage on the host and in the lab, and demand 90% of the two together."""
    install_uncompiled(session, *EXTRAS, "coverage", *group("test"))
    folder = Path("build/coverage")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    measure = [
        python_of(session),
        "-m",
        "coverage",
        "run",
        "-m",
        "pytest",
        "--form=uncompiled",
        "-q",
    ]
    session.run(*measure)
    prepare_for_lab(session)
    # These reach most of what only a device can, in under half the time of the whole suite.
    on_devices = ["tests/verbs", "tests/lowlevel", "tests/core", "tests/cli"]
    session.run(
        *("lab/rdma-lab", "--timeout", "2400", "--out", folder, "--"),
        *(*measure, "--timeout=300", *on_devices),
        external=True,
    )
    session.run("coverage", "combine", "--quiet")
    session.run("coverage", "report")


@nox.session(venv_backend="virtualenv")
def bench(session: nox.Session) -> None:
    """Measure anyrdma beside its peers and draw the chart: ``-- [host|lab] [RUNS]``."""
    halves = ["lab", "host"]
    chosen = [argument for argument in session.posargs if not argument.isdecimal()]
    runs = max((int(argument) for argument in session.posargs if argument.isdecimal()), default=1)
    if not runs or not set(chosen) <= set(halves):
        session.error("the arguments can be host or lab, and a number of runs")
    install_compiled(session, *EXTRAS, *group("bench"))
    cache_bytecode(session)
    if "host" in (chosen or halves):
        # NIXL would bring PyTorch with CUDA, which it does not need for host memory.
        session.install("--no-deps", "nixl-cu12", "mooncake-transfer-engine-non-cuda")
        session.install("torch==2.13.0", "ray==2.61.0")
    folder = Path("build/bench")
    for half in chosen or halves:
        shutil.rmtree(folder / half, ignore_errors=True)
        for run in range(runs):
            session.run("python", f"benchmarks/{half}.py", "--json", folder / half / f"{run}.json")
            if half == "host":
                for name in "torch", "ray":
                    path = folder / half / f"{name}-{run}.json"
                    session.run("python", f"benchmarks/host_{name}.py", "--json", path)
    results = [path for half in halves for path in sorted((folder / half).glob("*.json"))]
    session.run("python", "benchmarks/summary.py", *results)
    if all((folder / half).exists() for half in halves):
        session.run("python", "benchmarks/chart.py", *results)
    else:
        session.log("The chart is drawn once both halves have results.")


@nox.session
def soak(session: nox.Session) -> None:
    """Load streams, then transfers. ``-- lab`` uses rxe; other arguments go to the script."""
    install_compiled(session, "trio")
    command = [python_of(session), "tests/soak/soak.py"]
    arguments = session.posargs
    if arguments[:1] == ["lab"]:
        # The script stops by itself and has a watchdog, so this limit is only for a stuck guest.
        command = ["lab/rdma-lab", "--timeout", "7200", "--", *command, "--host", "192.0.2.2"]
        arguments = arguments[1:]
        cache_bytecode(session)
    session.run(*command, *arguments, external=True)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz every parser for ten minutes, or as ``-- [asan] [SECONDS] [TARGET...]`` says."""
    known = sorted(path.stem for path in Path("tests/fuzz/harnesses").glob("[!_]*.py"))
    targets = [argument for argument in session.posargs if argument != "asan"]
    seconds = int(targets.pop(0)) if targets and targets[0].isdecimal() else 600
    if not seconds or not set(targets) <= set(known):
        session.error(f"give a positive number of seconds, then any of: {', '.join(known)}")
    if "asan" in session.posargs:
        install_sanitized(session)
        targets = targets or ["fpdu", "stream"]
    else:
        install_uncompiled(session, *EXTRAS, *group("fuzz"))
    for target in targets or known:
        corpus = session.cache_dir / "fuzz" / target
        corpus.mkdir(parents=True, exist_ok=True)
        session.run(
            *("python", "tests/fuzz/run.py", target, corpus, f"-max_total_time={seconds}"),
            *("-timeout=30", "-print_final_stats=1", f"-artifact_prefix={corpus}-"),
        )


def install_sanitized(session: nox.Session) -> None:
    """Compile with AddressSanitizer's checks, and with the counters that guide libFuzzer."""
    if not shutil.which("clang"):
        session.error("fuzzing compiled code needs clang")
    flags = "-O1 -g -fno-omit-frame-pointer -fsanitize=address,fuzzer-no-link"
    session.install(*DEPENDENCIES, *EXTRAS, *group("fuzz"))
    install_wheel(session, CC="clang", CFLAGS=flags)
    (runtime,) = Path(session.virtualenv.location).glob("lib/*/site-packages/asan_with_fuzzer.so")
    session.env["LD_PRELOAD"] = str(runtime.absolute())
    session.env["PYTHONMALLOC"] = "malloc"  # Python's own arenas would hide an overrun.
    session.env["ASAN_OPTIONS"] = "detect_leaks=0"  # Python frees little as it exits.
    session.run("python", "tests/fuzz/sanitizer.py")
