"""`MODEL[@PROFILE]` on the command line: an exact name first, then a split at `@`, then a glob."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from msgspec import structs

from trtd.base.errors import ConfigError, TrtdError, quoted
from trtd.base.names import (
    absolute_forms,
    composed,
    is_model_file,
    models_with_file,
    suggest_model,
    without_suffix,
)
from trtd.base.patterns import matches
from trtd.config.layers import alias_for
from trtd.config.schema import Config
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
        cure = "--value" if any(row.slot != row.slot.whole for row in rows) else "--target"
        raise ConfigError(f'"{selector}" could be {slots}. Add @PROFILE or {cure}.')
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
        or [s for s, name in names.items() if name == model and s.whole.profile == profile]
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
    return [
        slot
        for slot in slots
        if profile in ("", slot.whole.profile) or slot.profile in (profile, "")
    ]


def _by_glob(names: dict[Slot, str], selector: str) -> list[Slot]:
    model, profile, bare = _split(selector)
    return [s for s, name in names.items() if matches(name, bare)] or [
        s for s, name in names.items() if matches(name, model) and matches(s.profile, profile)
    ]


def named_by_config(selectors: Sequence[str], config: Config) -> tuple[str, ...]:
    return _renamed(selectors, lambda typed: _name_under(config, typed))


def named_by_rows(selectors: Sequence[str], rows: Iterable[Row]) -> tuple[str, ...]:
    """For a reader that has no `models_dir`."""
    files = {row.model: row.detail.sources for row in rows}

    def name_of(typed: str) -> str:
        found = [] if typed in files else models_with_file(typed, files)
        return found[0] if len(found) == 1 else typed

    return _renamed(selectors, name_of)


def _renamed(selectors: Sequence[str], name_of: Callable[[str], str]) -> tuple[str, ...]:
    def rename(selector: str) -> str:
        if is_model_file(selector):
            return name_of(selector)
        file, _, profile = selector.rpartition("@")
        return f"{name_of(file)}@{profile}" if is_model_file(file) else selector

    return tuple(map(rename, selectors))


def _name_under(config: Config, typed: str) -> str:
    file = _file_under(config, typed)
    if (alias := alias_for(config, without_suffix(file))) == without_suffix(file):
        return file  # With its suffix, by which a file that lost a contested name is known.
    return typed if any(character in typed for character in "*?") else alias


def _file_under(config: Config, typed: str) -> str:
    """A path from `models_dir` wins over one from here, unless it starts with a dot or a slash."""
    if not typed.startswith((".", "/", "~")) and os.path.lexists(config.models_dir / typed):
        return typed
    for root in (config.models_dir, os.path.realpath(config.models_dir)):
        for path in map(Path, absolute_forms(typed)):
            if path.is_relative_to(root) and (os.path.lexists(path) or typed[0] in "./~"):
                return str(path.relative_to(root))
    if any(override.name for override in config.overrides):
        from trtd.models.discovery import find_models

        files = (found.file for found in find_models(config).models.values())
        if len(alike := [file for file in files if file.endswith(f"/{typed}")]) == 1:
            return alike[0]
    return typed
