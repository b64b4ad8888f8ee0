"""The records of Dask's comms: a RecordError, or a table that survives a round trip."""

from anyrdma import RemoteMemoryRegion
from anyrdma.dask import _records as records

SEEDS = [
    records.encode_message([records.Frame(3), records.Frame(64, RemoteMemoryRegion(4096, 64, 7))]),
    records.encode_answer([1, 2]),
    records.encode_rest(),
]


def check(data: bytes) -> None:
    start = records.HEADER.size
    try:
        kind, count, size = records.decode_header(data[:start].ljust(start, b"\0"))
        if len(table := data[start : start + size]) < size:
            return
        if kind is records.Kind.MESSAGE:
            frames = records.decode_message(count, table)
            assert records.decode_message(count, records.encode_message(frames)[start:]) == frames
        elif kind is records.Kind.ANSWER:
            assert records.encode_answer(records.decode_answer(count, table))[start:] == table
    except records.RecordError:
        pass
