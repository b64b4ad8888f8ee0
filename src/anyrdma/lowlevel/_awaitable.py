"""A completion queue that tasks can wait on."""

import anyio
from anyio.abc import ObjectReceiveStream
from anyio.lowlevel import checkpoint

from .._verbs.objects.completion_channel import CompletionChannel
from .._verbs.objects.completion_queue import Clock, CompletionQueue
from .._verbs.objects.completions import Completion
from .._verbs.objects.context import Context


class AsyncCompletionQueue(ObjectReceiveStream[Completion]):
    """A completion queue with a channel of its own, as an anyio stream of completions.

    Give :attr:`queue` to queue pairs. One task may wait at a time, and cancelling loses nothing.
    """

    def __init__(
        self,
        context: Context,
        depth: int,
        *,
        extended: bool = False,
        timestamps: Clock | None = None,
    ) -> None:
        self._channel = CompletionChannel(context)
        try:
            self.queue = CompletionQueue(
                self._channel, depth, extended=extended, timestamps=timestamps
            )
        except BaseException:
            self._channel.close()
            raise
        self._guard = anyio.ResourceGuard("waiting on")

    async def receive(self) -> Completion:
        """Wait for the next completion."""
        return (await self.receive_many(1))[0]

    async def receive_many(self, limit: int | None = None) -> list[Completion]:
        """Wait for a completion, and return all that there are, up to ``limit``."""
        with self._guard:
            await checkpoint()
            while not self.queue.closed:
                if completions := self.queue.poll(limit):
                    return completions
                # Arming covers only later completions, so an empty poll must follow it.
                self._channel.get_events()
                self.queue.arm()
                if completions := self.queue.poll(limit):
                    return completions
                await anyio.wait_readable(self._channel.fileno())
            raise anyio.ClosedResourceError("the completion queue is closed")

    async def aclose(self) -> None:
        """Close the queue and its channel. A waiting task gets ``ClosedResourceError``."""
        if not self._channel.closed:
            anyio.notify_closing(self._channel.fileno())
            self.queue.close()
            self._channel.close()
        await checkpoint()
