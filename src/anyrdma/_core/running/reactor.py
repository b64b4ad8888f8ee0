"""An open provider, with a pump for each of its channels and a route for each link's events."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from anyio.abc import TaskGroup

from ..._model.errors import ConnectionRejectedError, WorkError, unexpected
from ..._model.provider import Channel, Link, LinkChange, LinkEvent, Listener, ProviderKind
from ..._util.event_loop import EventLoop
from ..._util.peer_log import logger
from ..._util.timers import Timers
from .pump import Pump

#: One fetch brings the news of at least this many links, if they have any.
_LINKS_PER_FETCH = 32
#: These cover the requests that the connection manager holds, which have no link yet.
_SPARE_FETCHES = 20


class Reactor:
    def __init__(
        self, kind: ProviderKind, loop: EventLoop, tasks: TaskGroup, timers: Timers, spin: float
    ) -> None:
        self.kind = kind
        self.provider = provider = kind.open()
        #: Who hears of each link and listener.
        self.routes: dict[Link | Listener, Callable[[LinkEvent], None]] = {}
        self._loop = loop
        self._tasks = tasks
        self._timers = timers
        self._spin = spin
        self._pumps: dict[Channel, Pump] = {}
        self._caught_up_at = -math.inf
        try:
            #: The pump that brings the news of links.
            self.pump = self.pump_for(provider.channel)
        except BaseException:
            provider.close()
            raise

    def pump_for(self, channel: Channel) -> Pump:
        pump = self._pumps.get(channel)
        if pump is None:
            pump = Pump(self._loop, self._tasks, self._timers, channel, self._spin, self._route)
            self._pumps[channel] = pump
        return pump

    def catch_up(self, moment: float) -> None:
        """Dispatch all that had arrived by ``moment``. No handler of news may call this."""
        if self._caught_up_at >= moment:
            return
        for pump in list(self._pumps.values()):
            # A busy channel is never empty, but its links take turns.
            pump.sleepers.catch_up(len(self.routes) // _LINKS_PER_FETCH + _SPARE_FETCHES)
        self._caught_up_at = self._loop.time()

    def release(self, link: Link | Listener) -> None:
        self.routes.pop(link, None)
        link.close()

    @contextmanager
    def naming_errors(self, attempt: str) -> Iterator[None]:
        """Add what was attempted, and with which provider, to the provider's errors."""
        try:
            yield
        except OSError as error:
            text = f"cannot {attempt} with the {self.provider.name} provider: "
            text += error.strerror or str(error)
            named: OSError
            if isinstance(error, ConnectionRejectedError):
                named = ConnectionRejectedError(text, error.private_data)
            elif isinstance(error, WorkError):
                named = WorkError(
                    text, error.status, error.request, vendor_error=error.vendor_error
                )
            else:
                kind = type(error)
                named = kind(text) if error.errno is None else kind(error.errno, text)
            raise named.with_traceback(error.__traceback__) from error.__cause__

    def _route(self, event: LinkEvent) -> None:
        try:
            handler = self.routes.get(event.listener or event.link)
            if handler is not None:
                handler(event)
            elif event.listener is not None:
                self.release(event.link)
        except Exception as error:
            logger.exception("handling news of a link failed unexpectedly")
            self.end_link(event.link, unexpected(error))

    def end_link(self, link: Link | Listener, cause: OSError) -> None:
        """Tell whoever has the link that it has ended, and close it even if they fail again."""
        with suppress(Exception):
            self.routes[link](LinkEvent(LinkChange.ENDED, link, error=cause))
        self.release(link)

    def after_fork(self) -> None:
        self.routes.clear()
        for pump in self._pumps.values():
            pump.after_fork()

    def stop(self) -> None:
        for pump in self._pumps.values():
            pump.stop()

    def close(self) -> None:
        for link in list(self.routes):
            self.release(link)
        for pump in self._pumps.values():
            pump.sleepers.close()
        self.provider.close()
