"""Builds the manual: ``nox -s docs``. It needs all the extras, and no network."""

import builtins
import collections.abc
import importlib
import importlib.metadata
import inspect
import pkgutil
import posixpath
import re
import sys
import typing
from pathlib import Path

import anyio.abc
from docutils import nodes
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging

project = "anyrdma"
release = importlib.metadata.version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc"]
nitpicky = True
# Python's manual calls the event loop this, though there is no such object.
nitpick_ignore_regex = [("py:meth", r"asyncio\.loop\.\w+")]
myst_heading_anchors = 4
highlight_language = "text"

autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
add_module_names = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False

ROOT = Path(__file__).parent.parent
PUBLIC_MODULES = [
    importlib.import_module(f"anyrdma{suffix}")
    for suffix in (
        "",
        ".testing",
        ".lowlevel",
        ".trio",
        ".asyncio",
        ".grpc",
        ".http",
        ".dask",
        ".transfer",
        ".weights",
    )
]


def public_objects():
    for module in PUBLIC_MODULES:
        for name in module.__all__:
            yield module, name, getattr(module, name)


# The pages are written for a forge, where a link may lead out of this folder.


def page_from_root(app, name):
    app.env.note_dependency(ROOT / name)
    return re.sub(
        r"\]\((?!\w+:|#)([^)]+)\)",
        lambda link: f"]({posixpath.relpath(link[1], 'docs')})",
        (ROOT / name).read_text(),
    )


def adapt_page(app, docname, source):
    """Bring in the README and the changelog, and make other outside Markdown into downloads."""
    text = source[0]
    if docname == "index":
        contents = text.partition("<!-- The README replaces all above. -->")[2]
        text = page_from_root(app, "README.md") + contents
    elif docname == "changelog":
        text = page_from_root(app, "CHANGELOG.md")
    text = text.replace("](../README.md", "](index.md").replace(
        "](../CHANGELOG.md", "](changelog.md"
    )
    source[0] = re.sub(r"\]\((\.\./[\w/]+\.md)[^)]*\)", r"](path:\1)", text)


# The API is defined in private modules, and is shown as if it were not.


def move_to_public_modules(app):
    """Give each class its public module, and that module the class's ``#:`` comments."""
    private = [module for name, module in sys.modules.items() if re.match(r"anyrdma\b.*\._", name)]
    for module, name, value in public_objects():
        if not inspect.isclass(value):
            continue
        value.__module__ = module.__name__
        public = ModuleAnalyzer.for_module(module.__name__)
        public.analyze()
        for holder in private:
            if vars(holder).get(name) is not value:
                continue
            source = ModuleAnalyzer.for_module(holder.__name__)
            source.analyze()
            if name in source.tagorder:
                public.attr_docs |= {k: v for k, v in source.attr_docs.items() if k[0] == name}
                public.annotations |= {k: v for k, v in source.annotations.items() if k[0] == name}
                public.tagorder |= {
                    k: v for k, v in source.tagorder.items() if k.startswith(f"{name}.")
                }


def public_bases(cls):
    for base in cls.__bases__:
        if base.__module__.startswith("anyrdma") and "._" in base.__module__:
            yield from public_bases(base)
        elif base not in (object, typing.Generic):
            module = re.sub(r"\._.*|\.events$", "", base.__module__)
            yield f"{module}.{base.__name__}".removeprefix("builtins.")


def name_public_bases(app, what, name, value, options, lines):
    if what in ("class", "exception") and (bases := dict.fromkeys(public_bases(value))):
        lines[:0] = ["Bases: " + ", ".join(f":class:`{base}`" for base in bases), ""]


def tidy_signature(app, what, name, value, options, signature, returns):
    """Show defaults as one would write them, and no private keyword."""
    if signature:
        signature = re.sub(r"<(\w+\.\w+): \d+>", r"\1", signature)
        signature = signature.replace(repr(bytes(16)), "bytes(16)")
        signature = re.sub(r"(, \*)?, _\w+: [^,]+(?=\)$)", "", signature)
    # A context manager's decorator keeps the generator's annotation, which is not what callers get.
    wrapped = getattr(value, "__wrapped__", None)
    if inspect.isasyncgenfunction(wrapped):
        returns = re.sub(r"^[^\[]+", "~contextlib.AbstractAsyncContextManager", returns)
    elif inspect.isgeneratorfunction(wrapped):
        returns = re.sub(r"^[^\[]+", "~contextlib.AbstractContextManager", returns)
    return signature, returns


def is_foreign(target):
    """Say whether ``target`` is a real name of Python's or of another library's."""
    if "." not in target:
        homes = (builtins, typing, collections.abc, anyio, anyio.abc)
        return any(hasattr(home, target) for home in homes)
    try:
        pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError):
        return False
    return not target.startswith("anyrdma")


def resolve_reference(app, env, node, text):
    """Find our names wherever they are shown, and leave foreign ones unlinked. Else, a warning."""
    if node["refdomain"] != "py":
        return None
    target = node["reftarget"]
    if re.match(r"anyrdma\b.*\._", target):
        # A type that is not exported must be described under "Names in signatures".
        target = target.rpartition(".")[2].lstrip("_")
        text = nodes.Text(target)
        node[:] = [text]
    for module in (node.get("py:module"), "anyrdma"):
        if found := env.domains["py"].resolve_xref(
            env,
            node.get("refdoc", env.docname),
            app.builder,
            "obj",
            f"{module}.{target}",
            node,
            text,
        ):
            return found
    return text if is_foreign(node["reftarget"]) else None


def check_coverage(app, env):
    for module, name, _ in public_objects():
        if f"{module.__name__}.{name}" not in env.domains["py"].objects:
            logging.getLogger(__name__).warning("docs/api lacks %s.%s", module.__name__, name)


def setup(app):
    app.connect("source-read", adapt_page)
    app.connect("builder-inited", move_to_public_modules)
    app.connect("autodoc-process-docstring", name_public_bases)
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("missing-reference", resolve_reference)
    app.connect("env-check-consistency", check_coverage)
