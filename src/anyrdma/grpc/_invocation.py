"""Calls a servicer's method, whichever of the shapes it has, and settles the call's status."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import aclosing
from inspect import isasyncgen, isasyncgenfunction, iscoroutinefunction
from typing import Any

import anyio
from grpc import StatusCode
from grpc.aio import EOF

from ._context import Context, Requests
from ._status import Status
from ._threaded import ThreadContext, run_method

_SHAPES = {
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


async def invoke(context: Context, threads: anyio.CapacityLimiter) -> None:
    handler = context._handler
    shape = _SHAPES[handler.request_streaming, handler.response_streaming]
    method: Callable[..., Any] = getattr(handler, shape)
    request = EOF
    if not handler.request_streaming and (request := await context._receive()) is EOF:
        context._fail(Status(StatusCode.INTERNAL, "the client sent no request"))

    if iscoroutinefunction(method) or isasyncgenfunction(method):
        result = method(Requests(context) if request is EOF else request, context)
        if isasyncgen(result):
            async with aclosing(result):
                async for response in result:
                    await context.write(response)
        else:
            result = await result
    else:
        # A thread cannot be interrupted, and must not be left behind: it learns from its context.
        context._stream.interruptions.clear()
        result = await anyio.to_thread.run_sync(
            run_method, method, request, ThreadContext(context), limiter=threads
        )

    status = context._status()
    if not handler.response_streaming and status.code is StatusCode.OK:
        context._send(result)
    context._stream.conclude(status)
