"""The `[[sources]]` tables."""

import re
from collections import Counter
from typing import Annotated
from urllib.parse import unquote

from msgspec import Struct

from trtd.base.names import composed
from trtd.base.patterns import matches
from trtd.config.decoder import Parse
from trtd.config.fleet import parse_endpoint, parse_url
from trtd.config.units import parse_period

_HUB = "hf://"
_EXAMPLE = '"hf://OWNER/REPO", "hf://OWNER/REPO@REVISION", "s3://bucket/folder", "gs://" or "az://"'
_HUB_URL = re.compile(r"hf://(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w.+%/-]+))?", re.ASCII)


def parse_source_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", value):
        raise ValueError(
            'use up to 64 letters, digits, ".", "_" and "-", starting with a letter or digit'
        )
    return value


def parse_source_url(value: object) -> str:
    text = str(value).strip().rstrip("/")
    if not text.startswith(_HUB):
        return parse_url(text, ("s3", "gs", "az"), _EXAMPLE)
    if not _HUB_URL.fullmatch(text):
        raise ValueError(
            'write "hf://OWNER/REPO" or "hf://OWNER/REPO@REVISION". Name its files in include, '
            "and give a token in HF_TOKEN"
        )
    return text


def _parse_pattern(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError('write a path or a glob, in quotes, like "onnx/model.onnx"')
    return composed(re.sub(r"^(\.?/)+", "", value.strip()))


def _parse_token_variable(value: object) -> str:
    # Such names are kept from builders and hooks. The value is not repeated: it may be the token.
    if not isinstance(value, str) or not re.fullmatch(r"HF_([A-Z0-9_]+_)?TOKEN", value):
        raise ValueError(
            'name an environment variable of the form "HF_TOKEN" or "HF_NAME_TOKEN", '
            "and put the token in that"
        )
    return value


Patterns = tuple[Annotated[str, Parse(_parse_pattern)], ...]


class Source(Struct, frozen=True):
    name: Annotated[str, Parse(parse_source_name)]
    """The first part of its models' names."""
    url: Annotated[str, Parse(parse_source_url)]
    """`hf://OWNER/REPO[@REVISION]`, or an `s3://`, `gs://` or `az://` folder."""
    include: Patterns = ("**",)
    """Globs of the `.onnx` files to take."""
    ignore: Patterns = ()
    """Globs of those to skip."""
    interval: Annotated[float, Parse(parse_period)] = 300.0
    """The time between polls."""
    endpoint: Annotated[str, Parse(parse_endpoint)] | None = None
    """Another S3 server, or a mirror of Hugging Face."""
    token_env: Annotated[str, Parse(_parse_token_variable)] | None = None
    """The variable with the token, like `HF_NAME_TOKEN`. Without it, a mirror gets none."""

    def __post_init__(self) -> None:
        if not self.include:
            raise ValueError("include is empty. Name a model, or remove it to take every one")
        if self.token_env and not self.repository:
            raise ValueError("token_env is for an hf:// source. Remove it")

    @property
    def repository(self) -> tuple[str, str | None] | None:
        """The id and the revision, of a source on Hugging Face."""
        match = _HUB_URL.fullmatch(self.url)
        return (match[1], match[2] and unquote(match[2])) if match else None

    @property
    def selection(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """What decides which models it gives."""
        return self.url, self.include, self.ignore

    def takes(self, file: str) -> bool:
        is_ignored = any(names_model(pattern, file) for pattern in self.ignore)
        return not is_ignored and any(names_model(pattern, file) for pattern in self.include)


def names_model(pattern: str, file: str) -> bool:
    """With or without its suffix, or by a folder that it is in."""
    file = composed(file)
    names = (file, file.rpartition(".")[0])
    return any(matches(name, pattern) for name in names) or matches(
        file, f"{pattern.rstrip('/')}/*"
    )


def check_sources(sources: tuple[Source, ...]) -> None:
    for name, count in Counter(source.name for source in sources).items():
        if count > 1:
            raise ValueError(f'{count} sources are named "{name}". Give each a name of its own')
