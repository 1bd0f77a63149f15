"""One model's published engines, read from `engines_dir` alone and kept in step with it."""

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trtd.base import audience, runtime_cache
from trtd.base.errors import TrtdError
from trtd.base.modes import FixedInputs, Values, as_typed

Shapes = Mapping[str, Sequence[int]]
_Bounds = dict[str, tuple[tuple[int, int], ...]]  # By input: the least and most of each axis.

# Two changes this close together can leave a folder with one time. The second figure is for file
# systems that count whole seconds.
_TICK, _COARSE_TICK = 0.02, 2.0


class NoEngine(TrtdError):
    """No published engine fits. The message lists the ranges on offer."""


class Pending(NoEngine):
    """No published engine fits yet, but the daemon is working on one. Ask again later."""


@dataclass(frozen=True)
class Engine:
    """A published entry. It never changes, and stays for `store.grace` after it is replaced."""

    path: Path
    """The file to load, with every link resolved."""
    profile: str
    """The name of the profile that it was published under."""
    manifest: Mapping[str, Any] = field(repr=False, compare=False)
    """Its `manifest.json`. Shared between callers, so do not change it."""
    profile_index: int = 0
    """The optimisation profile to select in the plan. Only a combined plan has any but 0."""
    _target: Path | None = field(default=None, repr=False, compare=False)  # Its folder.

    @property
    def runtime_cache(self) -> Path | None:
        """TensorRT-RTX's kernels for this plan on the target's GPU, if trtd has run it there."""
        from trtd.client._report import ReportCache

        if not self._target:
            return None
        gpus = ReportCache(self._target.parent).read().gpus
        return runtime_cache.found(self.path.parent, gpus.get(self._target.name))


def fixed_inputs_of(engine: Engine) -> FixedInputs:
    recipe = engine.manifest["recipe"]
    return FixedInputs(recipe.get("settings", {}).get("fixed", {}), recipe.get("mode", {}))


def entry_of(engine: Engine) -> str:
    return "/".join(engine.path.parts[-3:-1])


class Candidate:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.entry = entry_of(engine)
        inputs = engine.manifest["inputs"]
        if profiles := engine.manifest.get("profiles"):
            shapes, values = (profiles[engine.profile_index][kind] for kind in ("shapes", "values"))
            inputs = [
                each | {"range": shapes.get(each["name"]), "values": values.get(each["name"])}
                for each in inputs
            ]
        self.shapes: _Bounds = {
            each["name"]: _bounds(each["range"] or {"min": each["shape"], "max": each["shape"]})
            for each in inputs
        }
        self.values: _Bounds = {i["name"]: _bounds(i["values"]) for i in inputs if i["values"]}
        self.fixed = fixed_inputs_of(engine)
        self.elements = sum(math.prod(most for _, most in axes) for axes in self.shapes.values())

    def covers(self, shapes: Shapes, values: Values) -> bool:
        fixed = self.fixed.constants
        for name, shape in shapes.items():
            if not (_within(shape, self.shapes[name]) if name in self.shapes else name in fixed):
                return False
        if not values:
            return True
        if values.keys() - self.shapes.keys() - fixed.keys() or not self.fixed.answer_for(values):
            return False
        return all(_within(values[n], bounds) for n, bounds in self.values.items() if n in values)

    def __str__(self) -> str:
        inputs = [each for each in self.fixed.describe() if each not in self.engine.profile]
        for name, axes in self.shapes.items():
            joint, bounds = (",", self.values[name]) if name in self.values else ("x", axes)
            sizes = (str(low) if low == top else f"{low}..{top}" for low, top in bounds)
            inputs.append(f"{name}={joint.join(sizes)}")
        return f"{self.engine.profile} ({', '.join(inputs)})"


class _Listing(NamedTuple):
    stamp: tuple[int, int] | None
    first_seen: float
    is_sure: bool  # Read so long after the stamp was first seen that any change gives another.
    candidates: tuple[Candidate, ...]
    by_link: dict[tuple[str, str], Candidate]


