"""Keeps the readings of every target and plugin up to date."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from trtd.backends.readings import Gpus, Target, ToolVersions, Trial
from trtd.backends.targets import ProbeFailed, TargetRecord, backends_to_try
from trtd.base import disk
from trtd.base.concurrency import in_thread, stop_task
from trtd.config.schema import Config, TargetConfig
from trtd.host import probes
from trtd.host.target_reader import Reading, TargetReader
from trtd.store.records import Records

Stamps = dict[str, disk.Stamp | None]


class HostProber:
    def __init__(self, config: Config, jobs_dir: Path, records: Records) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.config = config
        self.targets: dict[str, Target] = {}
        self.gpus = Gpus()
        self.plugins: dict[Path, str] = {}  # The last digest read of each.
        self.converters: dict[str, str] = {}
        self.stamps: Stamps = {}  # Of the files that the readings came from.
        self.digests: dict[str, str] = {}  # Of the same files, for a reader to tell a real change.
        self._jobs_dir = jobs_dir
        self._records = records
        self._stored = records.targets()
        self._last_good: dict[str, TargetRecord] = dict(self._stored)
        self._failed_trials: dict[object, Trial] = {}
        self._probing = asyncio.Lock()
        self._probed_at = 0.0
        self._unsure = True

    @property
    def tools(self) -> ToolVersions:
        return ToolVersions(self.plugins, self.converters)

    @property
    def has_problem(self) -> bool:
        return any(target.problem for target in self.targets.values())

    def invalidate(self) -> None:
        """A job found the host to differ from the readings."""
        self._unsure = True

    async def probe_if_changed(self) -> None:
        """Costs a few `stat` calls while nothing is wrong and no library file has changed."""
        if self._unsure or any(disk.stamp(path) != stamp for path, stamp in self.stamps.items()):
            await self.probe()

    async def probe(self) -> None:
        asked_at = time.monotonic()
        async with self._probing:
            if self._probed_at > asked_at:
                return
            self._probed_at, began = time.monotonic(), time.time()
            before = (self.targets, self.plugins, self.converters, self.stamps)
            await self._read_all()
            files = [file for target in self.targets.values() for file in _watched(target)]
            self.stamps = {path: disk.stamp(path) for path in (*files, *map(str, self.plugins))}
            self.digests = await in_thread(_digests, files, self.plugins)
            # A file that changed around the probe may be newer than what the probe loaded.
            self._unsure = self.has_problem or any(
                not stamp or -probes.TIMEOUT < stamp.age(began) < disk.RACY_SECONDS
                for stamp in self.stamps.values()
            )
            if before != (self.targets, self.plugins, self.converters, self.stamps):
                self.on_change()

    async def read_gpus(self) -> Gpus | ProbeFailed:
        return await probes.read_gpus(self._jobs_dir, list(self.config.targets.values()))

    def update_records(self) -> None:
        for name in list(self._stored):
            self.note_publish(name)

    def files_by_target(self) -> dict[str, Stamps]:
        plugins = tuple(map(str, self.plugins))
        return {
            name: {path: self.stamps.get(path) for path in (*_watched(target), *plugins)}
            for name, target in self.targets.items()
        }

    def note_publish(self, name: str) -> None:
        """From its first publish on, a target keeps its backend and its kind of GPU."""
        if (now := self._last_good.get(name)) and now != self._stored.get(name):
            with contextlib.suppress(OSError):  # Tried again at the next probe or publish.
                self._records.save_target(name, now)
                self._stored[name] = now

    async def _read_all(self) -> None:
        configs = self.config.targets
        gpus = asyncio.ensure_future(self.read_gpus())
        try:
            readings = await asyncio.gather(
                *(self._read_target(n, c, gpus) for n, c in configs.items())
            )
            found = await gpus
        finally:
            await stop_task(gpus)
        plugins = await in_thread(self._read_plugins)
        self.converters = await in_thread(probes.converter_versions)

        self.gpus = found if isinstance(found, Gpus) else self.gpus
        self.plugins = plugins
        self.targets = {target.name: target for target, _ in readings}
        self._last_good |= {target.name: record for target, record in readings if record}

    async def _read_target(
        self, name: str, config: TargetConfig, gpus: "asyncio.Future[Gpus | ProbeFailed]"
    ) -> Reading:
        capabilities = self.config.build.under(config.build).compute_capabilities or ()
        before = self._last_good.get(name)
        reader = TargetReader(
            self._jobs_dir, name, config, capabilities, before, gpus, self._failed_trials
        )
        return await reader.read(backends_to_try(config, self._stored.get(name)))

    def _read_plugins(self) -> dict[Path, str]:
        digests = {}
        for path in {path for build in self.config.builds() for path in build.plugins or ()}:
            known = self.plugins.get(path)
            unchanged = not self._unsure and disk.stamp(path) == self.stamps.get(str(path))
            try:
                digests[path] = known if known and unchanged else disk.digest_of(path)
            except OSError:
                digests[path] = known or ""
        return digests


def _digests(files: list[str], plugins: dict[Path, str]) -> dict[str, str]:
    digests = {str(path): sha256 for path, sha256 in plugins.items()}
    for path in files:
        with contextlib.suppress(OSError):
            digests[path] = disk.digest_of_ends(Path(path))
    return digests


def _watched(target: Target) -> tuple[str, ...]:
    # A container's files are not visible here, so only the audit notices its upgrade.
    if target.config.command or not target.library:
        return ()
    python = target.config.python
    return (*target.library.files, *([python] if python and "/" in python else []))
