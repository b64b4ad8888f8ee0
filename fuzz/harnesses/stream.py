"""The stream's greeting and messages: only ProtocolError, within the window, the bytes intact."""

from anyrdma._stream.protocol import DATA, HEADER, VERSION, Greeting, ProtocolError, StreamProtocol

from ._script import Script

_OWN = Greeting(slots=8, slot_size=40_008, window=128 * 1024)
_SIZES = (0, 1, 7, 1023, 1024, 5000, 40_000)
_PATTERN = bytes(range(251)) * 161

SEEDS = [bytes([side]) + _OWN.to_bytes() + bytes([0, 0, side ^ 1]) + bytes(30) for side in (0, 1)]


def check(data: bytes) -> None:
    script = Script(data)
    connecting = bool(script.number() & 1)
    try:
        peer = Greeting.from_bytes(script.take(16), is_reply=connecting)
    except ProtocolError:
        return
    end = StreamProtocol(_OWN, peer, connecting=connecting)
    unread = bytearray()
    while script:
        match script.number() % 8:
            case 0 | 1 | 2:
                messages = [_message(script) for _ in range(script.number() % 4 + 1)]
                try:
                    end.receive(*[memoryview(message) for message in messages])
                except ProtocolError:
                    return
                if not end.closing:
                    unread += b"".join(message[HEADER.size :] for message in messages)
            case 3 | 4 if end.buffered:
                most = script.pick((*_SIZES[1:], 1 << 20))
                chunk = end.read(most)
                assert type(chunk) is bytes
                assert 0 < len(chunk) <= most
                assert unread.startswith(chunk)
                del unread[: len(chunk)]
            case 5 if end.sendable() and not (end.eof_sent or end.closing):
                end.data_header(min(end.sendable(), script.number(2) + 1))
            case 6:
                end.send_eof()
            case 7:
                end.close()
                end.discard_input()
                unread.clear()
        while end.greeted and end.wants_control():
            end.control_message()
        assert end.buffered == len(unread) <= _OWN.window
        assert 0 <= end.slots <= peer.slots
        assert 0 <= end.window <= peer.window


def _message(script: Script) -> bytes:
    kind = script.number()
    if kind >= 0xF0:
        return script.take(script.number() % 16)
    kind %= 7
    header = HEADER.pack(VERSION, kind, script.number() % 4, script.usually(0, 4))
    if kind != DATA:
        return header
    start = script.number()
    return header + _PATTERN[start : start + script.pick(_SIZES)]
