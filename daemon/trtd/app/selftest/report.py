"""What a self-test found. `--json` prints it, so fields may be added but never changed."""

import importlib.metadata
import platform
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from trtd.backends.readings import Gpu, Target
from trtd.base.secrets import HIDDEN, SECRET_NAME
from trtd.host.prober import HostProber

Outcome = Literal["passed", "failed", "skipped"]
_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)")
# Shorter text would match ordinary words.
_SHORTEST_SECRET, _SHORTEST_ARGUMENT = 4, 8


class Step(Struct, frozen=True):
    target: str
    name: str
    outcome: Outcome
    detail: str
    applies: bool = True  # False for a step that is skipped since the backend has no such thing.
    seconds: float = 0.0
    log: tuple[str, ...] = ()  # The end of it, for a step that failed.


class Report(Struct, frozen=True, kw_only=True):
    schema: int = 1
    result: Literal["passed", "failed", "incomplete"]
    counts: dict[Outcome, int]
    host: dict[str, object]
    targets: list[dict[str, object]]
    steps: list[Step]

    @classmethod
    def of(cls, prober: HostProber, steps: list[Step]) -> "Report":
        counts = Counter(step.outcome for step in steps)
        is_whole = all(step.outcome == "passed" for step in steps if step.applies)
        return cls(
            result="failed" if counts["failed"] else "passed" if is_whole else "incomplete",
            counts={outcome: counts[outcome] for outcome in get_args(Outcome)},
            host={
                "trtd": importlib.metadata.version("trtd"),
                "python": platform.python_version(),
                "platform": platform.platform(),
                "converters": prober.converters,
                "driver": prober.gpus.driver,
                "gpus": [_gpu(gpu) for gpu in prober.gpus.gpus],
            },
            targets=[_target(target) for target in prober.targets.values()],
            steps=steps,
        )


def _gpu(gpu: Gpu) -> dict[str, object]:
    return {
        "name": str(gpu.kind),
        "capability": gpu.kind.capability,
        "total_memory": gpu.total_memory,
        "free_memory": gpu.free_memory,
        "busy": gpu.busy if gpu.busy or gpu.load_known else None,
    }


def _target(target: Target) -> dict[str, object]:
    library = target.library
    return {
        "name": target.name,
        "backend": library and library.backend,
        "version": library and library.version,
        "cuda": library and library.cuda,
        "gpu": target.gpu_name,
        "has_command": bool(target.config.command),
    }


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
