"""Which slot each of an export's names is made from."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trtd.base.errors import quoted
from trtd.base.names import spellings, suggest_model
from trtd.config.exports import is_file_name
from trtd.exports.exporter import Assignment, Claim
from trtd.store.layout import Slot

_IN_TRITON_LAYOUT = re.compile(r"(.+)/[0-9]+/model", re.DOTALL)


def exported_name(slot: Slot, names: Mapping[str, str]) -> str:
    if whole := _given(names, slot.model, f"@{slot.profile}"):
        return whole
    if slot != slot.whole:  # Some consumers put names in URLs and keys.
        mode = slot.profile.removeprefix(f"{slot.whole.profile}+")
        return f"{exported_name(slot.whole, names)}__{mode.replace('=', '_').replace('+', '__')}"
    nested = _IN_TRITON_LAYOUT.fullmatch(slot.model)
    base = _given(names, slot.model) or (nested[1] if nested else slot.model).replace("/", "__")
    return base if slot.profile == "default" else f"{base}__{slot.profile}"


def _keys(model: str, ending: str) -> list[str]:
    return [*spellings(model + ending), *spellings(f"{model}.onnx{ending}")]


def _given(names: Mapping[str, str], model: str, ending: str = "") -> str | None:
    return next((names[key] for key in _keys(model, ending) if key in names), None)


def unused(names: Mapping[str, str], slots: Sequence[Slot]) -> Iterator[str]:
    """A note for each key of `names` that matches no slot."""
    if not names:
        return
    slots = [*slots, *(slot.whole for slot in slots)]
    known = {key for s in slots for end in ("", f"@{s.profile}") for key in _keys(s.model, end)}
    for key in sorted(names.keys() - known):
        hint = suggest_model(key, {slot.model for slot in slots})
        yield f'"{key}" in names matches no model, and has no effect.{hint}'


def assign(
    claims: Iterable[Claim],
    names: Mapping[str, str],
    holders: Mapping[str, Slot],
    noun: str = "Triton name",
) -> Assignment:
    """`holders` has the slot that each name was last exported from."""
    by_name = defaultdict(list)
    for claim, slot in _named_as(list(claims), names):
        by_name[exported_name(slot, names)].append(claim)
    assignment = Assignment({}, {})
    for name, claimants in by_name.items():
        # A model that was moved takes over from its old slot, which may linger for a while.
        slots = [claim.slot for claim in claimants if not claim.retiring]
        if is_file_name(name):
            candidates = slots or [claim.slot for claim in claimants]
            winner = assignment.slots[name] = _winner(candidates, holders.get(name))
        else:
            winner = None
        if losers := [slot for slot in slots if slot != winner]:
            assignment.refusals.update(dict.fromkeys(losers, _refusal(name, slots, noun)))
    return assignment


def _named_as(claims: list[Claim], names: Mapping[str, str]) -> Iterator[tuple[Claim, Slot]]:
    """A combined plan is exported once, from its first profile's slot, under its model's name."""
    by_model = defaultdict(list)
    for claim in claims:
        by_model[claim.slot.model].append(claim)
    for claim in claims:
        slot, combined = claim.slot, claim.combined
        if not combined:
            yield claim, slot
        elif slot.profile == combined[0]:
            others = [c for c in by_model[slot.model] if not c.retiring and not c.slot.is_learned]
            # Where the model has another plan, only the one with "default" gets the plain name.
            is_alone = all(
                other.slot.profile in combined or slot.profile in other.combined or other.is_empty
                for other in others
            )
            # One of its profiles was rolled back to another combined plan, which keeps the name.
            is_left = any(
                other.slot.profile in combined[1:] and other.combined[:1] == (other.slot.profile,)
                for other in others
            )
            is_named = is_left or _given(names, slot.model, f"@{slot.profile}")
            is_plain = not is_named and (is_alone or "default" in combined)
            yield claim, slot._replace(profile="default") if is_plain else slot


def _winner(candidates: list[Slot], holder: Slot | None) -> Slot | None:
    """A new slot neither replaces what the consumer serves, nor stops its updates."""
    if len(candidates) == 1:
        return candidates[0]
    return holder if holder in candidates else None


def _refusal(name: str, slots: list[Slot], noun: str) -> str:
    if not is_file_name(name):
        return f"its {noun} would be too long, or blank. Give it one in the export's names."
    return (
        f'{quoted(sorted(slot.label for slot in slots))} would share the {noun} "{name}". '
        "Tell them apart in the export's names."
    )
