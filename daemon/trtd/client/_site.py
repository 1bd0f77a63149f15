"""Where the engines are, and how to reach the daemon that builds them, if that is known."""

import contextlib
import math
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from trtd.base.errors import NoDaemon, TrtdError
from trtd.base.modes import Values, whole_profile
from trtd.base.names import LEARNED, is_model_file, owner_of, spellings
from trtd.client._engines import Engine, NoEngine, PublishedEngines, Shapes
from trtd.client._report import ReportCache, ReportIndex, usual_target_among

if TYPE_CHECKING:
    from trtd.control.messages import ShapeReply

TIMEOUT = 5.0
USE_REPORTS_EVERY = 60.0
MISS_REPORTS_EVERY = 10.0


class Site:
    def __init__(self, engines_dir: Path, state_dir: Path | None) -> None:
        self.engines_dir = engines_dir
        self.reports = ReportCache(engines_dir)
        self._state_dir = state_dir
        self._missed_at: dict[object, float] = {}
        self._published: dict[tuple[str, str], PublishedEngines] = {}
        self._reported_at: dict[tuple[str, str, str], float] = {}

    @classmethod
    def configured(cls, file: str | None, engines_dir: Path | None) -> "Site":
        import click

        from trtd.config.loader import load
        from trtd.status.location import located

        # A context of our own: the caller may be a click program with a --config of its own.
        with click.Context(click.Command("trtd")):
            config = load(located(file), folders_only=True)
        return cls(engines_dir or config.engines_dir, config.state_dir)

    def published(self, report: ReportIndex, model: str, target: str | None) -> PublishedEngines:
        if is_model_file(model):
            model = report.model_at(model)
        if not model.isascii():
            model = self._as_spelt_on_disk(report, model, target)
        target = target or report.usual_target(model) or self._likely_target(report, model)
        if published := self._published.get((target, model)):
            return published
        if not all(map(_is_plain, model.split("/"))):
            hint = report.suggestion(model) or ' Write one like "vision/resnet50".'
            raise NoEngine(f'"{model}" is not a model name.{hint}')
        if "/" in target or not _is_plain(target):
            raise NoEngine(f'"{target}" is not a target name. `trtd status` lists them.')
        published = PublishedEngines(self.engines_dir, target, model)
        # Until it has an engine the name may be a typo, and caching those would grow without limit.
        if published.candidates():
            self._published[target, model] = published
        return published

    def is_served(self) -> bool:
        from trtd.store.layout import Layout
        from trtd.store.locks import is_running

        return is_running(Layout(self.engines_dir, self._state_dir or self.engines_dir))

    def report_miss(
        self, published: PublishedEngines, shapes: Shapes, values: Values, timeout: float = TIMEOUT
    ) -> None:
        """For a caller that has something else to run, whatever the daemon says."""
        now, recent = time.monotonic(), self._missed_at.copy().items()  # Threads may be adding.
        self._missed_at = {miss: at for miss, at in recent if now < at + MISS_REPORTS_EVERY}
        miss = (published.target, published.model, _roughly(shapes), _roughly(_whole(values)))
        if miss not in self._missed_at:
            self._missed_at[miss] = now
            with contextlib.suppress(TrtdError):
                self.request_shapes(published, shapes, values, timeout)

    def request_shapes(
        self, published: PublishedEngines, shapes: Shapes, values: Values, timeout: float = TIMEOUT
    ) -> "ShapeReply":
        """Raises NoDaemon if nobody answers, and another TrtdError if the daemon refuses."""
        if not self._state_dir:
            raise NoDaemon("A client that has only engines_dir cannot ask for a build.")
        from trtd.control.client import NoAnswer, NotAllowed, ask
        from trtd.control.messages import ShapeReply, ShapeRequest

        request = ShapeRequest(published.target, published.model, _whole(shapes), _whole(values))
        try:
            return ask(self._state_dir, request, ShapeReply, timeout)
        except (NoAnswer, NotAllowed, OSError) as error:
            raise NoDaemon(f"The daemon could not be asked for a build. {error}") from None

    def note_use(self, published: PublishedEngines, engine: Engine) -> None:
        """Tells the daemon now and then, so that it forgets the learned profiles nobody uses."""
        if not self._state_dir or not engine.profile.startswith(LEARNED):
            return
        use = (published.target, owner_of(published.model), whole_profile(engine.profile))
        now = time.monotonic()
        if now > self._reported_at.get(use, -math.inf) + USE_REPORTS_EVERY:
            self._reported_at[use] = now
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                threading.Thread(target=_report_use, args=(self._state_dir, *use)).start()

    def _as_spelt_on_disk(self, report: ReportIndex, model: str, target: str | None) -> str:
        if known := report.spelling_of(model):
            return known
        target = target or self._likely_target(report, model)
        options = (PublishedEngines(self.engines_dir, target, name) for name in spellings(model))
        is_safe = all(map(_is_plain, (*model.split("/"), *target.split("/"))))
        return next((each.model for each in options if is_safe and each.candidates()), model)

    def _likely_target(self, report: ReportIndex, model: str) -> str:
        """For a model that the report does not have."""
        names = report.targets or [folder.name for folder in self.engines_dir.glob("[!.]*/")]
        return usual_target_among(names, model)


def _is_plain(name: str) -> bool:
    return bool(name) and not name.startswith(".") and "\0" not in name


def _roughly(shapes: Shapes) -> tuple[int, ...]:
    """Equal for shapes that lead to one profile, so that they are reported once."""
    sizes = (size for shape in shapes.values() for size in shape)
    return tuple((size - 1).bit_length() if size else -1 for size in sizes)


def _whole(given: Values) -> dict[str, tuple[int, ...]]:
    """A request carries only whole numbers."""
    return {n: tuple(map(int, each)) for n, each in given.items() if not any(x % 1 for x in each)}


def _report_use(state_dir: Path, target: str, model: str, profile: str) -> None:
    from trtd.control.client import ask
    from trtd.control.messages import Used

    with contextlib.suppress(TrtdError, OSError):
        ask(state_dir, Used(target, model, profile), object, timeout=1.0)
