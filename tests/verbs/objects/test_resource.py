"""Children keep their parents alive, whatever the order of closing."""

import itertools
import subprocess
import sys

import pytest

from anyrdma._model.errors import RdmaError
from anyrdma._verbs.objects.resource import Resource


class Node(Resource):
    def __init__(self, destroyed, *parents, fails=False):
        self.destroyed = destroyed
        with self._creating(*parents):
            if fails:
                raise MemoryError

    def _destroy(self):
        self.destroyed.append(self)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_children_are_destroyed_first_and_once(order):
    destroyed = []
    channel = Node(destroyed)
    queue = Node(destroyed, channel)
    pair = Node(destroyed, queue, channel)
    nodes = [pair, queue, channel]
    for index in order:
        nodes[index].close()
        nodes[index].close()
    assert destroyed == nodes


def test_a_failed_child_lets_go_and_a_closed_parent_takes_no_more():
    destroyed = []
    with Node(destroyed) as parent, pytest.raises(MemoryError):
        Node(destroyed, parent, fails=True)
    assert destroyed == [parent]
    with pytest.raises(RdmaError, match="closed"):
        Node(destroyed, parent)


def test_what_is_still_open_at_exit_is_reported():
    program = """
from anyrdma._verbs.objects.resource import Resource

class Forgotten(Resource):
    def __init__(self):
        with self._creating():
            self._destroy = lambda: None

Forgotten()
Forgotten().close()
"""
    command = [sys.executable, "-W", "always", "-c", program]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert errors.count("ResourceWarning: unclosed Forgotten") == 1
