"""The project's checks. See CONTRIBUTING.md."""

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = dict(PROJECT["project"]["optional-dependencies"])
# PyTorch is too large for any session but its own.
del EXTRAS["torch"]
WITH_EXTRAS = f".[{','.join(EXTRAS)}]"
THIS_PYTHON = sysconfig.get_python_version()
PYTHONS = sorted({"3.11", "3.12", "3.13", "3.14", "3.15", THIS_PYTHON})

nox.options.sessions = ["lint", "types", "docs", "package", f"tests-{THIS_PYTHON}"]
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = False
# So that the Python which runs nox is always found, and its tests are never skipped.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def python_of(session: nox.Session) -> str:
    return str(Path(session.bin, "python").absolute())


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
    session.install("-e", WITH_EXTRAS, *group("types"))
    session.run("mypy")
    session.run("mypy", "examples", "tests/soak", "noxfile.py")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/docs."""
    session.install("-e", WITH_EXTRAS, *group("docs"))
    session.run("sphinx-build", "-EqW", "--keep-going", "-b", "html", "docs", "build/docs")


@nox.session
def package(session: nox.Session) -> None:
    """Install the wheel, and a git URL, outside the checkout, and use them as a user would."""
    session.install(*group("package"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # With no options, this builds the wheel from the sdist.
        session.run("python", "-m", "build", "--outdir", folder, silent=True)
        (wheel,), (sdist,) = folder.glob("*-py3-none-any.whl"), folder.glob("*.tar.gz")
        shutil.unpack_archive(sdist, folder)
        repository = folder / sdist.name.removesuffix(".tar.gz")
        git = ["git", "-C", str(repository), "-c", "user.name=nox", "-c", "user.email="]
        for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Check"]:
            session.run(*git, *step, external=True, silent=True)
        for program in "examples/echo.py", *map(str, Path("tests/package").glob("*.py")):
            shutil.copy(program, folder)

        with session.chdir(folder):
            for kind, source in ("git", f"git+{repository.as_uri()}"), ("wheel", str(wheel)):
                session.run("python", "-m", "venv", "--without-pip", kind)
                python = str(folder / kind / "bin/python")
                pip = ["python", "-m", "pip", "--python", python, "install", "--quiet"]
                session.run(*pip, source, env={"CC": "false"})
                session.run(python, "-IW", "error", "echo.py", external=True)
                session.run(python, "-IW", "error", "bare_install.py", external=True)
            session.run(*pip, f"{wheel}[grpc,http]", "types-grpcio")
            session.run(python, "-IW", "error", "typed_program.py", external=True)
            session.run("mypy", "--strict", "--python-executable", python, "typed_program.py")
            session.run("pyright", "--pythonpath", python, "typed_program.py")


@nox.session(python=PYTHONS)
def tests(session: nox.Session) -> None:
    """Run the suite on the soft provider, or with ``-- --rdma-address ADDR`` on a device."""
    session.install("-e", WITH_EXTRAS, *group("test"))
    session.run("pytest", *(session.posargs or ["--numprocesses=2"]))


@nox.session(python=PYTHONS[0])
def lowest(session: nox.Session) -> None:
    """Run the suite with the oldest version of each dependency that is declared to work."""
    declared = PROJECT["project"]["dependencies"] + [r for extra in EXTRAS.values() for r in extra]
    pins = [requirement.replace(">=", "==") for requirement in declared]
    pins.append("pyarrow==17")  # For the tests' data frames. The newest refuses NumPy 1.
    session.install("uv")  # pip takes many minutes to find test tools that fit those.
    session.run("uv", "pip", "install", "--quiet", "-e", ".", *pins, *group("test"))
    session.run("pytest", *session.posargs)


@nox.session
def torch(session: nox.Session) -> None:
    """Type-check and test what needs PyTorch, which is too large for the other sessions."""
    session.install("-e", ".[torch,trio]", *group("torch"))
    # Files that are named are checked in spite of mypy's `exclude`.
    session.run("mypy", *Path("src/anyrdma/torch").glob("*.py"), "examples/torch_ddp.py")
    session.run("pytest", "tests/pytorch", *session.posargs)


@nox.session
def torch_lab(session: nox.Session) -> None:
    """Run an all-reduce and a DDP step on rxe. PyTorch is too slow in the lab for CI."""
    session.install("-e", ".[torch,trio]", *group("torch"))
    prepare_for_lab(session, "tests/pytorch/test_lab.py")
    session.run(
        *("lab/rdma-lab", "--timeout", "900", "--", python_of(session)),
        *("-m", "pytest", "tests/pytorch/test_lab.py", *session.posargs),
        external=True,
    )


@nox.session
def lab(session: nox.Session) -> None:
    """Run the suite on rxe and siw in a virtual machine. See docs/lab.md."""
    session.install("-e", WITH_EXTRAS, *group("test"))
    prepare_for_lab(session)
    # Each test has its own limit. This one is for a dead guest: a busy host can double the run.
    session.run(
        *("lab/rdma-lab", "--timeout", "2400", "--", python_of(session)),
        *("-m", "pytest", "--timeout=180", *session.posargs),
        external=True,
    )


def prepare_for_lab(session: nox.Session, *pytest_arguments: str) -> None:
    """The guest's writes are thrown away, so it would otherwise compile all on every boot."""
    session.run("python", "-m", "compileall", "-q", "src", "examples")
    stdlib = sysconfig.get_path("stdlib")
    session.run(
        *("python", "-m", "compileall", "-qq", "-x", "/(site-packages|tests?)/", stdlib),
        success_codes=[0, 1],  # A system Python is read-only, and already compiled.
    )
    # Collecting caches the tests with their assertions rewritten, which compileall cannot do.
    session.run(
        *("pytest", "--collect-only", "-q", *pytest_arguments),
        env={"PYTHONDONTWRITEBYTECODE": None},
        success_codes=[0, 5],  # 5 means that none was selected, as when all run only in the lab.
        silent=True,
    )


