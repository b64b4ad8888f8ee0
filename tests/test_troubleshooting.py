"""The troubleshooting page quotes only messages that the source still has."""

import ast
import functools
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.host

ROOT = Path(__file__).parent.parent
VARIES = "…"


def quotations():
    lines = (ROOT / "docs/troubleshooting.md").read_text("utf-8").splitlines()
    return [quoted for line in lines if line.startswith(">") and (quoted := line.strip("> `"))]


def strings_in(node):
    """Yield the strings under ``node`` that are no docstrings, with f-strings' fields elided."""
    match node:
        case ast.Expr(ast.Constant()):
            pass
        case ast.Constant(str(text)):
            yield text
        case ast.JoinedStr(parts):
            yield "".join(
                each.value if isinstance(each, ast.Constant) else VARIES for each in parts
            )
        case _:
            for child in ast.iter_child_nodes(node):
                yield from strings_in(child)


@functools.cache
def messages():
    files = (ROOT / "src/anyrdma").rglob("*.py")
    return [text for file in files for text in strings_in(ast.parse(file.read_bytes()))]


def is_in_source(quotation):
    pattern = re.compile(".*".join(map(re.escape, quotation.split(VARIES))))
    return any(map(pattern.search, messages()))


def test_every_quoted_message_is_in_the_source():
    quoted = quotations()
    assert quoted
    assert [each for each in quoted if not is_in_source(each)] == []


def test_a_reworded_message_would_be_noticed():
    assert is_in_source("the peer at … has closed the stream")
    assert not is_in_source("the peer at … has shut the stream")


def test_nothing_says_to_fetch_anyrdma_from_an_index():
    pages = [page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    fetching = re.compile(r"pip install\W+anyrdma")
    assert [text for text in messages() + pages if fetching.search(text)] == []
