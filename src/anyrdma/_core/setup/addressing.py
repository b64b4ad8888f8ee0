"""From a host name to addresses, and from an address to a provider."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar, checkpoint

from ..._model.addresses import Address
from ..._model.errors import UnsupportedError
from ..._model.provider import Device, ProviderKind
from ..._util.fields import unsigned
from ..._util.interfaces import Host
from ..._util.peer_log import logger, tcp_is_intended
from ..._util.typed import variable
from ..memory.domain import Domain
from ..running.reactor import Reactor
from ..running.runtime import Runtime

_T = TypeVar("_T")

#: One thread is enough, and the default limiter's may all be waiting for the very task that asks.
_asking = RunVar[anyio.CapacityLimiter]("anyrdma asking")
#: Whether the process has been warned that it takes TCP beside an idle device.
_warned = False


# The core names the providers only here. Each is imported on first use.
@cache
def preferred() -> ProviderKind:
    """Return what ``auto`` takes for every address that this provider can serve."""
    from ..._verbs.kind import VerbsKind

    return VerbsKind()


@cache
def fallback() -> ProviderKind:
    """Return what ``auto`` takes otherwise. This one serves any address."""
    from ..._soft.kind import SoftKind

    return SoftKind()


def by_name() -> dict[str, ProviderKind]:
    return {kind.name: kind for kind in (preferred(), fallback())}


async def ask(kind: ProviderKind, question: Callable[[], _T]) -> _T:
    """Ask about the host's devices, in a thread if drivers and the kernel's locks can delay it."""
    if kind.may_block():
        if (limiter := _asking.get(None)) is None:
            _asking.set(limiter := anyio.CapacityLimiter(1))
        # RuntimeError means that no thread could be started.
        with suppress(RuntimeError):
            return await anyio.to_thread.run_sync(question, limiter=limiter)
    return question()


def provider_setting(provider: str | None) -> str:
    """Return the provider that the argument, or else the environment, asks for."""
    source = "provider"
    if provider is None:
        source = "ANYRDMA_PROVIDER"
        provider = variable(source).lower() or "auto"
    if provider not in ("auto", *by_name()):
        raise ValueError(f"{source} must be 'auto', 'verbs' or 'soft', not {provider!r}")
    return provider


def check_address(host: Host, port: int) -> tuple[str, int]:
    """Return the host's name and the port, if they could be an address."""
    port = unsigned("port", port, 16)
    if not isinstance(host, Host):
        raise TypeError(f"host must be a string or an IP address, not {host!r}")
    name = str(host)
    if name.startswith("[") and name.endswith("]"):
        name = name[1:-1]
    if not name or ":" in name:
        try:
            ipaddress.IPv6Address(name)
        except ValueError:
            message = f"{name!r} is no host name or IP address; pass the port by itself"
            raise ValueError(message) from None
    return name, port


async def resolve(host: Host, port: int) -> list[Address]:
    """Return the addresses of ``host``, IPv4 first."""
    name, port = check_address(host, port)
    try:
        literal = ipaddress.ip_address(name)
    except ValueError:
        pass
    else:
        await checkpoint()
        return [Address(str(getattr(literal, "ipv4_mapped", None) or literal), port)]

    try:
        found = await anyio.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise socket.gaierror(error.errno, f"cannot resolve {name!r}: {error.strerror}") from None
    addresses = dict.fromkeys(Address(str(entry[4][0]), port) for entry in found)
    return sorted(addresses, key=lambda address: address.family != socket.AF_INET)


@dataclass(frozen=True, slots=True)
class ProviderChoice:
    """What :func:`choose_provider` returns."""

    #: ``"verbs"`` or ``"soft"``.
    provider: str
    #: The RDMA device that the address is on or is routed through, if there is one.
    device: str | None
    #: Why, as a clause that can follow "because".
    reason: str


async def _choose(setting: str, address: Address | None) -> ProviderChoice:
    """Apply the ``auto`` rule. No address stands for the whole host."""
    coverage = await ask(preferred(), partial(preferred().coverage, address))
    if setting != "auto":
        return ProviderChoice(setting, coverage.device, f"the provider is set to {setting}")
    kind = fallback() if coverage.device is None else preferred()
    return ProviderChoice(kind.name, coverage.device, coverage.reason)


