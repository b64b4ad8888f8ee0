"""MPA requests and replies: cutting the bytes changes nothing, and every answer is well formed."""

from contextlib import suppress

from anyrdma import ConnectionRejectedError, RdmaError
from anyrdma._soft import mpa
from anyrdma._soft.mpa import REPLY_KEY, REQUEST_KEY, Frame, FrameReader

SEEDS = [
    b"\1" + mpa.request(16, False, b"hello"),
    b"\7" + Frame(0x40, 1, None, b"").encode(REQUEST_KEY),
    b"\3" + Frame(0x12, 2, (0x8001, 0x4001), b"hi").encode(REPLY_KEY),
]
_READS = 16


def _read(key: bytes, data: bytes, step: int) -> Frame | None:
    reader = FrameReader(key)
    while data:
        assert 0 < reader.wanted <= 512
        count = min(step, reader.wanted)
        try:
            if frame := reader.feed(data[:count]):
                return frame
        except RdmaError:
            break
        data = data[count:]
    return None


def check(data: bytes) -> None:
    step, data = int.from_bytes(data[:1], "big") + 1, data[1:]
    for key in REQUEST_KEY, REPLY_KEY:
        frame = _read(key, data, step)
        assert frame == _read(key, data, len(data))
        if frame is None:
            continue
        assert data.startswith(frame.encode(key))
        if key == REPLY_KEY:
            with suppress(RdmaError, ConnectionRejectedError):
                assert 0 <= mpa.conclude(frame, _READS, False).reads_out <= _READS
            continue
        reply, terms = mpa.accept(frame, _READS, False, b"yes")
        assert 0 <= terms.reads_out <= _READS
        assert terms.reads_in <= mpa.MAX_READS
        for answer, text in (reply, b"yes"), (mpa.reject(frame, b"no"), b"no"):
            parsed = _read(REPLY_KEY, answer, step)
            assert parsed is not None
            assert (parsed.private_data, parsed.revision) == (text, frame.revision)
