"""Runs the code in the README and the guides.

A page's blocks are joined into one program, with the page's own line numbers. That runs in a
process of its own, under pytest-trio if it defines tests, and every statement must be reached.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anyrdma

#: The pages run with the anyrdma that the other tests use, which need not be the installed one.
PACKAGES = Path(anyrdma.__file__).parent.parent
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ANY_PYTHON_FENCE = re.compile(r"^[ \t>]*(?:```|~~~).*py", re.MULTILINE | re.IGNORECASE)
# What fails in a finalizer, a thread, a callback or a task is printed, and leaves the status at 0.
UNHANDLED = re.compile("Warning|Exception ignored|Exception in |exception was never retrieved")

# As sitecustomize, this also watches the processes that a program starts. coverage.py would not
# do: on Python 3.11 it loses track of a program's lines after a cancellation.
WATCHER = """
import socket
import sys
import threading

seen = set()


def trace(frame, event, argument):
    if not frame.f_code.co_filename.endswith("/the_page.py"):
        return None
    if event == "line" and frame.f_lineno not in seen:
        seen.add(frame.f_lineno)
        with open(frame.f_code.co_filename + ".ran", "a") as log:
            print(frame.f_lineno, file=log)
    return trace


def guard(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        sock, address = arguments
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            host, port = address[:2]
            if host not in ("127.0.0.1", "::1") or (event == "socket.bind" and port):
                raise RuntimeError(f"{event}{address}: use loopback, and listen on port 0")


sys.addaudithook(guard)
sys.settrace(trace)
threading.settrace(trace)
"""


def program_of(page: str) -> str:
    blocks = list(BLOCK.finditer(page))
    assert len(blocks) == len(ANY_PYTHON_FENCE.findall(page)), "a block is not fenced as ```python"
    program = ""
    for block in blocks:
        program += "\n" * (page.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


def statement_lines(program: str) -> set[int]:
    def runs(node):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_declaration = isinstance(node, ast.Global | ast.Nonlocal)
        return isinstance(node, ast.stmt) and not (is_docstring or is_declaration)

    def line_of(node):
        # Python 3.13 traces nothing on a line that holds only "with (".
        is_with = isinstance(node, ast.With | ast.AsyncWith)
        return (node.items[0].context_expr if is_with else node).lineno

    return {line_of(node) for node in ast.walk(ast.parse(program)) if runs(node)}


def run_page(page: str, folder: Path) -> None:
    program = program_of(page)
    script = folder / "the_page.py"
    script.write_text(program)
    (folder / "sitecustomize.py").write_text(WATCHER)
    has_tests = re.search(r"^(async )?def test_", program, re.MULTILINE)
    runner = ["-m", "pytest", "-q", "-Werror", "-o", "trio_mode=true"] if has_tests else []
    settings = ("ANYRDMA_", "COVERAGE_", "PYTEST_", "RDMA_TEST_")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(settings)}

    done = subprocess.run(
        [sys.executable, "-Werror", *runner, script],
        cwd=folder,
        env=environment | {"PYTHONPATH": os.pathsep.join([str(folder), str(PACKAGES)])},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert not UNHANDLED.search(done.stderr), done.stderr

    ran = {int(line) for line in (folder / "the_page.py.ran").read_text().split()}
    missed = sorted(statement_lines(program) - ran)
    assert not missed, f"lines {missed} never ran"


def pages_with_code():
    for path in PAGES:
        text = path.read_text()
        if ANY_PYTHON_FENCE.search(text):
            needs_device = any("lowlevel" in block for block in BLOCK.findall(text))
            yield pytest.param(text, id=path.name, marks=[pytest.mark.lab] if needs_device else [])


@pytest.mark.timeout(180)
@pytest.mark.parametrize("page", list(pages_with_code()))
def test_every_line_of_a_page_runs(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        pytest.param("async def main():\n    print()", r"\[5\] never ran", id="never called"),
        pytest.param("1 / 0", "line 4", id="raises"),
        pytest.param("open(__file__)", "ResourceWarning", id="leaks"),
        pytest.param(
            "import socket\nsocket.socket().bind(('127.0.0.1', 7471))", "port 0", id="fixed port"
        ),
        pytest.param("```\n```py\nprint()", "not fenced", id="another fence"),
    ],
)
def test_a_faulty_page_fails(code, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        run_page(f"# Title\n\n```python\n{code}\n```\n", tmp_path)


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", readme))
    assert {path.name for path in PAGES[1:]} - linked <= {"index.md", "changelog.md"}