async def choose_provider(host: Host | None = None, provider: str | None = None) -> ProviderChoice:
    """Say which provider a fabric would take for ``host``, or for this whole machine, and why.

    :param provider: as for :func:`open_fabric`
    """
    setting = provider_setting(provider)
    await checkpoint()
    return await _choose(setting, None if host is None else (await resolve(host, 0))[0])


async def _provider_for(runtime: Runtime, address: Address | None) -> ProviderKind:
    if runtime.provider != "auto":
        return by_name()[runtime.provider]
    choice = await _choose("auto", address)
    kind = by_name()[choice.provider]
    if kind is fallback():
        if not runtime.explained_fallback:
            runtime.explained_fallback = True
            logger.info("using the soft provider (iWARP over TCP), because %s", choice.reason)
        if address is not None and not (address.is_loopback or address.is_wildcard):
            await _warn_of_idle_device(choice.reason)
    return kind


async def _warn_of_idle_device(reason: str) -> None:
    global _warned
    if _warned or tcp_is_intended.get():
        return
    device = await ask(preferred(), preferred().active_device)
    if device is not None and not _warned:
        _warned = True
        logger.warning(
            "data will go over TCP although the RDMA device %s is active, because %s; use "
            "addresses on the device's network, which `anyrdma doctor` shows, or set "
            "ANYRDMA_PROVIDER=soft if TCP is what you want",
            device,
            reason,
        )


async def _open(runtime: Runtime, kind: ProviderKind) -> Reactor:
    if not kind.is_loaded():
        await ask(kind, kind.load)
    return runtime.reactor(kind)


async def reactor_for(runtime: Runtime, address: Address, domain: Domain | None) -> Reactor:
    if domain is not None:
        return domain._reactor
    return await _open(runtime, await _provider_for(runtime, address))


async def places_to_listen(
    runtime: Runtime, host: Host | None, port: int, domain: Domain | None
) -> list[tuple[Reactor, Address]]:
    """Return each address that ``host`` stands for, with the reactor that is to listen there."""
    if host is None or host == "":
        addresses = await resolve("0.0.0.0", port) + await resolve("::", port)
    else:
        addresses = await resolve(host, port)
    places = [(await reactor_for(runtime, address, domain), address) for address in addresses]
    if runtime.provider == "auto" and domain is None:
        places += [
            (other, address)
            for reactor, address in places
            if address.is_wildcard and (other := await _other_reactor(runtime, reactor))
        ]
    await checkpoint()
    runtime.check_open()
    return places


async def _other_reactor(runtime: Runtime, chosen: Reactor) -> Reactor | None:
    """Return who else listens on a wildcard, so that a peer is served whichever way it comes."""
    if chosen.kind is not fallback():
        return runtime.reactor(fallback())
    # No device has an address yet, but one may get one. Until then nothing depends on them.
    if await ask(preferred(), preferred().device_names):
        try:
            return await _open(runtime, preferred())
        except OSError as error:
            logger.debug("a wildcard listener goes without the devices: %s", error)
    return None


async def find_device(
    runtime: Runtime, name: str | None, host: Host | None
) -> tuple[Reactor, Device]:
    """Return the device with that name, or the one for that address, or else the first."""
    if name is not None and host is not None:
        raise ValueError("pass either device or address, not both")
    address = None if host is None else (await resolve(host, 0))[0]
    if address is not None and address.is_wildcard:
        address = None
    if name is not None and runtime.provider == "auto":
        kind = fallback() if name in fallback().device_names() else preferred()
    else:
        kind = await _provider_for(runtime, address)
    reactor = await _open(runtime, kind)
    if address is not None:
        coverage = await ask(kind, partial(kind.coverage, address))
        runtime.check_open()
        if (name := coverage.device) is None:
            raise UnsupportedError(coverage.reason)
    return reactor, reactor.provider.open_device(name)
