"""Keep hundreds of streams busy for a set time, and fail on a wrong byte, a hang or a leak.

Both ends run in this process. Each conversation is drawn from the seed and its own number, so a
seed repeats the conversations, though not their interleaving. Then the randomized test in
``transfers`` runs for as long.
"""

import argparse
import enum
import faulthandler
import gc
import itertools
import os
import random
import resource
import statistics
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio
from anyio.abc import SocketAttribute
from transfers.party import Settings
from transfers.storm import LAB_CABLES, LAB_RAILS, SOFT_RAILS, Storm

import anyrdma

LONGEST = 4 << 20
NUMBER_SIZE = 8
REPORTS = 20
#: The allocator keeps some of what a burst of long messages needed.
MEMORY_SLACK = 32 << 20
#: In seconds. A stream that has been quiet for this long must be back to its first buffers.
SHRINK_TIME = 30
BUFFER_SIZES = (None, None, None, 32 << 10, 300_000, 4 << 20)
WINDOWS = (6 << 20, 6 << 20, 64 << 10, 1_000_000)


class SoakError(Exception):
    """A wrong byte, a hang or a leak."""


class Kind(enum.Enum):
    ECHO = "echoed, and ended with send_eof"
    IMPATIENT = "echoed, with receives cancelled"
    UPLOAD = "closed straight after the last send"
    ABANDONED = "cancelled at a random moment"
    DROPPED = "aborted by the server"


