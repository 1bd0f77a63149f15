"""A new engine beside what its model serves, for the daemon and for `trtd check`. Pure."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from trtd.base.text import listed
from trtd.builds.spec import BuildSpec
from trtd.controller import interface
from trtd.controller.desired import Cause
from trtd.models.results import digest_of
from trtd.recipes.recipe import Recipe
from trtd.recipes.versions import version_key
from trtd.shapes.axes import written_spans
from trtd.store.entries import Entry
from trtd.store.layout import Slot
from trtd.store.versions import Versions, place_of


def is_rebuild(old: Recipe, new: Recipe) -> bool:
    """Whether they have one model, settings and ranges, whatever hosts and tools they are for."""
    return version_key(old) == version_key(new)


@dataclass(frozen=True)
class Review:
    slot: Slot
    spec: BuildSpec
    entry: Entry
    served: Mapping[str, Entry]  # By profile: what the model's slots on this target serve.
    outgoing: Collection[str]  # Those of them that the model no longer has.
    past: Versions | None

    @property
    def version(self) -> str:
        return digest_of(self._recipe.model, self._recipe.external)

    @cached_property
    def serving(self) -> Entry | None:
        """The slot's own engine. For a new slot, what its clients use meanwhile."""
        if own := self.served.get(self.slot.profile):
            return own

        def distance(entry: Entry) -> tuple[bool, bool, bool]:
            recipe = entry.manifest.recipe
            return (
                not recipe.has_model_of(self._recipe),
                not _has_one_interface(recipe, self._recipe),
                recipe.settings.fixed != self._recipe.settings.fixed,
            )

        return min(self.served.values(), key=distance, default=None)

    @property
    def is_new(self) -> bool:
        """Otherwise it only builds again what is served, and the old engine may not even load."""
        if not self.serving:
            return True
        old = self.serving.manifest.recipe
        if self.slot.is_learned and self.slot.profile not in self.served:
            ranges = {"shapes": self._recipe.shapes, "values": self._recipe.values}
            old = structs.replace(old, profiles=(), **ranges)
        return not is_rebuild(old, self._recipe)

    @property
    def has_new_weights(self) -> bool:
        """Or a new graph. Either may change the answers that clients get now."""
        return bool(self.serving and not self.serving.manifest.recipe.has_model_of(self._recipe))

    @property
    def replaced(self) -> Entry | None:
        """Not another profile of the same weights, which may have been published a moment ago."""
        return self.serving if self.slot.profile in self.served or self.has_new_weights else None

    @cached_property
    def interface_changes(self) -> tuple[str, ...]:
        if not self.serving:
            return ()
        old, new = self.serving.manifest, self.entry.manifest
        was_fixed, fixed = set(old.recipe.settings.fixed), set(new.recipe.settings.fixed)
        is_alike = _has_one_interface(old.recipe, new.recipe)
        if self.slot.profile in self.served:
            return () if is_alike and was_fixed == fixed else interface.changes(old, new)
        # Clients pick a profile by shape, so a new one must not get ahead of the others.
        return () if is_alike else interface.changes(old, new, was_fixed | fixed)

    @cached_property
    def lost_ranges(self) -> tuple[str, ...]:
        """On the axes that trtd chose. A renamed profile must cover one that it replaces."""
        if self.serving and self.serving.manifest.has_outdated_repairs and not self.has_new_weights:
            return ()  # Part of the served range may give wrong answers.
        profile, fixed = self.slot.profile, self._recipe.settings.fixed
        inputs = tuple(each for each in self.spec.model.info.inputs if each.name not in fixed)
        spans = written_spans(self.spec.admission.written, inputs)
        chosen = [axis for axis, span in spans.items() if not span]
        new = self._recipe.for_profile(profile)
        recipes = (
            self.served[name].manifest.recipe.for_profile(name)
            for name in ([profile] if profile in self.served else self.outgoing)
        )
        # Other constants are another graph, whose axes may have other limits.
        losses = (interface.narrowed(r, new, chosen) for r in recipes if r.settings.fixed == fixed)
        return min(losses, key=len, default=())

    def causes(self) -> Iterator[Cause]:
        """Why it is held, as far as that takes no trial."""
        admission = self.spec.admission
        place, key = place_of(self.slot), self.spec.version_key
        if self.past and self.past.bars(place, self.version, key):
            yield Cause("rejected", "a rollback rejected this version")
        if admission.has_drift_limit and not admission.samples and self.has_new_weights:
            yield Cause("drift", "verify.max_drift needs verify.data, and this model has none")
        if not admission.holds_interface:
            return
        if self.interface_changes:
            yield interface_cause(self.interface_changes)
        if self.lost_ranges:
            said = f"its chosen range no longer covers the served one: {listed(self.lost_ranges)}"
            yield Cause("range", said)

    @property
    def _recipe(self) -> Recipe:
        return self.entry.manifest.recipe


def interface_cause(changes: tuple[str, ...]) -> Cause:
    return Cause("interface", f"its interface changes: {listed(changes)}")


def _has_one_interface(old: Recipe, new: Recipe) -> bool:
    """These decide the inputs and outputs of all a model's profiles."""
    before, after = (
        (each.model, each.settings.io_precision, each.settings.integer_inputs)
        for each in (old, new)
    )
    return before == after
