"""Makes every standard asyncio event loop of this process one of anyrdma's.

``anyrdma run`` puts this folder on ``PYTHONPATH``, so Python imports this file as it starts, in the
program and in its children. A child may be another installation of Python, without anyrdma.

Every way to get a loop ends in a call of the class, so that is where this steps in. An event loop
policy would miss ``loop_factory=asyncio.SelectorEventLoop``, which uvicorn uses, and Python 3.14
deprecates policies.
"""

import os
import sys
import warnings


def replace_event_loops() -> None:
    import asyncio

    def new(cls: type, *args: object, **kwargs: object) -> object:
        if cls is asyncio.SelectorEventLoop:
            try:
                from anyrdma.asyncio import EventLoop
            except ImportError as error:
                message = f"{sys.executable} stays on TCP, in spite of `anyrdma run`: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            else:
                # This is a subclass, so Python goes on to call its __init__.
                cls = EventLoop
        return object.__new__(cls)

    asyncio.SelectorEventLoop.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]

    try:
        uvloop = __import__("uvloop")
    except ImportError:
        return
    # uvloop would keep the listed ports on TCP. All its ways to make a loop look up this name.
    vars(uvloop)["Loop"] = asyncio.SelectorEventLoop


def step_aside() -> None:
    """Leave ``sys.path`` as it would have been, and run any ``sitecustomize`` that this one hid."""
    sys.path.remove(os.path.dirname(__file__))
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        # The import of this file ends by looking it up there.
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    try:
        step_aside()
    finally:
        if os.environ.get("ANYRDMA_PORTS"):
            replace_event_loops()
