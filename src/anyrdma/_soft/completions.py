"""A queue pair's completions, and the queue slots that polling them frees."""

from .._model.provider import Completion


class CompletionQueue:
    __slots__ = ("entries", "receive_slots", "send_slots")

    def __init__(self) -> None:
        self.entries: list[Completion] = []
        self.send_slots = 0
        self.receive_slots = 0
