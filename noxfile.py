"""The project's checks. Arguments after ``--`` go to pytest."""

import sysconfig
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
WITH_EXTRAS = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and formatting."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Type-check the package, the examples and this file."""
    session.install("-e", WITH_EXTRAS, "nox", *group("types"))
    session.run("mypy")
    session.run("mypy", "examples", "soak", "noxfile.py")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the suite on the soft provider, or with ``-- --rdma-address ADDR`` on a device."""
    session.install("-e", WITH_EXTRAS, *group("test"))
    session.run("pytest", *session.posargs)


@nox.session
def lab(session: nox.Session) -> None:
    """Run the suite on rxe and siw in a virtual machine. See docs/lab.md."""
    session.install("-e", WITH_EXTRAS, *group("test"))
    # By its full path: a version manager's shim takes seconds on an emulated CPU.
    python = str(Path(session.bin, "python").absolute())
    # The guest's writes are thrown away, so it would otherwise compile everything on every boot.
    session.run(python, "-m", "compileall", "-q", "src", "examples")
    stdlib = sysconfig.get_path("stdlib")
    session.run(
        *(python, "-m", "compileall", "-qq", "-x", "/(site-packages|tests?)/", stdlib),
        success_codes=[0, 1],  # A system Python is read-only, and already compiled.
    )
    # Collecting caches the tests with their assertions rewritten, which compileall cannot do.
    session.run(
        *(python, "-m", "pytest", "--collect-only", "-q", *_paths(session.posargs)),
        env={"PYTHONDONTWRITEBYTECODE": None},
        success_codes=[0, 5],  # 5: all of them run only in the lab.
        silent=True,
    )
    session.run(
        *("lab/rdma-lab", "--timeout", "1320", "--"),
        *(python, "-m", "pytest", "--timeout=180", *session.posargs),
        external=True,
    )


@nox.session
def bench(session: nox.Session) -> None:
    """Measure anyrdma beside its peers and draw the chart. ``-- host`` or ``-- lab`` runs half."""
    halves = ["host", "lab"]
    if not set(session.posargs) <= set(halves):
        session.error("the arguments can be host or lab")
    session.install("-e", WITH_EXTRAS, *group("bench"))
    folder = Path("build/bench")
    folder.mkdir(parents=True, exist_ok=True)
    results = {half: folder / f"{half}.json" for half in halves}
    for half in session.posargs or halves:
        session.run("python", f"benchmarks/{half}.py", "--json", results[half])
    if all(path.exists() for path in results.values()):
        session.run("python", "benchmarks/chart.py", *results.values())
    else:
        session.log("The chart is drawn once both halves have results.")


@nox.session
def soak(session: nox.Session) -> None:
    """Load streams for ten minutes. ``-- lab`` does it on rxe; other arguments go to the script."""
    session.install("-e", ".[trio]")
    command = [str(Path(session.bin, "python").absolute()), "soak/soak.py"]
    arguments = session.posargs
    if arguments[:1] == ["lab"]:
        # The script stops by itself and has a watchdog, so this limit is only for a stuck guest.
        command = ["lab/rdma-lab", "--timeout", "7200", "--", *command, "--host", "192.0.2.2"]
        arguments = arguments[1:]
    session.run(*command, *arguments, external=True)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz every parser for ten minutes, or as ``-- [SECONDS] [TARGET...]`` says."""
    known = sorted(path.stem for path in Path("fuzz/harnesses").glob("[!_]*.py"))
    targets = list(session.posargs)
    seconds = int(targets.pop(0)) if targets and targets[0].isdecimal() else 600
    if not seconds or not set(targets) <= set(known):
        session.error(f"give a positive number of seconds, then any of: {', '.join(known)}")
    session.install("-e", WITH_EXTRAS, *group("fuzz"))
    for target in targets or known:
        corpus = session.cache_dir / "fuzz" / target
        corpus.mkdir(parents=True, exist_ok=True)
        session.run(
            *("python", "fuzz/run.py", target, corpus, f"-max_total_time={seconds}"),
            *("-timeout=30", "-print_final_stats=1", f"-artifact_prefix={corpus}-"),
        )


def _paths(arguments: list[str]) -> list[str]:
    return [argument for argument in arguments if argument.startswith("tests/")]