@dataclass
class Conversation:
    number: int
    kind: Kind
    payload: memoryview
    dice: random.Random
    served: anyio.Event = field(default_factory=anyio.Event)
    #: How many bytes both ends have checked. With many streams a long conversation is slow, so
    #: only one that has stopped counts as hung.
    progress: int = 0

    async def watch(self, patience: float) -> None:
        """Raise if nothing is checked for ``patience`` seconds. The caller cancels this."""
        seen = None
        while seen != self.progress:
            seen = self.progress
            await anyio.sleep(patience)
        raise SoakError(f"{self} hung for {patience} s, after {seen} bytes")

    def size(self, largest: int) -> int:
        """Draw a size, with every order of magnitude as likely as any other."""
        return int(largest ** self.dice.random())

    async def send(self, stream: anyrdma.RdmaStream, data: bytes) -> None:
        """Send all of ``data``, in either of the two ways."""
        if self.dice.random() < 0.5:
            await stream.send(data)
            return
        rest = memoryview(data)
        while rest:
            await stream.wait_send_might_not_block()
            rest = rest[stream.send_nowait(rest) :]

    async def receive(self, stream: anyrdma.RdmaStream) -> bytes:
        """Receive some bytes, in either of the two ways."""
        if self.dice.random() < 0.5:
            return await stream.receive(self.size(LONGEST))
        buffer = bytearray(self.size(LONGEST // 16))
        return bytes(memoryview(buffer)[: await stream.receive_into(buffer)])

    def check(self, chunk: bytes, position: int) -> int:
        end = position + len(chunk)
        if not chunk or chunk != self.payload[position:end].tobytes():
            raise SoakError(f"{self}: bytes {position} to {end} are wrong")
        self.progress += len(chunk)
        return end

    def check_complete(self, position: int) -> None:
        if position != len(self.payload):
            raise SoakError(f"{self}: the stream ended after {position} bytes")

    def __str__(self) -> str:
        return f"conversation {self.number} ({self.kind.name}, {len(self.payload)} bytes)"


@dataclass(frozen=True)
class Usage:
    memory: int
    objects: int
    descriptors: int
    pinned: int

    @classmethod
    def now(cls) -> "Usage":
        gc.collect()
        lines = Path("/proc/self/status").read_text().splitlines()
        sizes = {line.split()[0]: int(line.split()[1]) << 10 for line in lines if line[:2] == "Vm"}
        descriptors = len(os.listdir("/proc/self/fd"))
        return cls(sizes["VmRSS:"], len(gc.get_objects()), descriptors, sizes.get("VmPin:", 0))

    def __str__(self) -> str:
        return (
            f"{self.memory >> 20} MiB resident, {self.pinned >> 20} MiB pinned, "
            f"{self.objects} objects, {self.descriptors} descriptors"
        )


def vary(options: anyrdma.Options, dice: random.Random) -> anyrdma.Options:
    size, window = dice.choice(BUFFER_SIZES), dice.choice(WINDOWS)
    return replace(options, stream_buffer_size=size, stream_window=window)


def registered(stream: anyrdma.RdmaStream) -> int:
    return sum(region._length for region in stream._qp.domain._regions)


class Soak:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.noise = memoryview(random.Random(arguments.seed).randbytes(2 * LONGEST))
        self.numbers = itertools.count()
        self.current: dict[int, Conversation] = {}
        self.finished: Counter[Kind] = Counter()
        self.checked = 0
        #: How often a long-lived stream was seen to have grown, and to have shrunk again.
        self.growths = self.shrinkings = 0
        self.samples: list[Usage] = []

    async def run(self) -> None:
        host, patience = self.arguments.host, self.arguments.patience
        # A timeout would turn a hang into an ordinary error, so the watchdog must come first.
        long = 3 * patience
        options = anyrdma.Options(connect_timeout=long, close_timeout=long, handshake_timeout=long)
        async with anyrdma.open_fabric() as fabric, anyio.create_task_group() as background:
            listener = await fabric.listen(host, 0, options=options)
            port = listener.extra(SocketAttribute.local_port)
            background.start_soon(listener.serve, self.serve)
            background.start_soon(feed_watchdog, patience)
            deadline = anyio.current_time() + self.arguments.seconds

            async def keep_talking() -> None:
                while anyio.current_time() < deadline:
                    conversation = self.draw()
                    own = vary(options, conversation.dice)
                    async with anyio.create_task_group() as watchdog:
                        watchdog.start_soon(conversation.watch, patience)
                        await self.converse(conversation, fabric, port, own)
                        watchdog.cancel_scope.cancel()
                    del self.current[conversation.number]
                    self.finished[conversation.kind] += 1

            async with anyio.create_task_group() as clients:
                for _ in range(self.arguments.streams):
                    clients.start_soon(keep_talking)
                for number in range(self.arguments.streams // 20 + 1):
                    clients.start_soon(self.ebb_and_flow, number, fabric, options, deadline)
                await self.report_until(deadline)
            await listener.aclose()
            background.cancel_scope.cancel()

    async def ebb_and_flow(
        self, number: int, fabric: anyrdma.Fabric, options: anyrdma.Options, deadline: float
    ) -> None:
        """Keep one stream for the whole run, with bursts of bulk data between quiet spells."""
        host, dice = self.arguments.host, random.Random(f"{self.arguments.seed}/lasting/{number}")
        async with await fabric.listen(host, 0, options=options) as listener:
            port = listener.extra(SocketAttribute.local_port)
            ends = [await fabric.connect(host, port, vary(options, dice)), await listener.accept()]
        first = sum(map(registered, ends))
        while anyio.current_time() < deadline:
            for sender, receiver in dice.sample([ends, ends[::-1]], dice.randint(1, 2)):
                start = dice.randrange(LONGEST)
                payload = self.noise[start : start + dice.randrange(1, LONGEST)]
                await self.burst(
                    Conversation(-number, Kind.UPLOAD, payload, dice), sender, receiver
                )
            grown = sum(map(registered, ends)) > first
            # Shrinking takes from 5 to 17 s, so the next burst meets every stage of it.
            await anyio.sleep(dice.uniform(0, 20))
            self.growths += grown
            self.shrinkings += grown and sum(map(registered, ends)) == first
        await anyio.sleep_until(deadline)
        with anyio.move_on_after(SHRINK_TIME):
            while sum(map(registered, ends)) > first:  # noqa: ASYNC110 (nothing signals it)
                await anyio.sleep(0.5)
        if (last := sum(map(registered, ends))) != first:
            raise SoakError(f"a quiet stream has {last} bytes registered, and began with {first}")
        for end in ends:
            await end.aclose()

    async def burst(
        self, talk: Conversation, sender: anyrdma.RdmaStream, receiver: anyrdma.RdmaStream
    ) -> None:
        async with anyio.create_task_group() as watchdog:
            watchdog.start_soon(talk.watch, self.arguments.patience)
            async with anyio.create_task_group() as halves:
                halves.start_soon(self.send, talk, sender)
                position = 0
                while position < len(talk.payload):
                    position = talk.check(await talk.receive(receiver), position)
            watchdog.cancel_scope.cancel()
        self.checked += position

    def draw(self) -> Conversation:
        number = next(self.numbers)
        dice = random.Random(f"{self.arguments.seed}/{number}")
        start, length = dice.randrange(LONGEST), int(LONGEST ** dice.random())
        payload = self.noise[start : start + length]
        self.current[number] = Conversation(number, dice.choice(list(Kind)), payload, dice)
        return self.current[number]

    async def converse(
        self, talk: Conversation, fabric: anyrdma.Fabric, port: int, options: anyrdma.Options
    ) -> None:
        # From 0.1 ms to 10 s, so that the cancellation meets every stage under any load.
        delay = talk.size(100_000) / 10_000 if talk.kind is Kind.ABANDONED else None
        with anyio.move_on_after(delay):
            async with await fabric.connect(self.arguments.host, port, options=options) as stream:
                await stream.send(talk.number.to_bytes(NUMBER_SIZE, "big"))
                async with anyio.create_task_group() as halves:
                    halves.start_soon(self.send, talk, stream)
                    if talk.kind is not Kind.UPLOAD:
                        halves.start_soon(self.receive_echo, talk, stream)
        if talk.kind is not Kind.ABANDONED:
            await talk.served.wait()

    async def send(self, talk: Conversation, stream: anyrdma.RdmaStream) -> None:
        position = 0
        expected = [anyio.BrokenResourceError] if talk.kind is Kind.DROPPED else []
        with suppress(*expected):
            while position < len(talk.payload):
                end = position + talk.size(LONGEST)
                await talk.send(stream, talk.payload[position:end].tobytes())
                position = end
            if talk.kind is not Kind.UPLOAD:
                await stream.send_eof()

    async def receive_echo(self, talk: Conversation, stream: anyrdma.RdmaStream) -> None:
        position = 0
        try:
            while True:
                hasty = talk.kind is Kind.IMPATIENT and talk.dice.random() < 0.5
                with anyio.move_on_after(talk.dice.random() / 200 if hasty else None):
                    chunk = await talk.receive(stream)
                    position = talk.check(chunk, position)
                    self.checked += len(chunk)
        except anyio.EndOfStream:
            if talk.kind is Kind.DROPPED:
                raise SoakError(f"{talk}: an abort looked like the end of the stream") from None
            talk.check_complete(position)
        except anyio.BrokenResourceError:
            if talk.kind is not Kind.DROPPED:
                raise

    async def serve(self, stream: anyrdma.RdmaStream) -> None:
        # A client that is cancelled this early ends the handler with an error that serve survives.
        number = b""
        while len(number) < NUMBER_SIZE:
            number += await stream.receive(NUMBER_SIZE - len(number))
        talk = self.current.get(int.from_bytes(number, "big"))
        if talk is None:
            return
        limit = talk.size(len(talk.payload)) if talk.kind is Kind.DROPPED else None
        position = 0
        try:
            async for chunk in stream:
                position = talk.check(chunk, position)
                self.checked += len(chunk)
                if limit is not None and position >= limit:
                    await anyio.aclose_forcefully(stream)
                    break
                if talk.kind is not Kind.UPLOAD:
                    await stream.send(chunk)
            else:
                if talk.kind is not Kind.ABANDONED:
                    talk.check_complete(position)
        except anyio.BrokenResourceError as error:
            if talk.kind is not Kind.ABANDONED:
                raise SoakError(f"{talk}: the stream broke after {position} bytes") from error
        talk.served.set()

    async def report_until(self, deadline: float) -> None:
        seconds = self.arguments.seconds
        for report in range(1, REPORTS + 1):
            await anyio.sleep_until(deadline - seconds * (1 - report / REPORTS))
            self.samples.append(Usage.now())
            print(
                f"{anyio.current_time() - deadline + seconds:5.0f} s: "
                f"{self.finished.total()} conversations, {self.checked >> 20} MiB checked; "
                f"{self.samples[-1]}",
                flush=True,
            )


async def feed_watchdog(patience: float) -> None:
    """Have a thread end the process if the event loop, or the final closing, gets stuck."""
    while True:
        faulthandler.dump_traceback_later(2 * patience, exit=True)
        await anyio.sleep(1)


def check_flat(samples: list[Usage], at_once: int) -> None:
    """Compare the last quarter of the run with the second. The first is for warming up."""
    quarter = REPORTS // 4
    slack = {"memory": MEMORY_SLACK, "objects": 100 * at_once, "descriptors": at_once}
    for name, allowed in slack.items():
        values = [getattr(sample, name) for sample in samples]
        early = max(values[quarter : 2 * quarter])
        late = statistics.median(values[-quarter:])
        if late > 1.1 * early + allowed:
            raise SoakError(f"{name} grew from {early} to {late}")


async def connect_once(host: str) -> None:
    async with anyrdma.open_fabric() as fabric:
        listener = await fabric.listen(host, 0)
        await fabric.connect(host, listener.extra(SocketAttribute.local_port))


def soak_streams(arguments: argparse.Namespace) -> None:
    soak = Soak(arguments)
    anyio.run(soak.run, backend=arguments.backend)
    for kind in Kind:
        print(f"{soak.finished[kind]:8} {kind.value}")
    print(f"long-lived streams grew {soak.growths} times, and shrank {soak.shrinkings} times")
    check_flat(soak.samples, arguments.streams)
    if not soak.growths:
        sys.exit("no long-lived stream grew, so shrinking went untested")


def soak_transfers(arguments: argparse.Namespace) -> None:
    """On ``soft``, half of the time goes to TCP and half to shared memory."""
    ways = [False, True] if arguments.host == "127.0.0.1" else [False]
    for shared_memory in ways:
        print("through shared memory" if shared_memory else "over rails", flush=True)
        run_storm(arguments, arguments.seconds / len(ways), shared_memory=shared_memory)


def run_storm(arguments: argparse.Namespace, length: float, *, shared_memory: bool) -> None:
    host, room, lanes = arguments.host, LONGEST, 6
    rails: tuple[str | None, str | None] = None, None
    cables: tuple[tuple[str, str], ...] = ()
    if os.environ.get("RDMA_LAB") == "1":
        room, lanes = 1200 << 10, 3
        if host == "192.0.2.2":
            host, rails, cables = "127.0.0.1", LAB_RAILS, LAB_CABLES
    elif host == "127.0.0.1":
        rails = SOFT_RAILS
    seed, backend, patience = arguments.seed, arguments.backend, arguments.patience
    settings = Settings(seed, host, "auto", rails, backend, room, lanes, patience, shared_memory)
    storm = Storm(settings, cables=cables)
    samples: list[Usage] = []

    async def run() -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(feed_watchdog, patience)
            tasks.start_soon(report)
            await storm.run(lambda: len(samples) == REPORTS)
            tasks.cancel_scope.cancel()

    async def report() -> None:
        start = anyio.current_time()
        for number in range(1, REPORTS + 1):
            await anyio.sleep_until(start + length * number / REPORTS)
            samples.append(Usage.now())
            seconds, reads = anyio.current_time() - start, storm.tally["read succeeded"]
            print(f"{seconds:5.0f} s: {reads} reads checked; {samples[-1]}", flush=True)

    anyio.run(run, backend=backend)
    for event, count in sorted(storm.tally.items()):
        print(f"{count:8} {event}")
    # Each of the three parties in this process sends and reads on every lane.
    check_flat(samples, 6 * lanes)
    count, event = storm.rarest()
    if not count:
        sys.exit(f'the run was too short to see one "{event}"')


SOAKS = {"streams": soak_streams, "transfers": soak_transfers}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="how long each part runs")
    parser.add_argument("--only", nargs="+", choices=SOAKS, default=[*SOAKS], help="which parts")
    parser.add_argument("--host", default="127.0.0.1", help="a local address; it picks the device")
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    parser.add_argument("--streams", type=int, default=200, help="conversations at a time")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--patience", type=float, default=180, help="seconds without progress")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    given = vars(arguments) | {"only": " ".join(arguments.only)}
    print(*(f"--{name} {value}" for name, value in given.items()), flush=True)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # librdmacm keeps each device open from its first use until the process ends.
    anyio.run(connect_once, arguments.host, backend=arguments.backend)
    for part in arguments.only:
        before = Usage.now()
        SOAKS[part](arguments)
        faulthandler.cancel_dump_traceback_later()
        after = Usage.now()
        print(f"before {part}: {before}\nafter {part}:  {after}")
        if after.descriptors > before.descriptors or after.pinned > before.pinned:
            sys.exit("descriptors or pinned pages outlived the fabric")
    print("no wrong byte, hang or leak")


if __name__ == "__main__":
    main()
