"""Setting a stream up: from a link, through the two greetings, to the connecting side's HELLO.

The connecting side makes its driver only once it has the reply, since nothing is sent to it before
its HELLO.
"""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import Final

from .._core.connections.queue_pair import ManagedQueuePair
from .._core.connections.states import State
from .._core.memory.domain import Domain
from .._core.running.runtime import Runtime
from .._core.setup.connecting import Way, connect, find_route
from .._core.setup.listening import Request
from .._model.errors import RdmaError
from .._model.options import Options
from .._util.patience import Countdown, wait_for_peer
from .driver import StreamDriver
from .protocol import StreamProtocol
from .sizes import Sizes, choose_sizes, queue_depths
from .wire import SHRINK, Greeting

#: A device that takes messages of this length inline needs no send buffers.
_LONG_INLINE: Final = 32 * 1024
#: How often to start again because the listener gave up while our own event loop stalled.
_RESTARTS: Final = 2
#: In seconds. No listener is expected to give up on a peer sooner than this.
_MOMENT: Final = 0.02
#: In seconds. After an attempt of this length, it is worth a round trip to see that it succeeded.
_LATE: Final = 1.0
#: In seconds. An iWARP driver that times out sooner has not merely tired of waiting for its turn.
_LEAST_DRIVER_TIMEOUT: Final = 1.0


def _sizes(qp: ManagedQueuePair) -> Sizes:
    return choose_sizes(qp.options, qp.device, send_buffers=qp.queue.max_inline < _LONG_INLINE)


def _start(
    qp: ManagedQueuePair, peer: Greeting, on_hello: Callable[[], None] | None = None
) -> tuple[StreamDriver, Greeting]:
    """Post the receives. Return the driver, and what it offers to the peer."""
    sizes = _sizes(qp)
    own = sizes.greeting(qp.options)
    protocol = StreamProtocol(own, peer, connecting=on_hello is None)
    return StreamDriver(qp, protocol, sizes, on_hello), own


async def connect_stream(
    runtime: Runtime, way: Way, options: Options, domain: Domain | None
) -> StreamDriver:
    reactor = await way.reactor(runtime, domain)
    clock = runtime.loop.time
    restarts, spent = 0, 0.0
    while True:
        link = await find_route(runtime, reactor, way, options, domain)
        qp = ManagedQueuePair(runtime, reactor, link, options, domain, depths=queue_depths(options))
        start = clock()
        try:
            request = _sizes(qp).greeting(options)
            try:
                await connect(qp, request.to_bytes(), spent)
            except TimeoutError:
                # siw waits only 10 s for a busy listener, whatever connect_timeout says.
                took = clock() - start
                spent += took
                if not link.connect_blocks or took < _LEAST_DRIVER_TIMEOUT:
                    raise
                if spent >= options.connect_timeout:
                    raise
            except ConnectionResetError:
                # On InfiniBand and RoCE this is how a listener that has given up shows.
                if restarts == _RESTARTS:
                    raise
                restarts += 1
            except RdmaError as error:
                # The listener's MTU is smaller than ours, and the provider has taken note.
                if error.errno != errno.EMSGSIZE or restarts == _RESTARTS:
                    raise
                restarts += 1
            else:
                if clock() - start > _MOMENT:
                    reactor.catch_up(clock() - _MOMENT)
                with reactor.naming_errors(f"connect to {way.address}"):
                    peer = Greeting.from_bytes(qp.peer_private_data, is_reply=True)
                    if not qp.state.ended:
                        driver = _start(qp, peer)[0]
                        took = clock() - start
                        left = options.connect_timeout - spent - took
                        if took < _LATE or await _was_hello_in_time(driver, max(left, _LATE)):
                            return driver
                    # The listener's program never saw this stream, so another can take its place.
                    if restarts == _RESTARTS or qp.state.closed:
                        raise qp.connection_error()
                restarts += 1
        except BaseException:
            qp.abort()
            raise
        qp.abort()


async def _was_hello_in_time(driver: StreamDriver, seconds: float) -> bool:
    """Say whether the listener took HELLO, or gave up while that was on its way."""
    qp, protocol = driver.qp, driver.protocol
    # This is the one message that must be answered, and it is harmless on a new stream.
    protocol.send_control(SHRINK)
    driver.sender.flush()
    # Silence shows nothing, since a listener can stall between its last look and giving up.
    await wait_for_peer(
        qp, seconds, lambda: protocol.acknowledged > 0 or qp.state.ended, driver.wait_for_progress
    )
    return protocol.acknowledged > 0 or not qp.state.ended


class Handshake:
    """The accepting side of one stream, until its peer has said hello.

    :param on_done: called once, after ``answer``: when the peer says hello, or else at the end
    """

    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        peer: Greeting,
        options: Options,
        domain: Domain | None,
        on_done: Callable[[Handshake], None],
    ) -> None:
        """Take over the request's link, even on failure."""
        link = request.link
        self.qp = qp = ManagedQueuePair(
            runtime,
            request.reactor,
            link,
            options,
            domain,
            depths=queue_depths(options),
            peer_private_data=request.private_data,
        )
        self._on_done: Callable[[Handshake], None] | None = on_done
        self._countdowns: list[Countdown] = []
        try:
            self.driver, self._reply = _start(qp, peer, self._finish)
        except BaseException:
            qp.abort()
            raise

    def answer(self, promptly: float, on_slow: Callable[[], None]) -> None:
        """Accept the request. Call ``on_slow`` if hello takes more than ``promptly`` seconds."""
        qp = self.qp
        if qp.state.ended:
            self._finish()
            return
        qp.observe(self._on_state)
        self._countdowns = [
            Countdown(qp.runtime.timers, qp.reactor, promptly, on_slow),
            Countdown(qp.runtime.timers, qp.reactor, qp.options.handshake_timeout, self._give_up),
        ]
        try:
            qp.link.accept(self._reply.to_bytes())
        except OSError as error:
            qp.end(error)

    def _give_up(self) -> None:
        self.qp.reap()
        if self._on_done is not None:
            self.qp.end(TimeoutError("it did not say hello in time"))

    def _on_state(self, state: State) -> None:
        if state.ended:
            self._finish()

    def _finish(self) -> None:
        if self._on_done is not None:
            on_done, self._on_done = self._on_done, None
            while self._countdowns:
                self._countdowns.pop().cancel()
            on_done(self)