@nox.session
def coverage(session: nox.Session) -> None:
    """Measure branch coverage on the host and in the lab, and demand 90% of the two together."""
    session.install("-e", WITH_EXTRAS, "coverage", *group("test"))
    folder = Path("build/coverage")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    measure = [python_of(session), "-m", "coverage", "run", "-m", "pytest", "-q"]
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


@nox.session
def bench(session: nox.Session) -> None:
    """Measure anyrdma beside its peers and draw the chart: ``-- [host|lab] [RUNS]``."""
    halves = ["lab", "host"]
    chosen = [argument for argument in session.posargs if not argument.isdecimal()]
    runs = max((int(argument) for argument in session.posargs if argument.isdecimal()), default=1)
    if not runs or not set(chosen) <= set(halves):
        session.error("the arguments can be host or lab, and a number of runs")
    session.install("-e", WITH_EXTRAS, *group("bench"))
    if "host" in (chosen or halves):
        # NIXL would bring PyTorch with CUDA, which it does not need for host memory.
        session.install("--no-deps", "nixl-cu12", "mooncake-transfer-engine-non-cuda")
        session.install("torch==2.13.0")
    folder = Path("build/bench")
    for half in chosen or halves:
        shutil.rmtree(folder / half, ignore_errors=True)
        for run in range(runs):
            session.run("python", f"benchmarks/{half}.py", "--json", folder / half / f"{run}.json")
            if half == "host":
                path = folder / half / f"torch-{run}.json"
                session.run("python", "benchmarks/host_torch.py", "--json", path)
    results = [path for half in halves for path in sorted((folder / half).glob("*.json"))]
    session.run("python", "benchmarks/summary.py", *results)
    if all((folder / half).exists() for half in halves):
        session.run("python", "benchmarks/chart.py", *results)
    else:
        session.log("The chart is drawn once both halves have results.")


@nox.session
def soak(session: nox.Session) -> None:
    """Load streams, then transfers. ``-- lab`` uses rxe; other arguments go to the script."""
    session.install("-e", ".[trio]")
    command = [python_of(session), "tests/soak/soak.py"]
    arguments = session.posargs
    if arguments[:1] == ["lab"]:
        # The script stops by itself and has a watchdog, so this limit is only for a stuck guest.
        command = ["lab/rdma-lab", "--timeout", "7200", "--", *command, "--host", "192.0.2.2"]
        arguments = arguments[1:]
    session.run(*command, *arguments, external=True)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz every parser for ten minutes, or as ``-- [SECONDS] [TARGET...]`` says."""
    known = sorted(path.stem for path in Path("tests/fuzz/harnesses").glob("[!_]*.py"))
    targets = list(session.posargs)
    seconds = int(targets.pop(0)) if targets and targets[0].isdecimal() else 600
    if not seconds or not set(targets) <= set(known):
        session.error(f"give a positive number of seconds, then any of: {', '.join(known)}")
    session.install("-e", WITH_EXTRAS, *group("fuzz"))
    for target in targets or known:
        corpus = session.cache_dir / "fuzz" / target
        corpus.mkdir(parents=True, exist_ok=True)
        session.run(
            *("python", "tests/fuzz/run.py", target, corpus, f"-max_total_time={seconds}"),
            *("-timeout=30", "-print_final_stats=1", f"-artifact_prefix={corpus}-"),
        )
