"""Takes out of a message what should not be posted with a bug report."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path

from trtd.base.secrets import HIDDEN, SECRET_NAME

_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)")
# Shorter text would match ordinary words.
_SHORTEST_SECRET, _SHORTEST_ARGUMENT = 4, 8


class Redactor:
    def __init__(
        self, commands: Iterable[tuple[str, ...]], environment: Mapping[str, str], folder: Path
    ) -> None:
        """Any argument of a target's command may be a secret, and errors quote them."""
        secrets = [value for name, value in environment.items() if SECRET_NAME.search(name)]
        swaps = {value: HIDDEN for value in secrets if len(value) >= _SHORTEST_ARGUMENT}
        for command in commands:
            swaps |= dict.fromkeys(_secrets_in(command), HIDDEN)
            if command[1:]:
                swaps[shlex.join(command)] = f"{command[0]} {HIDDEN}"
        swaps[str(folder)] = "[store]"
        if len(home := environment.get("HOME", "").rstrip("/")) > 1:
            swaps[f"{home}/"] = "~/"
        self._swaps = swaps
        self._pattern = re.compile("|".join(map(re.escape, sorted(swaps, key=len, reverse=True))))

    def __call__(self, text: str) -> str:
        return _IN_URL.sub(HIDDEN, self._pattern.sub(lambda found: self._swaps[found[0]], text))


def _secrets_in(command: tuple[str, ...]) -> Iterator[str]:
    for before, word in pairwise(command):
        # Each part after an equals sign, as in --env=TOKEN=value.
        values = [(before, word), *re.findall(r"([\w-]+)=(?=(\S+))", word)]
        for name, value in values:
            is_named = SECRET_NAME.search(name)
            if len(value) >= (_SHORTEST_SECRET if is_named else _SHORTEST_ARGUMENT):
                yield from (value, value.strip("'\"") or value)
