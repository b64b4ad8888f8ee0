"""How a call ended."""

from __future__ import annotations

from typing import NamedTuple

from grpc import StatusCode


class Metadatum(NamedTuple):
    key: str
    value: str | bytes


class Status(NamedTuple):
    code: StatusCode
    details: str = ""
    metadata: tuple[Metadatum, ...] = ()


class StatusError(Exception):
    """Ends one call with a status. It never reaches a caller or a servicer."""

    def __init__(self, code: StatusCode, details: str) -> None:
        super().__init__(details)
        self.status = Status(code, details)
