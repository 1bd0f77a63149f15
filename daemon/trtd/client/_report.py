"""What the daemon last said of its slots, from the report that it keeps in `engines_dir`."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from trtd.base.errors import quoted
from trtd.base.modes import Values
from trtd.base.names import composed, models_with_file, suggest_model, without_suffix
from trtd.client._engines import Candidate, Engine, NoEngine, PublishedEngines, Shapes, entry_of

Row = dict[str, Any]


class Choice(NamedTuple):
    engine: Engine | None
    is_current: bool
    lacks: frozenset[str] = frozenset()  # The inputs whose values would let an engine be chosen.

    def refuse_if_ambiguous(self, published: PublishedEngines) -> None:
        if self.lacks and not self.engine:
            name = min(self.lacks)
            raise NoEngine(
                f'The engines of "{published.model}" differ in {quoted(sorted(self.lacks))}, and '
                f"shapes do not say which is meant. Give the value: with --value {name}=VALUE, "
                f"in values=, or as an input of the session. {published.describe()}"
            )


class ReportIndex:
    """One version of the report, arranged so that no lookup grows with the number of models."""

    def __init__(
        self, targets: Iterable[Row] = (), rows: Iterable[Row] = (), unfit: Iterable[list[str]] = ()
    ) -> None:
        self._unfit = set(map(tuple, unfit))
        self.gpus: dict[str, str | None] = {each["name"]: each.get("gpu") for each in targets}
        self.targets = frozenset(self.gpus)
        self._rows: dict[str, list[Row]] = {}
        # Each slot's target, model and profile, and the entry that it shows but should not.
        self._outdated: set[tuple[str, str, str, str]] = set()
        for row in rows:
            self._rows.setdefault(row["model"], []).append(row)
            if row["retiring"] or (row["serving"] == "stale" and row["state"] != "pinned"):
                entry = row["detail"].get("entry")
                self._outdated.add((row["target"], row["model"], row["profile"], entry))
        self._usual_targets: dict[str, str] = {}
        self._by_file: dict[str, str] = {}
        self._spellings = {composed(model): model for model in self._rows}

    def spelling_of(self, model: str) -> str | None:
        """The model's name in the Unicode normal form that its file has."""
        return model if model in self._rows else self._spellings.get(composed(model))

    def model_at(self, file: str) -> str:
        """The model that has this file, by its name or its path."""
        if known := self.spelling_of(file) or self._by_file.get(file):
            return known
        files = {name: rows[0]["detail"].get("sources", ()) for name, rows in self._rows.items()}
        if len(found := models_with_file(file, files)) > 1:
            raise NoEngine(f'"{file}" could be {quoted(found)}. Name one of those.')
        if not found:
            return without_suffix(file)
        self._by_file[file] = found[0]
        return found[0]

    def wanted(self, published: PublishedEngines) -> list[Row]:
        rows = self._rows.get(published.model, ())
        return [row for row in rows if row["target"] == published.target and not row["retiring"]]

    def usual_target(self, model: str) -> str | None:
        """A target that has yet to publish counts too: no other may answer in its place."""
        if model not in self._usual_targets and (rows := self._rows.get(model)):
            staying = [row for row in rows if not row["retiring"]]
            names = {row["target"] for row in staying or rows}
            self._usual_targets[model] = usual_target_among(names, model)
        return self._usual_targets.get(model)

    def choose(self, published: PublishedEngines, shapes: Shapes, values: Values) -> Choice:
        """The tightest engine. A stale or retiring one comes last."""
        fitting = (each for each in published.candidates() if each.covers(shapes, values))
        return self.choose_among(published, fitting, values)

    def choose_among(
        self, published: PublishedEngines, fitting: Iterable[Candidate], values: Values
    ) -> Choice:
        fallback, lacks = None, frozenset[str]()
        for candidate in fitting:
            if undecided := self._undecided(published, candidate, values):
                lacks |= undecided
            elif not self._is_outdated(published, candidate):
                return Choice(candidate.engine, True)
            else:
                fallback = fallback or candidate.engine
        return Choice(fallback, False, lacks)

    def _undecided(self, published: PublishedEngines, own: Candidate, values: Values) -> set[str]:
        """The inputs that are not given, and that this engine fixes as another does not.

        A profile that has yet to publish counts too: no other may answer in its place.
        """
        if not own.fixed.constants:
            return set()
        fixed = {name: value for name, value in own.fixed.read.items() if name not in values}
        rows = self.wanted(published)
        differing = {*own.fixed.mode, *(n for r in rows for n in r["detail"].get("picked_by", ()))}
        for other in published.candidates():
            if not self._is_outdated(published, other):
                differing.update(n for n in fixed if other.fixed.constants.get(n) != fixed[n])
        return fixed.keys() & differing

    def _is_outdated(self, published: PublishedEngines, candidate: Candidate) -> bool:
        shown = (published.target, published.model, candidate.engine.profile, candidate.entry)
        return shown in self._outdated

    def is_unfit(self, published: PublishedEngines, engine: Engine) -> bool:
        return bool(self._unfit) and (published.target, entry_of(engine)) in self._unfit

    def refuse_if_unfit(self, published: PublishedEngines, engine: Engine) -> None:
        if self.is_unfit(published, engine):
            raise NoEngine(
                f'The engine of "{published.model}" is damaged, or fails on this host. '
                f"See `trtd explain {published.model}`."
            )

    def hint(self, published: PublishedEngines) -> str:
        """A sentence to append to a miss, if its target or model looks mistyped."""
        if self.targets and published.target not in self.targets:
            return f' There is no target "{published.target}", only {quoted(sorted(self.targets))}.'
        return self.suggestion(published.model)

    def suggestion(self, model: str) -> str:
        return "" if model in self._rows else suggest_model(model, self._rows)


class ReportCache:
    """Costs one `stat` while the report is unchanged. Without a report, no slot is outdated."""

    def __init__(self, engines_dir: Path) -> None:
        self._path = f"{engines_dir}/.store/report.json"
        self._last: tuple[object, ReportIndex] = (None, ReportIndex())

    def read(self) -> ReportIndex:
        try:
            stat = os.stat(self._path)
            if (stamp := (stat.st_ino, stat.st_ctime_ns)) != self._last[0]:
                report = json.loads(Path(self._path).read_bytes())
                unfit = report["detail"].get("unfit", ())
                self._last = (stamp, ReportIndex(report["targets"], report["engines"], unfit))
        except (OSError, ValueError, KeyError, TypeError):
            self._last = (None, ReportIndex())
        return self._last[1]


def usual_among(names: Iterable[str]) -> str | None:
    """The one named "default", or else the only one. None if there are several others."""
    distinct = set(names)
    if not distinct or "default" in distinct:
        return "default"
    return distinct.pop() if len(distinct) == 1 else None


def usual_target_among(names: Collection[str], model: str) -> str:
    if not (target := usual_among(names)):
        raise NoEngine(f'"{model}" has the targets {quoted(sorted(names))}. Pass target=.')
    return target


def still_holds(row: Row) -> bool:
    """False if the model's files are seen to have changed since: the report may be behind."""
    for path, (stamp, _) in row["detail"].get("sources", {}).items():
        with contextlib.suppress(OSError):  # `models_dir` may not be readable from here.
            changed_at = os.stat(path).st_ctime_ns
            if not stamp or changed_at != stamp[-1]:
                return False
    return True
