"""``anyrdma run``: an unchanged asyncio program, on anyrdma's event loop.

This process becomes a plain ``python PROGRAM``, so that nothing of ours stands between the program
and its arguments, signals, tracebacks or exit status. ``startup/sitecustomize.py`` does the rest.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import click

from .._util.typed import variable
from ..asyncio import new_event_loop
from .parameters import provider_option

_STARTUP = Path(__file__).absolute().with_name("startup")
_PORTS_OPTION = ("-p", "--ports", "--port")
_EXAMPLE = "anyrdma run --ports 8000 app.py"


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """End our options where Python ends its own: at the script, ``-m`` or ``-c``."""
        end = 0
        while end < len(args) and args[end].startswith("-"):
            if args[end] == "--" or args[end][:2] not in ("--", "-p", "-h"):
                break
            end += 2 if args[end] in (*_PORTS_OPTION, "--provider") else 1
        if args[end:] and args[end] != "--":
            args = [*args[:end], "--", *args[end:]]
        return super().parse_args(ctx, args)


@click.command(cls=_Command)
@click.option(
    *_PORTS_OPTION,
    "ports",
    multiple=True,
    metavar="LIST",
    help="The ports that go over RDMA, such as 6379,8000-8009.  [env var: ANYRDMA_PORTS]",
)
@provider_option
@click.argument("program", nargs=-1, metavar="(SCRIPT | -m MODULE) [ARGUMENTS]...")
def run(ports: tuple[str, ...], provider: str, program: tuple[str, ...]) -> None:
    """Run an asyncio program, with some of its ports over RDMA.

    All that follows the script or the module goes to the program.
    """
    if program and re.match(r"-[^mc]", program[0]):
        raise click.UsageError(
            f"No such option {program[0]!r}. Python's own options go first: python -u -m {_EXAMPLE}"
        )
    listed = _checked_ports(", ".join(ports) if ports else None)
    _check_program(program)
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    settings = {
        "ANYRDMA_PORTS": listed,
        "ANYRDMA_PROVIDER": provider,
        "PYTHONPATH": os.pathsep.join(paths),
    }
    os.execve(sys.executable, [sys.executable, *_python_options(), *program], os.environ | settings)


def _checked_ports(ports: str | None) -> str:
    listed = variable("ANYRDMA_PORTS") if ports is None else ports
    if not any(map(str.isalnum, listed)):
        raise click.UsageError(f"List the ports to go over RDMA before the program: {_EXAMPLE}")
    try:
        new_event_loop(ports).close()
    except ValueError as error:
        # The message begins with the name of the argument, or of the variable.
        raise click.UsageError(str(error) if ports is None else f"--{error}") from None
    return listed


def _check_program(program: tuple[str, ...]) -> None:
    if program in ((), ("-m",)):
        raise click.UsageError(f"Name a script, or a module after -m: {_EXAMPLE}")
    name = program[0]
    if name.startswith("-") or os.path.exists(name):
        return
    problem = f"There is no file {name!r}."
    if name.lstrip(",")[:1].isdigit() and not name.endswith(".py"):
        problem += " To list several ports, join them without spaces: --ports 6379,8000"
    elif Path(name).name.rstrip("0123456789.") == "python":
        problem += f" Leave it out, since {sys.executable} runs the program: {_EXAMPLE}"
    elif shutil.which(name) or all(map(str.isidentifier, name.split("."))):
        problem += "" if name.endswith(".py") else f" For a module, write: -m {name}"
    raise click.UsageError(problem)


def _python_options() -> list[str]:
    """Return the interpreter's own options, such as the ``-u`` of ``python -u -m anyrdma``."""
    *options, ours = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or ["-"]
    if options and ours != sys.argv[0] and not ours.startswith("-"):
        # That was no script, so it came after -m or -c. Those may be joined to others, as in -um.
        options[-1] = options[-1][:-1]
    # -E, -I and -S would keep Python from importing our sitecustomize. The rest of -I is -sP.
    harmless = str.maketrans({"E": "", "S": "", "I": "sP"})
    options = [re.sub(r"^-[^-WX]*", lambda m: m[0].translate(harmless), each) for each in options]
    return [option for option in options if option not in ("-", "--")]
