"""The headers of Dask's records: a RecordError, or a header that survives a round trip."""

from anyrdma.dask import _frames as records

SEEDS = [records.encode_head(records.Kind.MESSAGE, [3, 64]), records.encode_head(records.Kind.DONE)]


def check(data: bytes) -> None:
    header = data[: records.HEADER.size].ljust(records.HEADER.size, b"\0")
    try:
        kind, count = records.decode_header(header)
    except records.RecordError:
        return
    if count < 1000:
        assert records.encode_head(kind, [0] * count) == header + bytes(8 * count)
