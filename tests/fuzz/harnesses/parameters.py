"""The command's addresses, sizes and times: a usage error, or a value that reads back the same."""

import math

import click

from anyrdma._cli.parameters import AddressType, SecondsType, SizeType, format_size

SEEDS = [b"a.example:80", b"[fe80::1%eth0]:7", b"::1", b"*:9", b"10.0.0.1", b"1.5 MiB", b"200ms"]


def check(data: bytes) -> None:
    # As Python decodes a command line.
    text = data.decode(errors="surrogateescape")
    for verify in _address, _size, _seconds:
        verify(text)


def _address(text: str) -> None:
    try:
        address = AddressType(1).convert(text, None, None)
    except click.BadParameter:
        return
    assert 0 <= address.port <= 65535
    assert AddressType(2).convert(str(address), None, None) == address


def _size(text: str) -> None:
    try:
        size = SizeType().convert(text, None, None)
    except click.BadParameter:
        return
    assert SizeType().convert(format_size(size), None, None) == size


def _seconds(text: str) -> None:
    try:
        seconds = SecondsType().convert(text, None, None)
    except click.BadParameter:
        return
    assert 0 < seconds < math.inf
