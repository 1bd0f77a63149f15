"""The profiles that misses have taught, kept in `engines_dir` so that they outlive the daemon."""

from collections.abc import Container

from trtd.shapes.misses import Learned
from trtd.store.records import LearnedRecord, Records


class LearnedProfiles:
    """Each list is in order of use, latest first, so that no clock has a say in it."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._lists = {(each.target, each.model): each.profiles for each in records.learned()}

    def of(self, target: str, model: str) -> dict[str, Learned]:
        """Those of the model's pieces too."""
        return {learned.name: learned for learned in self._lists.get((target, model), ())}

    def keep(self, target: str, model: str, profiles: list[Learned]) -> None:
        if tuple(profiles) != self._lists.get((target, model), ()):
            self._records.save_learned(LearnedRecord(target, model, tuple(profiles)))
            self._lists[target, model] = tuple(profiles)

    def note_use(self, target: str, model: str, name: str) -> None:
        profiles = self.of(target, model)
        if used := profiles.pop(name, None):
            self.keep(target, model, [used, *profiles.values()])

    def forget(self, target: str, model: str, name: str) -> None:
        self.keep(target, model, [kept for n, kept in self.of(target, model).items() if n != name])

    def keep_only(self, models: Container[str]) -> None:
        for target, model in [key for key in self._lists if key[1] not in models]:
            self.keep(target, model, [])
            self._lists.pop((target, model))

    def save_all(self) -> None:
        for (target, model), profiles in self._lists.items():
            self._records.save_learned(LearnedRecord(target, model, profiles))
