"""The group of commands, and how their failures become exit codes."""

from typing import Any

import click

from . import INTERRUPTED
from .bench.command import bench
from .devices import devices
from .doctor import doctor
from .output import FAILURES, describe
from .ping import ping
from .run import run


class _App(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # click would print "Aborted!" and exit with 1.
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            # The reader of our output has left, which click takes quietly.
            raise
        except FAILURES as error:
            raise click.ClickException(describe(error)) from error


@click.group(
    cls=_App,
    commands=[bench, devices, doctor, ping, run],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="anyrdma", message="%(prog)s %(version)s")
def app() -> None:
    """Inspect and test RDMA on this host, and run programs over it."""
