"""Where everything lives. Consumers rely on slots alone; every other name here is private."""

import os
import pwd
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from trtd.base import audience, disk
from trtd.base.errors import ConfigError
from trtd.base.modes import whole_profile
from trtd.base.names import LEARNED, owner_of
from trtd.config.schema import Config

FORMAT = 1
SERVICE_USER = "trtd"


class Slot(NamedTuple):
    target: str
    model: str
    profile: str  # Empty for a model that failed before its profiles were known.

    @property
    def label(self) -> str:
        return f"{self.model}@{self.profile}" if self.profile else self.model

    @property
    def owner(self) -> str:
        """The user's model that the slot serves: its own, or the one that it holds a piece of."""
        return owner_of(self.model)

    @property
    def is_piece(self) -> bool:
        return self.owner != self.model

    @property
    def is_learned(self) -> bool:
        return self.profile.startswith(LEARNED)

    @property
    def whole(self) -> "Slot":
        """The slot that this one, if it holds one mode of a model, stands in for."""
        return self._replace(profile=whole_profile(self.profile))

    def __str__(self) -> str:
        return f"{self.target}/{self.label}"


@dataclass(frozen=True)
class Layout:
    engines_dir: Path
    state_dir: Path

    @classmethod
    def of(cls, config: Config) -> "Layout":
        return cls(config.engines_dir, config.state_dir)

    @cached_property
    def store(self) -> Path:
        return self.engines_dir / ".store"

    @cached_property
    def entries(self) -> Path:
        return self.store / "entries"

    @property
    def records(self) -> Path:
        return self.store / "records"

    @property
    def scratch(self) -> Path:
        """On the store's file system, so that what is made here can be renamed into place."""
        return self.store / "scratch"

    @property
    def report(self) -> Path:
        return self.store / "report.json"

    @property
    def alive(self) -> Path:
        return self.store / "alive"

    @property
    def jobs(self) -> Path:
        return self.state_dir / "jobs"

    @property
    def logs(self) -> Path:
        return self.state_dir / "logs"

    @property
    def tuning(self) -> Path:
        return self.state_dir / "tuning"

    @property
    def times(self) -> Path:
        return self.state_dir / "times"

    @property
    def history(self) -> Path:
        return self.state_dir / "history.sqlite"

    @property
    def paused(self) -> Path:
        return self.state_dir / "paused"

    def link(self, slot: Slot) -> Path:
        return self.engines_dir / str(slot)

    def log(self, key: str) -> Path:
        return self.logs / f"{key}.log"

    def prepare(self) -> None:
        """Create whatever is missing, unless the store is of a format that we do not know."""
        marker = self.store / "format.json"
        try:
            check_owner(self.store, self.jobs)
            self._refuse_newer(marker)
            for folder in (self.entries, self.records):
                disk.make_folder(folder)
            for folder in (self.state_dir, self.logs, self.tuning):
                disk.make_folder(folder, 0o750)
            for folder in (self.scratch, self.jobs):
                disk.make_folder(folder, 0o700)
                # It may have been restored or made by hand.
                audience.give(folder, audience.PRIVATE)
            if not marker.exists():
                disk.replace_file(marker, msgspec.json.encode({"format": FORMAT}), self.scratch)
        except OSError as error:
            raise ConfigError(
                f"Cannot write {error.filename or self.engines_dir}: {error.strerror}. "
                "Give trtd's user that folder, or choose another engines_dir and state_dir."
            ) from None

    def _refuse_newer(self, marker: Path) -> None:
        try:
            found = msgspec.json.decode(marker.read_bytes())["format"]
        except FileNotFoundError:
            return
        except (msgspec.DecodeError, TypeError, KeyError):
            raise ConfigError(f"{marker} is damaged. Restore it, or delete it.") from None
        if found != FORMAT:
            raise ConfigError(
                f"{self.engines_dir} has store format {found}, and this trtd knows only {FORMAT}. "
                "Upgrade trtd, or choose another engines_dir."
            )


def check_owner(*folders: Path) -> None:
    """Only their owner works in trtd's folders: what root left there would lock the owner out.

    `folders` are ones that only trtd creates, so their owner is the user that it runs as.
    """
    for folder in folders:
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        uid = nearest.stat().st_uid
        owner = _name_of(uid)
        # Root may start afresh in anyone else's folder, as it does in a container's volume.
        is_claimed = nearest == folder or owner == SERVICE_USER
        if uid == os.geteuid() or not is_claimed:
            continue
        if os.geteuid() == 0:
            cause = "who could not change the files that root would leave there"
        elif not os.access(nearest, os.W_OK):
            cause = "and this user cannot write there"
        else:
            continue
        raise ConfigError(
            f"{nearest} belongs to the user {owner}, {cause}. "
            f"Run this command with `sudo -u {owner}`, or change the owner with `chown -R`."
        )


def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"'#{uid}'"
