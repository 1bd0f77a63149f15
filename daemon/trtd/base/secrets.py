"""Keeps what may be a secret out of messages, which reach logs, `status` and hosts' reports."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

HIDDEN = "[hidden]"
SECRET_NAME = re.compile(r"token|secret|pass|key|credential|creds|auth", re.I)
_SHORTEST = 4  # Shorter text would match ordinary words.
# A URL, a user and password, or a run that is longer than a word and is not a shape.
_LOOKS_SECRET = re.compile(r"://|:[^\s:]*@|(?<![A-Za-z0-9])(?![\dxX]+\b)[A-Za-z0-9]{20}|^Bearer ")


def looks_secret(text: str) -> bool:
    return bool(_LOOKS_SECRET.search(text))


def hide(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= _SHORTEST else text
    return text


def secrets_in(command: Sequence[str]) -> Iterator[str]:
    """The arguments that a program's complaint must not repeat, by their names or their looks."""
    for before, word in pairwise(command):
        if looks_secret(word) or (before.startswith("-") and SECRET_NAME.search(before)):
            yield word
        # Each value after a name, as in --env=TOKEN=value and "Authorization: Bearer value".
        for name, value in re.findall(r"(?<![\w-])([\w-]++)(?:=|: )(?=(.+))", word):
            if SECRET_NAME.search(name):
                yield from (value, value.rpartition(" ")[2].strip("'\""))
