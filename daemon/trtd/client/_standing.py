"""What the daemon last said of its slots, from the report that it keeps in `engines_dir`."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from trtd.client._errors import NoEngine
from trtd.client._shelf import Engine, Shapes, Shelf
from trtd.errors import did_you_mean, quoted

Row = dict[str, Any]


class Choice(NamedTuple):
    engine: Engine | None
    is_current: bool


class Said:
    """One version of the report, arranged so that no lookup grows with the number of models."""

    def __init__(self, targets: Iterable[str] = (), rows: Iterable[Row] = ()) -> None:
        self.targets = frozenset(targets)
        self._rows: dict[str, list[Row]] = {}
        # Each slot's target, model and profile, and the entry that it shows but should not.
        self._outdated: set[tuple[str, str, str, str]] = set()
        for row in rows:
            self._rows.setdefault(row["model"], []).append(row)
            if row["retiring"] or (row["serving"] == "stale" and row["state"] != "pinned"):
                entry = row["detail"].get("entry")
                self._outdated.add((row["target"], row["model"], row["profile"], entry))
        self._usual_targets: dict[str, str] = {}

    def wanted(self, shelf: Shelf) -> list[Row]:
        rows = self._rows.get(shelf.model, ())
        return [row for row in rows if row["target"] == shelf.target and not row["retiring"]]

    def usual_target(self, model: str) -> str | None:
        """A target that has yet to publish counts too: no other may answer in its place."""
        if model not in self._usual_targets and (rows := self._rows.get(model)):
            staying = [row for row in rows if not row["retiring"]]
            names = {row["target"] for row in staying or rows}
            self._usual_targets[model] = usual_target_among(names, model)
        return self._usual_targets.get(model)

    def choose(self, shelf: Shelf, shapes: Shapes, values: Shapes) -> Choice:
        """The tightest engine. A stale or retiring one comes last."""
        fallback = None
        for offer in shelf.offers():
            if offer.covers(shapes, values):
                shown = (shelf.target, shelf.model, offer.engine.profile, offer.entry)
                if shown not in self._outdated:
                    return Choice(offer.engine, True)
                fallback = fallback or offer.engine
        return Choice(fallback, False)

    def hint(self, shelf: Shelf) -> str:
        """A sentence to append to a miss, if its target or model looks mistyped."""
        if self.targets and shelf.target not in self.targets:
            return f' There is no target "{shelf.target}", only {quoted(sorted(self.targets))}.'
        return "" if shelf.model in self._rows else did_you_mean(shelf.model, self._rows)


class Standing:
    """Costs one `stat` while the report is unchanged. Without a report, no slot is outdated."""

    def __init__(self, engines_dir: Path) -> None:
        self._path = f"{engines_dir}/.store/report.json"
        self._last: tuple[object, Said] = (None, Said())

    def read(self) -> Said:
        try:
            stat = os.stat(self._path)
            if (stamp := (stat.st_ino, stat.st_ctime_ns)) != self._last[0]:
                report = json.loads(Path(self._path).read_bytes())
                targets = (target["name"] for target in report["targets"])
                self._last = (stamp, Said(targets, report["engines"]))
        except (OSError, ValueError, KeyError, TypeError):
            self._last = (None, Said())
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
        with contextlib.suppress(OSError):  # `models_dir` need not be ours to see.
            changed_at = os.stat(path).st_ctime_ns
            if not stamp or changed_at != stamp[-1]:
                return False
    return True
