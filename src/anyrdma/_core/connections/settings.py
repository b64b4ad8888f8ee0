"""Checking the options and the domain that a connection is to be made with."""

from __future__ import annotations

from ..._model.options import Options, Traffic, check_for_tcp, with_environment
from ..._model.provider import Device, QueueShape
from ..memory.domain import Domain
from ..running.runtime import Runtime

_DEFAULTS = Options()
_DEFAULT_READS = 16
_DEFAULT_ELEMENTS = 8


def check_settings(
    runtime: Runtime, options: Options | None, domain: Domain | None, default: Options | None = None
) -> Options:
    """Check the arguments that all ways to connect take, and return the options to use."""
    runtime.check_open()
    if domain is not None:
        if not isinstance(domain, Domain):
            raise TypeError(f"domain must come from fabric.open_domain(), not be {domain!r}")
        if domain._runtime is not runtime:
            raise ValueError("the domain belongs to another fabric")
        domain._check_open()
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"options must be an anyrdma.Options, not {options!r}")
    return default if options is None and default else with_environment(options or _DEFAULTS)


def traffic_of(options: Options) -> Traffic:
    return Traffic(
        traffic_class=options.traffic_class,
        service_level=options.service_level,
        partition_key=options.partition_key,
        ack_timeout=options.ack_timeout,
        retries=options.retries,
    )


def queue_shape(
    options: Options, device: Device, depths: tuple[int, int] | None = None
) -> QueueShape:
    """Return the queue pair that ``options`` ask for, or say which one ``device`` cannot meet.

    A stream passes its own send and receive depth. Its sends complete without waking anybody.
    """
    limits = device.limits
    send_depth, receive_depth = depths or (options.send_depth, options.receive_depth)
    shape = QueueShape(
        send_depth=send_depth,
        receive_depth=receive_depth,
        elements=options.max_elements or min(_DEFAULT_ELEMENTS, limits.elements),
        reads=options.max_reads or min(_DEFAULT_READS, limits.reads),
        quiet_sends=depths is not None,
        traffic=traffic_of(options),
    )
    if limits.over_tcp:
        check_for_tcp(shape.traffic, device.name)
    reserved = send_depth - options.send_depth
    for name, value, most in (
        ("send_depth", options.send_depth, limits.queue_depth - reserved),
        ("receive_depth", receive_depth, limits.queue_depth),
        ("max_elements", shape.elements, limits.elements),
        ("max_reads", shape.reads, limits.reads),
        ("max_message_size", options.max_message_size, limits.message_size),
    ):
        if value > most:
            raise ValueError(f"Options.{name} is {value}, and {device.name} allows at most {most}")
    return shape
