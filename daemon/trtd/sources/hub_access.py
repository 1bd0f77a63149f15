"""Which host is given a token, and when the hub may be asked again."""

import contextlib
import ipaddress
import os
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import set_client_factory
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils._http import default_client_factory

from trtd.sources.origin import RateLimited, SourceError

_HUB = "https://huggingface.co"
_PORTS = {"http": 80, "https": 443}
UNSTATED_RESET, LONGEST_RESET = 60.0, 24 * 3600.0


def token_for(endpoint: str, token_env: str | None) -> str | None:
    """`HF_TOKEN` and a saved login are for Hugging Face itself, unless the source names a token."""
    if not token_env:
        headers = build_hf_headers() if _origin(endpoint) == _origin(_HUB) else {}
        return headers.get("authorization", "").removeprefix("Bearer ") or None
    if not (token := os.environ.get(token_env, "").strip()):
        raise SourceError(f"its token_env names {token_env}, which is not set. Set it for trtd.")
    scheme, host, _ = _origin(endpoint)
    if scheme != "https" and not _is_loopback(host):
        raise SourceError(
            "its token would cross the network unencrypted. "
            "Give it an https:// endpoint, or remove token_env."
        )
    return token


def token_cure(endpoint: str, token_env: str | None) -> str:
    if token_env or _origin(endpoint) == _origin(_HUB):
        return f"set {token_env or 'HF_TOKEN'} to a token that may read it"
    return 'give the mirror a token: add token_env = "HF_TOKEN" to the source'


def guard_requests(endpoint: str) -> None:
    """For every request of the hub's client in this process, and every redirect."""

    # The client would pass a token on to hosts that it knows, or from https:// to http://.
    def keep_token_home(request: Any) -> None:
        if _origin(str(request.url)) != _origin(endpoint):
            request.headers.pop("authorization", None)

    # The client would try again, or sleep where nobody sees it.
    def stop_if_limited(response: Any) -> None:
        if response.status_code == 429:
            raise RateLimited(_seconds_to_reset(response.headers))

    def new_client() -> Any:
        client = default_client_factory()
        client.event_hooks["request"].append(keep_token_home)
        client.event_hooks["response"].append(stop_if_limited)
        return client

    set_client_factory(new_client)


def _seconds_to_reset(headers: Mapping[str, str]) -> float:
    """The hub sends `RateLimit: "api";r=0;t=55`. Proxies send `Retry-After`, maybe with a date."""
    spent = (each for each in headers.get("ratelimit", "").split(",") if re.search(r"\br=0", each))
    stated = [float(seconds) for each in spent for seconds in re.findall(r"\bt=(\d+)", each)]
    with contextlib.suppress(ValueError):
        after = headers.get("retry-after", "")
        is_date = not after.isdigit()
        stated.append(
            parsedate_to_datetime(after).timestamp() - time.time() if is_date else float(after)
        )
    # One more second, since the headers round down.
    return min(max(0.0, *stated) + 1, LONGEST_RESET) if stated else UNSTATED_RESET


def _origin(url: str) -> tuple[str, str, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or _PORTS.get(parts.scheme)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
