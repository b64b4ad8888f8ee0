"""Reads the compression flag of each message that passes, which gRPC's API does not show."""

from collections import defaultdict
from dataclasses import dataclass, field

from anyio.abc import ByteStream

PREFACE_SIZE = 24
DATA, PADDED = 0, 8


class FlagReader:
    """Follows one direction of an HTTP/2 connection, and appends to `flags`."""

    def __init__(self, flags, skip):
        self.flags, self.skip = flags, skip
        self.frames = bytearray()
        self.streams = defaultdict(bytearray)

    def feed(self, data):
        frames = self.frames
        frames += data[self.skip :]
        self.skip = max(0, self.skip - len(data))
        while len(frames) >= (end := 9 + int.from_bytes(frames[:3])):
            if frames[3] == DATA:
                assert not frames[4] & PADDED
                messages = self.streams[bytes(frames[5:9])]
                messages += frames[9:end]
                while len(messages) >= (size := 5 + int.from_bytes(messages[1:5])):
                    self.flags.append(messages[0])
                    del messages[:size]
            del frames[:end]


class TappedStream(ByteStream):
    def __init__(self, stream, sent, received):
        self.stream, self.sent, self.received = stream, sent, received

    async def send(self, item):
        self.sent.feed(item)
        await self.stream.send(item)

    async def receive(self, max_bytes=65536):
        data = await self.stream.receive(max_bytes)
        self.received.feed(data)
        return data

    async def send_eof(self):
        await self.stream.send_eof()

    async def aclose(self):
        await self.stream.aclose()

    @property
    def extra_attributes(self):
        return self.stream.extra_attributes


@dataclass
class Tap:
    """Stands in for the connectable or the listener that it is given."""

    inner: object
    requests: list = field(default_factory=list)
    responses: list = field(default_factory=list)

    def _readers(self):
        return FlagReader(self.requests, PREFACE_SIZE), FlagReader(self.responses, 0)

    async def connect(self):
        return TappedStream(await self.inner.connect(), *self._readers())

    async def serve(self, handler, task_group=None):
        async def handle(stream):
            await handler(TappedStream(stream, *reversed(self._readers())))

        await self.inner.serve(handle, task_group)

    async def aclose(self):
        await self.inner.aclose()

    def check(self, expected):
        """Check the flags since the last check. With no expectation, none may be set."""
        if expected is None:
            assert not any(self.requests + self.responses)
        else:
            assert (self.requests, self.responses) == expected
        self.requests.clear()
        self.responses.clear()
