"""No package of anyrdma reaches into what another keeps private."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src" / "anyrdma"

#: Named tuples, enums, os, libibverbs and asyncio export these, in spite of the underscore.
PUBLIC = {
    *("_asdict", "_replace", "_name_", "_exit", "_ibv_query_gid_table"),
    *("_get_running_loop", "_set_running_loop", "_unregister_task"),
}

#: What each package is excused for using. An entry that is no longer needed fails the test too.
ALLOWED = {
    # asyncio's own sendfile takes only a transport that has the first two, and only the third
    # keeps it quiet about a task whose loop was closed under it.
    "asyncio": {"_FlowControlMixin", "_SendfileMode", "_log_destroy_pending"},
    # PyTorch has no public way to keep a storage's memory allocated through a resize.
    "_util": {"_swap_data_ptr_"},
    "torch": {
        # PyTorch's own back ends are installed, and learn their timeout, through these.
        *("torch._C._distributed_c10d", "_register_backend", "_set_default_backend", "_timeout"),
        # Functional collectives wait only for work that is registered in this way.
        *("_allow_inflight_collective_as_graph_input", "_c10d_functional", "_register_work"),
        # PyTorch does not tell a back end of a device map, or that a callback is its caller.
        "_getframe",
    },
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_imports(package, folder, tree):
    """Yield the private modules and names that a module in ``folder`` takes from elsewhere."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            targets = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), folder)
            targets = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for target in targets:
            root, *parts = target.split(".")
            if root == "anyrdma" and parts:
                # Which of our packages may import which is for import-linter to say.
                owner, *parts = parts
                if owner == package:
                    continue
            if any(map(is_private, set(parts) - PUBLIC)):
                yield target


def private_attributes(trees):
    """Return the private attributes that ``trees`` use, and that none of their classes defines."""
    defined, used = set(PUBLIC), set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.ClassDef(body=body) | ast.Module(body=body):
                for statement in body:
                    match statement:
                        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                            defined.add(name)
                        case ast.AnnAssign(target=ast.Name(name)) | ast.Assign([ast.Name(name)]):
                            defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]
            ):
                used.add(name)
    return set(filter(is_private, used - defined))


def inherited(trees):
    """Return the classes of ``_util`` from which those of ``trees`` derive, however remotely."""
    bases = {
        ast.unparse(base).partition("[")[0]
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        for base in node.bases
    }
    parents = [
        node
        for file in SOURCE.glob("_util/*.py")
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name in bases
    ]
    return parents and [*parents, *inherited(parents)]


def trespasses(path):
    """Return the private names of others that the package or module at ``path`` uses."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    trees = {file: ast.parse(file.read_bytes()) for file in files}
    found = private_attributes([*trees.values(), *inherited(trees.values())])
    for file, tree in trees.items():
        folder = ".".join(file.parent.relative_to(path.parent.parent).parts)
        found.update(private_imports(path.stem, folder, tree))
    return found


@pytest.mark.parametrize(
    "path",
    sorted([*SOURCE.glob("*.py"), *(file.parent for file in SOURCE.glob("*/__init__.py"))]),
    ids=lambda path: path.stem,
)
def test_a_package_uses_no_private_name_of_another(path):
    assert trespasses(path) == ALLOWED.get(path.stem, set())


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from ..transfer._peer import Peer", {"anyrdma.transfer._peer.Peer"}),
        ("from ..transfer import _peer", {"anyrdma.transfer._peer"}),
        ("import trio._core", {"trio._core"}),
        ("group._node.patience = 1", {"_node"}),
        ("getattr(loop, '_selector', None)", {"_selector"}),
        ("from ._own import _name\nfrom .._util.signals import Signal", set()),
        ("class A:\n def _f(self): self._x = 1\na._f(a._x, a.__class__)", set()),
    ],
)
def test_the_check_finds_what_it_should(tmp_path, code, expected):
    package = tmp_path / "anyrdma" / "sample"
    package.mkdir(parents=True)
    (package / "module.py").write_text(code)
    assert trespasses(package) == expected
