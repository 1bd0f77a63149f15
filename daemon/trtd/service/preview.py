"""What a run would do, worked out without changing anything."""

import asyncio
import contextlib
import sqlite3
import tempfile
from pathlib import Path

from msgspec import structs

from trtd.config.schema import Config
from trtd.host.survey import Survey
from trtd.service.decide import Action, Leave, decide
from trtd.service.parts import Parts
from trtd.service.views import Viewer
from trtd.service.wants import Idle, Removed
from trtd.store.history import History
from trtd.store.layout import Layout, Slot


async def preview(config: Config) -> dict[Slot, tuple[Action, str | None]]:
    """Each slot's next step, and why its published entry will not do."""
    with tempfile.TemporaryDirectory(prefix="trtd-") as name:
        folder, real = Path(name), Layout.of(config)
        _copy_history(real.history, folder / "history")
        with contextlib.closing(History(folder / "history")) as history:
            async with asyncio.TaskGroup() as tasks:
                parts = Parts(structs.replace(config, state_dir=folder), history, tasks)
                parts.survey = Survey(config, folder, parts.records)
                await asyncio.gather(parts.survey.probe(), parts.catalogue.scan())
                while parts.catalogue.is_catching_up:
                    await parts.dirty.bell.wait()
                parts.catalogue.stop()
    parts.board.absorb(parts.board.read_disk(), {})
    viewer = Viewer(config, parts.entries, parts.load_tests, parts.failures.by_step, False)
    steps: dict[Slot, tuple[Action, str | None]] = {}
    for model in {*parts.board.models(), *parts.catalogue.models}:
        for slot, want in parts.wants(model).items():
            state = parts.board.state(slot)
            state.want = want
            sight = viewer.look(state, settles_at=0.0, is_building=False)
            if isinstance(want, Idle):
                steps[slot] = (Leave(), None)
            elif not isinstance(want, Removed):
                steps[slot] = (decide(want, sight.view, now=1.0), sight.stale)
    return steps


def _copy_history(source: Path, destination: Path) -> None:
    """It holds the failures that a run would not retry, and digests that save reading models."""
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True)) as original,
        contextlib.closing(sqlite3.connect(destination)) as copy,
    ):
        original.backup(copy)
