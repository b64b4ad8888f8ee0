"""What can be asked of the ``soft`` provider without opening it."""

from .._model.addresses import Address
from .._model.provider import Coverage, Provider


class SoftKind:
    name = "soft"

    def may_block(self) -> bool:
        return False

    def active_device(self) -> str:
        return "soft"

    def source_on(self, device: str, peer: Address) -> None:
        return None

    def is_loaded(self) -> bool:
        return True

    def load(self) -> None:
        pass

    def device_names(self) -> list[str]:
        return ["soft"]

    def coverage(self, address: Address | None) -> Coverage:
        return Coverage("soft", "it runs over TCP, which reaches any address")

    def open(self) -> Provider:
        # Imported late, so that a program pays only for the provider that it uses.
        from .provider import SoftProvider

        return SoftProvider()
