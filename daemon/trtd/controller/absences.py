"""Tells a model that was removed from one whose folder is empty or not mounted just now."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from trtd.config.schema import CurrentConfig
from trtd.controller.slot_table import SlotState
from trtd.models.discovery import Listing, copied_models, is_under
from trtd.store.records import Records
from trtd.watch.catalogue import Catalogue


@dataclass
class Absences:
    config: CurrentConfig
    records: Records
    catalogue: Catalogue

    def __post_init__(self) -> None:
        self._mounts = self.records.mounts()
        self._saved_downloaded = self.records.downloaded()
        self._downloaded = self._saved_downloaded or copied_models(self.config())
        self._listing: Listing | None = None

    def notice(self) -> None:
        """Called after every pass, so it must cost little."""
        if self.catalogue.listing.mounts - self._mounts:  # It could be gone in a moment.
            with contextlib.suppress(OSError):
                self._track_mounts(forget=False)
        if self._listing is not self.catalogue.listing:
            self._listing = self.catalogue.listing
            with contextlib.suppress(OSError):
                self._track_downloaded(self._downloaded)

    def review(self, models: Collection[str], forget: bool) -> None:
        """`models` have slots. With `forget`, a mount that has vanished is no longer waited for."""
        with contextlib.suppress(OSError):  # A full disk must not stop the eviction.
            self._track_mounts(forget)
            self._track_downloaded(self._downloaded.intersection(models))

    def why_kept(self, state: SlotState) -> str | None:
        """A model may only look removed, because its file system is not mounted."""
        listing = self.catalogue.listing
        if state.slot.owner in self._downloaded:
            return None
        if not listing.has_local_models:
            return "models_dir is empty"
        vanished = self._mounts - listing.mounts
        # An alias does not say where its file was.
        is_alias = any(o.name == state.slot.model for o in self.config().overrides)
        folder = next((f for f in vanished if is_alias or is_under(state.slot.model, f)), None)
        return folder and f'nothing is mounted on "{folder}"'

    def _track_mounts(self, forget: bool) -> None:
        listing = self.catalogue.listing
        files = [found.file for found in listing.models.values()]
        # A folder that has models without being a mount has stopped being one for good.
        vanished = {f for f in self._mounts if not any(is_under(file, f) for file in files)}
        mounts = listing.mounts if forget else listing.mounts | vanished
        if mounts != self._mounts:
            self.records.save_mounts(mounts)
            self._mounts = mounts

    def _track_downloaded(self, earlier: frozenset[str]) -> None:
        """Once its source has left the configuration, nothing else says where a model was."""
        listed = self.catalogue.listing.models
        downloaded = (name for name, found in listed.items() if found.source)
        self._downloaded = earlier.difference(listed).union(downloaded)
        if self._downloaded != self._saved_downloaded:
            self.records.save_downloaded(self._downloaded)
            self._saved_downloaded = self._downloaded
