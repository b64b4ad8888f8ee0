"""Compiles the hot path, where there is a C compiler. See "Compiling" in docs/architecture.md."""

import contextlib
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("src")
#: Its .pxd file holds C functions that stand in for its own, so there is nothing to compile.
INLINED = {"anyrdma._verbs.objects.calls"}

DIRECTIVES = {
    "language_level": 3,
    # Annotations are for type checkers. Cython would enforce them, and refuse subclasses.
    "annotation_typing": False,
    "infer_types": True,
    # With these and the default bounds checks, a mistake raises instead of corrupting memory.
    "overflowcheck": True,
    "nonecheck": True,
    "auto_pickle": False,
    # A compiled class has no signature for help() to show, so its docstring starts with one.
    "embedsignature": True,
}


def can_compile() -> bool:
    """Say whether there is a C compiler, with Python's headers."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    include = f"-I{sysconfig.get_path('include')}"
    try:
        probe = subprocess.run(
            [*compiler, include, "-fsyntax-only", "-xc", "-"],
            input=b"#include <Python.h>\n",
            capture_output=True,
        )
    except OSError:
        return False
    return not probe.returncode


def extensions() -> list[Extension]:
    """Return an extension for each module that has a .pxd file beside it."""
    # In an editable install, a compiled module would hide each later edit of its source.
    if os.environ.get("ANYRDMA_COMPILE") == "0" or "editable_wheel" in sys.argv:
        return []
    if not can_compile():
        print("anyrdma: no C compiler with Python's headers, so nothing is compiled")
        return []
    paths = [path.with_suffix(".py") for path in sorted(SOURCE.rglob("*.pxd"))]
    modules = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in paths}
    return [
        Extension(
            name,
            [str(path)],
            # This makes classes on the heap, whose __module__ can be set as a Python class's can.
            define_macros=[("CYTHON_USE_TYPE_SPECS", "1")],
            # Python's own flags, -O3 and -g, would double the time to install.
            extra_compile_args=[] if "CFLAGS" in os.environ else ["-O2", "-g0"],
        )
        for name, path in modules.items()
        if name not in INLINED
    ]


class Cythonize(build_ext):
    def run(self) -> None:
        from Cython.Build import cythonize

        self.parallel = os.cpu_count()
        folder = Path(self.build_temp).absolute()
        # Tracebacks name each file as Cython was given it, and __init__.py expects these names.
        with contextlib.chdir(SOURCE):
            for each in self.extensions:
                each.sources = [str(Path(each.sources[0]).relative_to(SOURCE))]
            translated = cythonize(
                self.extensions,
                build_dir=str(folder),
                compiler_directives=DIRECTIVES,
                nthreads=self.parallel,
            )
        sources = {each.name: each.sources for each in translated}
        for each in self.extensions:
            each.sources = sources[each.name]
        super().run()


# Cython's worker processes may import this file.
if __name__ == "__main__":
    # What an earlier build left behind would be installed too, so each has a new folder.
    with tempfile.TemporaryDirectory() as scratch:
        setup(
            ext_modules=extensions(),
            cmdclass={"build_ext": Cythonize},
            options={"build": {"build_base": scratch}},
        )
