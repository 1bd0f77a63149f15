"""Reads the configuration again, and hands it to all that depends on it."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trtd.app.resync import Resync
from trtd.app.schedule import Schedule
from trtd.base.errors import ConfigError
from trtd.base.logs import log
from trtd.builds.environment import BuildEnvironment
from trtd.config.loader import Origin, load, require_extra
from trtd.config.schema import Config
from trtd.controller.dirty import DirtyModels
from trtd.controller.failures import Failures
from trtd.controller.subscriber import Subscriber
from trtd.metrics.endpoint import Endpoint
from trtd.watch.catalogue import Catalogue


@dataclass
class LiveConfig:
    """Call it for the configuration that is in force."""

    current: Config

    def __call__(self) -> Config:
        return self.current


@dataclass
class Reloader:
    origin: Origin
    config: LiveConfig
    builds: BuildEnvironment
    failures: Failures
    dirty: DirtyModels
    catalogue: Catalogue
    schedule: Schedule
    metrics: Endpoint
    resync: Resync
    subscribers: Sequence[Subscriber]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self._reloading = asyncio.Lock()
        self._refusal: str | None = None

    def problems(self) -> Iterable[str]:
        return filter(None, [self._refusal])

    async def reload(self) -> None:
        async with self._reloading:
            try:
                config = self._reread()
            except ConfigError as error:
                self._refusal = f"The last reload was refused. {error}"
                self.on_change()
                self.dirty.wakeup.set()  # Its tick renews the line in `systemctl status`.
                raise ConfigError(f"{error} The daemon keeps its old configuration.") from None
            # The host first: no model may be planned against a target that has not been probed.
            self.builds.prober.config = config
            await self.builds.prober.probe()
            self.config.current, self._refusal = config, None
            self.builds.reconfigure(config)
            self.failures.allow(config.workers.timeout)
            self.catalogue.reconfigure(config)
            self.schedule.follow(config.audit.schedule)
            await self.metrics.follow()
            await self.resync.watch()
            await self.catalogue.scan()
            self.dirty.mark()
            self.resync.rescan_due.set()
            for subscriber in self.subscribers:
                subscriber.notify()
            log.info("reloaded the configuration")

    def _reread(self) -> Config:
        config = load(self.origin)
        require_extra(config)
        for key in ("engines_dir", "state_dir"):
            if getattr(config, key) != getattr(self.config(), key):
                raise ConfigError(f"{key} cannot change while trtd runs. Restart it instead.")
        return config
