"""The `HOST:PORT` setting type for listeners."""

from typing import Annotated, NamedTuple

from proxy.config.model import ValueFormat


class Address(NamedTuple):
    """A TCP address. An IPv6 `host` is stored without brackets."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: object) -> Address:
    """Parse `HOST:PORT`. Raises ValueError."""
    host, _, port = str(value).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:9673 or [::]:9673")
    return Address(host.strip("[]"), int(port))


ListenAddress = Annotated[Address, ValueFormat(parse_address, "address", frozendict(type="string"))]
