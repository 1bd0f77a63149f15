"""`MODEL[@PROFILE]` on the command line: an exact name first, then a split at `@`, then a glob."""

from collections.abc import Collection, Sequence

from msgspec import structs

from trtd.base.errors import ConfigError, TrtdError, quoted
from trtd.base.model_files import is_model_file, suggest_model, without_suffix
from trtd.base.names import composed
from trtd.base.patterns import matches
from trtd.control.messages import Selection
from trtd.status.report import Report, Row
from trtd.store.layout import Slot


class NoMatch(TrtdError):
    """What was asked for is not there, though it may be later."""


def narrowed(report: Report, selection: Selection) -> Report:
    chosen = select([row.slot for row in report.engines], selection.selectors, selection.target)
    return structs.replace(report, engines=tuple(r for r in report.engines if r.slot in chosen))


def select(slots: Collection[Slot], selectors: Sequence[str], target: str | None) -> set[Slot]:
    """Every slot if there is no selector. One that picks nothing is an error."""
    if target:
        targets = sorted({slot.target for slot in slots})
        if target not in targets:
            raise NoMatch(f'No slot has the target "{target}". Targets: {quoted(targets)}.')
        slots = [slot for slot in slots if slot.target == target]
    if not selectors:
        return set(slots)
    return {slot for selector in selectors for slot in _pick(slots, selector)}


def may_be_under(selectors: Sequence[str], folder: str) -> bool:
    """Whether they could pick a model that is yet to appear in this top folder."""
    tops = (selector.partition("/")[0].partition("@")[0] for selector in selectors)
    return not selectors or any(matches(folder, top) for top in tops)


def only(rows: list[Row], selector: str) -> Row:
    """The one row that `path` means, out of those that its selector picks."""
    if len({row.model for row in rows}) == 1:
        rows = [row for row in rows if row.profile == "default"] or rows
        rows = [row for row in rows if row.target == "default"] or rows
    if len(rows) > 1:
        slots = quoted(str(row.slot) for row in rows)
        raise ConfigError(f'"{selector}" could be {slots}. Add @PROFILE or --target.')
    return rows[0]


def _pick(slots: Collection[Slot], selector: str) -> list[Slot]:
    model, profile, bare = _split(selector)
    picked = _by_name({slot: slot.model for slot in slots}, selector)
    if not picked:
        names, selector = {slot: composed(slot.model) for slot in slots}, composed(selector)
        picked = _by_name(names, selector) or _by_glob(names, selector)
        picked = picked or _by_file(names, selector)
    if picked:
        return picked
    meant = (composed(model), composed(without_suffix(model)))
    if profiles := sorted({s.profile for s in slots if composed(s.model) in meant}):
        raise NoMatch(f'"{model}" has no profile "{profile}". It has {quoted(profiles)}.')
    hint = suggest_model(model or bare, {s.model for s in slots}) or " `trtd status` lists them."
    raise NoMatch(f'No model matches "{selector}".{hint}')


def _split(selector: str) -> tuple[str, str, str]:
    """The model and the profile, and the whole of it less any suffix."""
    model, _, profile = selector.rpartition("@")
    return model, profile, without_suffix(selector)


def _by_name(names: dict[Slot, str], selector: str) -> list[Slot]:
    model, profile, bare = _split(selector)
    # A model that failed before its profiles were known answers for any profile.
    return (
        [s for s, name in names.items() if name == selector]
        or [s for s, name in names.items() if name == model and s.profile == profile]
        or [s for s, name in names.items() if name == model and not s.profile]
        or [s for s, name in names.items() if name == bare]
    )


def _by_file(names: dict[Slot, str], selector: str) -> list[Slot]:
    """A file's name stands for the one model that has it, in whichever folder."""
    file, _, profile = (selector, "", "") if is_model_file(selector) else selector.rpartition("@")
    if not is_model_file(file):
        return []
    stem, known = without_suffix(file), set(names.values())
    models = {stem} & known or {name for name in known if name.endswith(f"/{stem}")}
    if len(models) > 1:
        raise ConfigError(f'"{file}" could be {quoted(sorted(models))}. Name one of those.')
    slots = [slot for slot, name in names.items() if name in models]
    return [slot for slot in slots if not profile or slot.profile in (profile, "")]


def _by_glob(names: dict[Slot, str], selector: str) -> list[Slot]:
    model, profile, bare = _split(selector)
    return [s for s, name in names.items() if matches(name, bare)] or [
        s for s, name in names.items() if matches(name, model) and matches(s.profile, profile)
    ]
