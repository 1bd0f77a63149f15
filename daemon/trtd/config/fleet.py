"""The `[remote]` and `[pool]` tables."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from trtd.config.decoder import Parse
from trtd.config.keys import parse_public_key
from trtd.config.metrics import parse_address
from trtd.config.units import parse_period


def parse_url(value: object, schemes: tuple[str, ...], example: str) -> str:
    # No message repeats the value, which may be one that holds a secret.
    parts = urlsplit(str(value))
    if parts.scheme == "file":
        has_place = not parts.netloc and parts.path.startswith("/")
    else:
        has_place = bool(parts.netloc)
    if parts.scheme not in schemes or not has_place:
        raise ValueError(f"write a URL like {example}")
    # A "/" in a password ends the host early, which leaves something other than a port.
    has_user = "@" in parts.netloc or re.search(r":(?!\d*$)[^:\]]*$", parts.netloc)
    if has_user or parts.query or parts.fragment:
        raise ValueError(
            "it cannot hold a user, password or query, since it is shown in status and logs. "
            "Give credentials in the provider's environment variables"
        )
    return str(value).rstrip("/")


def parse_remote_url(value: object) -> str:
    example = '"s3://bucket/prefix", "gs://bucket", "az://container" or "file:///mnt/engines"'
    return parse_url(value, ("s3", "gs", "az", "file"), example)


def parse_endpoint(value: object) -> str:
    return parse_url(value, ("http", "https"), '"https://storage.example.com:9000"')


def parse_pool_address(value: object) -> str:
    try:
        return str(parse_address(value))
    except ValueError:
        raise ValueError('write a host and port, like "temporal.example.com:7233"') from None


def parse_host_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}", value):
        raise ValueError('use letters, digits, ".", "_" and "-", as in "gpu-17.example.com"')
    return value


class Remote(Struct, frozen=True):
    url: Annotated[str, Parse(parse_remote_url)] = ""
    """An `s3://`, `gs://`, `az://` or `file://` folder. Without it, the keys are only for
    archives."""
    endpoint: Annotated[str, Parse(parse_endpoint)] | None = None
    """Another server than the provider's."""
    mode: Literal["read-write", "read-only"] = "read-write"
    """`"read-only"` never uploads an engine."""
    signing_key: Path | None = None
    """A file from `trtd keygen`. This host signs with it, and trusts it."""
    trusted_keys: tuple[Annotated[str, Parse(parse_public_key)], ...] | None = None
    """More public keys to trust."""
    allow_unsigned: bool = False
    """Also take unsigned engines. A false signature is always refused."""
    share_private: bool = False
    """Also share private models and their engines."""
    report: bool = False
    """Keep a report in the remote, for `status --fleet`."""
    report_interval: Annotated[float, Parse(parse_period)] = 60.0
    """The longest time between reports."""
    host_name: Annotated[str, Parse(parse_host_name)] | None = None
    """The name in the report. Default: `TRTD_HOST_NAME`, or the machine's."""

    def __post_init__(self) -> None:
        if self.trusted_keys == ():
            raise ValueError("trusted_keys is empty. Add a public key, or remove it")
        is_for_archives = self.has_keys or self.allow_unsigned
        if not self.url and (self.endpoint or self.report or not is_for_archives):
            raise ValueError('the key "url" is required. Add it')
        if self.endpoint and self.url.startswith("file:"):
            raise ValueError("a file:// remote has no endpoint. Remove it")

    @property
    def folder(self) -> Path | None:
        parts = urlsplit(self.url)
        return Path(unquote(parts.path)) if parts.scheme == "file" else None

    @property
    def has_keys(self) -> bool:
        return bool(self.signing_key or self.trusted_keys)

    @property
    def is_writable(self) -> bool:
        return self.mode == "read-write"


class Pool(Struct, frozen=True):
    address: Annotated[str, Parse(parse_pool_address)]
    """The Temporal server."""
    namespace: str = "default"
    """Its namespace."""
    fallback_after: Annotated[float, Parse(parse_period)] = 300.0
    """This host builds if no builder has had the job for this long."""
    lost_after: Annotated[float, Parse(parse_period)] = 60.0
    """A builder that is silent for this long loses its job."""
    send_samples: bool = False
    """Let builders have samples until their job ends. Otherwise this host calibrates."""
    tls: bool = False
    """Connect with TLS, and send `TEMPORAL_API_KEY` if it is set."""
    tls_ca: Path | None = None
    """The authority to trust, as PEM. Default: the system's."""
    tls_cert: Path | None = None
    """A client certificate, as PEM."""
    tls_key: Path | None = None
    """That certificate's key."""
    tls_server_name: str | None = None
    """The name to expect in the server's certificate."""

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("tls_cert and tls_key go together. Set both")
        if not self.tls and (self.tls_ca or self.tls_cert or self.tls_server_name):
            raise ValueError("its tls_ settings have no effect without tls = true. Add that")


def check_fleet(remote: Remote | None, pool: Pool | None) -> None:
    if pool and not (remote and remote.url and remote.is_writable):
        raise ValueError(
            "[pool] sends models and engines through the remote. "
            'Add a [remote] with mode = "read-write"'
        )
