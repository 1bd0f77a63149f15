"""The `[metrics]` table."""

import re
from typing import Annotated, NamedTuple

from msgspec import Struct

from trtd.config.decoder import Parse

_LABEL = r"[A-Za-z0-9_-]{1,63}"
_ADDRESS = re.compile(rf"(?:({_LABEL}(?:\.{_LABEL})*)|\[([0-9A-Fa-f:.]+)\]):([0-9]{{1,5}})")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: object) -> Address:
    """The host is never implied, so that nobody opens the port to a network by accident."""
    match = _ADDRESS.fullmatch(str(value).strip())
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise ValueError(
            f'"{value}" is not a host and port. Write one like "127.0.0.1:9464" or "[::1]:9464", '
            'or "0.0.0.0:9464" for every interface'
        )
    return Address(match[1] or match[2], int(match[3]))


class Metrics(Struct, frozen=True):
    listen: Annotated[Address, Parse(parse_address)] | None = None
    """Where to serve `/metrics`, `/healthz` and `/readyz`."""
    page: bool = False
    """Also serve the status page."""

    def __post_init__(self) -> None:
        if self.page and not self.listen:
            raise ValueError('the page needs an address. Add listen = "127.0.0.1:9464"')
