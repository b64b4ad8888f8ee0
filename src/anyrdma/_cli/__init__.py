"""The ``anyrdma`` command. This module itself needs nothing from the ``cli`` extra."""

import signal
import sys
from collections.abc import Sequence

#: What a shell reports for a program that Ctrl-C ended.
INTERRUPTED = 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, and exit."""
    try:
        from .app import app
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in ("click", "rich"):
            raise
        sys.exit(
            f"The anyrdma command needs {package}. In anyrdma's clone, run: pip install '.[cli]'"
        )
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    app.main(arguments, prog_name="anyrdma")