class PublishedEngines:
    """Costs one `stat` while nothing changes: every publish renames a link into its folder."""

    def __init__(self, engines_dir: Path, target: str, model: str) -> None:
        self.target, self.model = target, model
        self._root = engines_dir / target
        self._folder, _, self._name = f"{engines_dir}/{target}/{model}".rpartition("/")
        # Replaced whole, so threads need no lock.
        self._listing = _Listing(None, 0.0, True, (), {})

    def candidates(self) -> tuple[Candidate, ...]:
        """Fewest elements at max first."""
        try:
            return self._current().candidates
        except (FileNotFoundError, NotADirectoryError):
            return ()
        except OSError as error:
            if isinstance(error, PermissionError) and os.access(self._folder, os.R_OK | os.X_OK):
                raise TrtdError(audience.not_allowed(f'the engines of "{self.model}"')) from None
            raise TrtdError(
                f"Cannot read {error.filename}: {error.strerror}. Check engines_dir's mount."
            ) from None

    def covering(self, shapes: Shapes, values: Values) -> Engine | None:
        return next((o.engine for o in self.candidates() if o.covers(shapes, values)), None)

    def describe(self) -> str:
        return f"On offer: {'; '.join(map(str, self.candidates())) or 'nothing'}."

    def describe_miss(self, shapes: Shapes, values: Values) -> str:
        asked = describe_request(shapes, values) or "that"
        return f'No engine of "{self.model}" covers {asked}. {self.describe()}'

    def _current(self) -> _Listing:
        stat, before = os.stat(self._folder), self._listing
        stamp = (stat.st_ino, stat.st_ctime_ns)
        if stamp == before.stamp and before.is_sure:
            return before
        now = time.monotonic()
        first_seen = before.first_seen if stamp == before.stamp else now
        tick = _TICK if stat.st_ctime_ns % 10**9 else _COARSE_TICK
        by_link = self._read(before.by_link)
        candidates = sorted(
            by_link.values(), key=lambda candidate: (candidate.elements, candidate.engine.profile)
        )
        self._listing = _Listing(
            stamp, first_seen, now > first_seen + tick, tuple(candidates), by_link
        )
        return self._listing

    def _read(self, known: dict[tuple[str, str], Candidate]) -> dict[tuple[str, str], Candidate]:
        found = {}
        for name in os.listdir(self._folder):
            model, _, profile = name.rpartition("@")
            if model == self._name and os.path.islink(link := f"{self._folder}/{name}"):
                try:
                    key = (profile, os.readlink(link))
                    found[key] = known.get(key) or self._open(key[1], profile)
                except (FileNotFoundError, ValueError, LookupError, TypeError):
                    continue  # Retired just now, or damaged: the daemon will replace it.
        return found

    def _open(self, entry: str, profile: str) -> Candidate:
        folder = Path(self._folder, entry).resolve()
        manifest = json.loads((folder / "manifest.json").read_bytes())
        indexes = {each["name"]: each["index"] for each in manifest.get("profiles", ())}
        index = indexes.get(profile, 0)
        return Candidate(Engine(folder / manifest["main"], profile, manifest, index, self._root))


def describe_request(shapes: Shapes, values: Values) -> str:
    given = {name: "x".join(map(str, shape)) for name, shape in shapes.items()}
    given |= {name: as_typed(numbers) for name, numbers in values.items()}
    return ", ".join(f"{name}={text}" for name, text in given.items())


def _bounds(limits: Mapping[str, Sequence[int]]) -> tuple[tuple[int, int], ...]:
    return tuple(zip(limits["min"], limits["max"], strict=True))


def _within(numbers: Sequence[float], bounds: tuple[tuple[int, int], ...]) -> bool:
    if len(numbers) != len(bounds):
        return False
    for number, (least, most) in zip(numbers, bounds, strict=True):
        if not least <= number <= most:
            return False
    return True
