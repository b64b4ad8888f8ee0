"""Makes every standard asyncio event loop of this process one of anyrdma's.

``anyrdma run`` puts this folder on ``PYTHONPATH``, so Python imports this file as it starts, in the
program and in its children. A child may be another installation of Python, without anyrdma.

Every way to get a loop ends in a call of the class, so that is where this steps in. An event loop
policy would miss ``loop_factory=asyncio.SelectorEventLoop``, which uvicorn uses, and Python 3.14
deprecates policies.

Nothing is imported ahead of the program, which may first change ``sys.path``, or patch the standard
library as gevent does. So asyncio and uvloop are each changed just after their own import.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SETTINGS = {
    name: os.environ[name] for name in ("ANYRDMA_PORTS", "ANYRDMA_PROVIDER") if name in os.environ
}


def change_asyncio(asyncio: "ModuleType") -> None:
    def new(cls: type, *args: object, **kwargs: object) -> object:
        if cls is asyncio.SelectorEventLoop:
            try:
                from anyrdma.asyncio import EventLoop
            except ImportError as error:
                import warnings

                message = f"{sys.executable} stays on TCP, in spite of `anyrdma run`: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            else:
                # The loop reads these, and the program may have cleared its environment.
                for name, value in SETTINGS.items():
                    os.environ.setdefault(name, value)
                # This is a subclass, so Python goes on to call its __init__.
                cls = EventLoop
        return object.__new__(cls)

    asyncio.SelectorEventLoop.__new__ = staticmethod(new)


def change_uvloop(uvloop: "ModuleType") -> None:
    # uvloop would keep the listed ports on TCP. All its ways to make a loop look up this name.
    if "Loop" in vars(uvloop):
        asyncio = __import__("asyncio")
        vars(uvloop)["Loop"] = asyncio.SelectorEventLoop
        if sys.version_info < (3, 14):
            # asyncio's loop starts no subprocess unless the policy has this, which uvloop's lacks.
            watcher = asyncio.DefaultEventLoopPolicy().get_child_watcher
            uvloop.EventLoopPolicy.get_child_watcher = staticmethod(watcher)


CHANGES = {"asyncio": change_asyncio, "uvloop": change_uvloop}


class ChangingFinder:
    """Leaves the search to the finders behind it, and applies ``CHANGES`` to what they load."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in CHANGES:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            each.find_spec(name, path, target) for each in finders if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == name:  # The loader of an archive serves all its modules.
                    CHANGES[name](module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


def replace_event_loops() -> None:
    sys.meta_path.insert(0, ChangingFinder())
    for name, change in CHANGES.items():
        if name in sys.modules:  # A .pth file may have imported it.
            change(sys.modules[name])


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
    # This comes first, since the user's own sitecustomize may make a loop.
    if SETTINGS.get("ANYRDMA_PORTS"):
        replace_event_loops()
    step_aside()
