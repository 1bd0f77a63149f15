"""An engine for each value of an input that picks a branch, where one plan cannot hold them all."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from msgspec import structs

from trtd.backends.readings import Target, ToolVersions
from trtd.base.errors import ModelError, quoted
from trtd.base.modes import FixedInputs, as_typed, label_of, mode_name
from trtd.builds.combined_plans import spec_for_slot
from trtd.builds.spec import BuildSpec, ChoosingShapes, HostNotReady, Unbuildable, make_spec
from trtd.config.layers import Layers
from trtd.config.syntax import toml_key
from trtd.models.discovery import ModelFile
from trtd.models.info import ModelInfo
from trtd.models.results import SourceModel
from trtd.shapes.profiles import fixed_inputs, matched, unmatched
from trtd.shapes.queries import Lookup, Mode, modes_query

Planned = BuildSpec | Unbuildable | HostNotReady | ChoosingShapes


def may_have_modes(info: ModelInfo) -> bool:
    """Whether it takes an analysis to tell."""
    return "If" in info.operators and any(
        tensor.dtype.startswith(("bool", "int", "uint")) and set(tensor.shape or ()) <= {1}
        for tensor in info.inputs
    )


@dataclass(frozen=True)
class ProfilePlanner:
    """Plans one profile: as one slot of its own name, or as a slot for each mode."""

    found: ModelFile
    model: SourceModel
    layers: Layers
    profile: str
    target: Target
    tools: ToolVersions
    ask_for: Callable[[str], Lookup]  # By the profile's name in a slot.

    def plan(
        self, served: Collection[str], has_failed: Callable[[BuildSpec], bool]
    ) -> dict[str, Planned]:
        """`served` names its slots that consumers may be using, which is why those stay."""
        if not may_have_modes(self.model.info) or self.layers.builds[self.target.name].partition:
            return {self.profile: self._whole()}
        if served and self.profile not in served:
            return self._as_before(served)
        whole = self._whole()
        was_refused = isinstance(whole, BuildSpec) and not whole.awaits_proof and has_failed(whole)
        if not was_refused and not isinstance(whole, Unbuildable):
            return {self.profile: whole}
        try:
            modes = self._modes(self.profile)
        except ModelError:
            return {self.profile: whole}
        parts = self._split(modes or ())
        if modes is None or (not was_refused and ChoosingShapes() in parts.values()):
            return {self.profile: ChoosingShapes()}
        fit = [part for part in parts.values() if not isinstance(part, Unbuildable)]
        # A written range that does not suit some branch is the user's to correct.
        is_meant = was_refused or len(fit) == len(parts) or self.layers.profiles_from == "nowhere"
        if parts and is_meant and (fit or was_refused) and not served:
            return parts
        return {self.profile: _with_cure(whole, fit, is_meant)}

    def _as_before(self, served: Collection[str]) -> dict[str, Planned]:
        try:
            modes = self._modes(min(served))
        except ModelError as error:
            return dict.fromkeys(served, Unbuildable(f"{self.found.file}: {error}"))
        if modes is None:
            return dict.fromkeys(served, ChoosingShapes())
        return self._split(modes) or {self.profile: self._whole()}

    def _whole(self) -> Planned:
        given = self.found, self.model, self.layers, self.profile, self.target, self.tools
        return spec_for_slot(*given, self.ask_for(self.profile))

    def _modes(self, asker: str) -> tuple[Mode, ...] | None:
        build = self.layers.builds[self.target.name]
        fixed = fixed_inputs(self.layers, self.profile, build, self.model.info.inputs)
        answer = self.ask_for(asker)(modes_query(self.model, fixed), self.model)
        return answer.modes if answer else None

    def _split(self, modes: Collection[Mode]) -> dict[str, Planned]:
        parts = {}
        for mode in modes:
            labels = {name: label_of(each, mode.fixed[name]) for name, each in mode.takes.items()}
            name = mode_name(self.profile, labels)
            parts[name] = self._part(mode, self.ask_for(name))
        return parts

    def _part(self, mode: Mode, ask: Lookup) -> Planned:
        build, profile = self.layers.builds[self.target.name], self.layers.profiles[self.profile]
        inputs = self.model.info.inputs
        if not unmatched(profile, inputs):  # It may name what only another mode has.
            profile = matched(profile, tuple(t for t in inputs if t.name not in mode.fixed))
        own = structs.replace(build, fixed=(build.fixed or {}) | mode.fixed)
        layers = replace(
            self.layers, builds={self.target.name: own}, profiles={self.profile: profile}
        )
        part = make_spec(self.found, self.model, layers, self.profile, self.target, self.tools, ask)
        if isinstance(part, Unbuildable):
            where = " and ".join(FixedInputs(mode.fixed, mode.takes).describe())
            return Unbuildable(part.message.replace(": ", f": with {where}, ", 1))
        if not isinstance(part, BuildSpec):
            return part
        recipe = structs.replace(part.recipe, mode=mode.takes)
        notes = [f"one plan cannot hold the branches that {quoted(mode.takes)} picks"]
        if build.combine_profiles:
            notes.append("combine_profiles has no effect on the engines of a mode")
        return replace(part, recipe=recipe, key=recipe.key, slot_notes=(*notes, *part.slot_notes))


def _with_cure(whole: Planned, fit: Collection[Planned], is_meant: bool) -> Planned:
    """For a profile that stays whole, though it fails."""
    if not (recipe := next((each.recipe for each in fit if isinstance(each, BuildSpec)), None)):
        return whole
    cure = (
        f"{quoted(recipe.mode)} picks a branch, and trtd splits no slot that is in use. "
        "For an engine of each branch, give the model another name."
    )
    if not is_meant:
        values = (f"{toml_key(n)} = {as_typed(recipe.settings.fixed[n])}" for n in recipe.mode)
        cure = (
            f"{quoted(recipe.mode)} picks a branch. To build only one that the profile suits, "
            f"add to it: fixed = {{ {', '.join(values)} }}"
        )
    if isinstance(whole, BuildSpec):
        return replace(whole, hint=f" Input {cure}")
    assert isinstance(whole, Unbuildable)
    # What follows a first line is there to be pasted.
    joint = "\n    # " if "\n" in whole.message else " "
    return Unbuildable(f"{whole.message}{joint}Input {cure}")
