"""How long each model's latest builds took, from which the next one's time is estimated."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from trtd.base import disk
from trtd.base.audience import PRIVATE
from trtd.store.layout import Layout

MOST_KINDS = 32  # Of one model.


class BuildKind(NamedTuple):
    """Builds of one model and one kind take about the same time."""

    target: str
    profile: str
    precision: str | None = None  # None until its shapes are chosen.
    is_rebuild: bool = False  # Of the version that is served, whose shapes and graph are stored.


@dataclass(frozen=True)
class BuildTimes:
    """They are only hints, so a file that cannot be read or written is no error."""

    layout: Layout
    models_dir: Path  # `trtd build` meets files of one name in many folders.

    def latest(self, model: str, kind: BuildKind) -> float | None:
        """Of the likest build. One of another precision says nothing: it may have had a search."""

        def likeness(past: BuildKind) -> tuple[bool, ...]:
            return past.is_rebuild == kind.is_rebuild, past.target == kind.target, past == kind

        times = self._read(model)
        known = (past for past in reversed(times) if kind.precision in (None, past.precision))
        likest = max(known, key=likeness, default=None)
        return times[likest] if likest else None

    def note(self, model: str, kind: BuildKind, seconds: float) -> None:
        others = [each for each in self._read(model).items() if each[0] != kind]
        content = msgspec.json.encode([*others, (kind, seconds)][-MOST_KINDS:])
        with contextlib.suppress(OSError):
            disk.make_folder(folder := self.layout.times, 0o750)
            disk.replace_file(folder / self._name(model), content, folder, PRIVATE, durable=False)

    def keep_only(self, models: Iterable[str], grace: float) -> None:
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self.layout.times)).difference(map(self._name, models)):
                if time.time() - (path := self.layout.times / name).stat().st_mtime > grace:
                    path.unlink()

    def _read(self, model: str) -> dict[BuildKind, float]:
        """Oldest first."""
        try:
            content = (self.layout.times / self._name(model)).read_bytes()
            return dict(msgspec.json.decode(content, type=list[tuple[BuildKind, float]]))
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return {}

    def _name(self, model: str) -> str:
        return f"{hashlib.sha256(os.fsencode(f'{self.models_dir}/{model}')).hexdigest()[:32]}.json"
