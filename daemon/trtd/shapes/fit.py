"""Fits a model's written settings to its graph, and writes the profile that corrects them."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from trtd.base.errors import ModelError, ProfileError, SidecarError, quoted
from trtd.config.build import BuildConfig
from trtd.config.layers import DEFAULT_BATCH, Layers
from trtd.config.profiles import BOUNDS, Profile, Range, Span
from trtd.config.syntax import toml_key
from trtd.models.discovery import ModelFile
from trtd.models.info import ModelInfo, Tensor
from trtd.models.results import SourceModel
from trtd.shapes import profiles
from trtd.shapes.axes import (
    Axes,
    DynamicAxis,
    Resolved,
    Uncovered,
    dynamic_axes,
    resolve,
    terms,
    total,
    written_spans,
    written_values,
)
from trtd.shapes.queries import Lookup, ShapeAnswer, axis_queries, query_for


@dataclass(frozen=True)
class Fit:
    resolved: Resolved
    notes: tuple[str, ...] = ()
    awaits_proof: bool = False  # A build may start, but nothing may be published yet.


def fit_profile(
    found: ModelFile, model: SourceModel, layers: Layers, name: str, build: BuildConfig, ask: Lookup
) -> Fit | None:
    """None until the axes that the profile leaves out have been chosen."""
    profile, source = layers.profiles[name], layers.profiles_from
    inputs = tuple(tensor for tensor in model.info.inputs if tensor.name not in (build.fixed or ()))
    notes = _check_names(layers, name, inputs)
    written = Profile() if source == "nowhere" else profile
    shapeless = Profile(fixed=profile.fixed, precision=profile.precision)
    is_blank = source == "nowhere" or profile == shapeless != Profile()
    may_choose = is_blank if build.auto_shapes is None else build.auto_shapes
    if source == "nowhere" and not may_choose:
        written = profile
    gaps = [place for place, span in written_spans(written, inputs).items() if not span]
    if gaps and source == "flags" and not may_choose:
        raise ModelError(f"{Uncovered(gaps[0])} Give it a range with --dim or --optShapes.")
    # What holds unless the graph shows otherwise.
    assumed = profile if not gaps else None
    if may_choose and is_blank and not any(place.position for place in gaps):
        assumed = Profile(DEFAULT_BATCH)

    answer: ShapeAnswer | None = ShapeAnswer()
    if not assumed or (source != "miss" and not _takes_any_size(model.info, inputs)):
        axes, values = axis_queries(written, inputs), written_values(written, inputs)
        answer = ask(query_for(model, axes, values, build), model)
    if answer is None:
        return Fit(resolve(assumed, inputs), awaits_proof=True) if assumed and not gaps else None

    broken = profiles.broken_sums(profile, inputs) if gaps else []
    cause = next(iter(broken), str(Uncovered(gaps[0])) if gaps and not may_choose else answer.error)
    if cause or not (assumed or answer.axes):
        cause = cause or f"{Uncovered(gaps[0])} It could not be chosen: {'; '.join(answer.notes)}"
        if not answer.axes or source == "flags":
            raise ProfileError(
                f"{cause.rstrip('.')}. Give each axis sizes at which the model runs."
            )
        lines = suggest_profile(name, profile, inputs, answer)
        raise ProfileError(f"{cause.rstrip('.')}. Put in {_block(lines, found, layers)}")

    resolved = resolve(written if answer.axes else assumed or written, inputs, answer.spans)
    if assumed and (not answer.axes or resolved == resolve(assumed, inputs)):
        notes += _batch_notes(assumed, inputs, is_default=source == "nowhere" or bool(gaps))
    else:
        notes += (f"{a.name} = {a.span}: {a.reason}" for a in answer.axes if a.reason)
        notes += model.hints.notes
    return Fit(resolved, (*notes, *answer.notes))


def _check_names(layers: Layers, name: str, inputs: tuple[Tensor, ...]) -> list[str]:
    """Refuse the names that the model lacks, or return notes on them."""
    unmatched, source = profiles.unmatched(layers.profiles[name], inputs), layers.profiles_from
    if unmatched and source == "sidecar":
        raise ProfileError(f"{unmatched[0]} Correct the name.")
    if unmatched and source == "flags":
        where = "the flag, or the sidecar" if layers.sidecar.profiles else "the flag"
        raise ModelError(f"{unmatched[0]} Correct {where}.")
    notes = [f"skipped in its override: {text}" for text in unmatched if source == "override"]
    if source == "override" and layers.sidecar.profiles:
        notes.append("the sidecar's profiles have no effect: an override replaces them")
    return notes


def _takes_any_size(info: ModelInfo, inputs: tuple[Tensor, ...]) -> bool:
    """Whether it is plain, with no analysis, that nothing in the graph limits a dynamic axis."""
    if not (places := dynamic_axes(inputs)):
        return True
    if info.broadcast_rank is None or len(inputs) > 1:
        return False
    return places[-1].position < len(inputs[0].shape or ()) - info.broadcast_rank


def _batch_notes(profile: Profile, inputs: tuple[Tensor, ...], is_default: bool) -> list[str]:
    if any(place.position == 0 for place in dynamic_axes(inputs)):
        return [f"no profile is configured, so batch = {DEFAULT_BATCH}"] if is_default else []
    if inputs and inputs[0].shape and (profile.batch or not dynamic_axes(inputs)):
        return [f"the model's batch is fixed at {inputs[0].shape[0]}"]
    return []


def _block(lines: list[str], found: ModelFile, layers: Layers) -> str:
    """Where to put a profile, and its lines as they must be written there."""
    # A plain header in the configuration would start a profile for every model.
    own = [re.sub(r"^\[profiles", "[overrides.profiles", line) for line in lines]
    where = f"{found.stem}.toml"
    if layers.profiles_from == "override":
        where, lines = "its [[overrides]], at the end", own
    elif found.source:  # Its sidecar would be lost with the next download.
        match = f"match = {json.dumps(found.stem, ensure_ascii=False)}"
        where, lines = layers.config_file, ["[[overrides]]", match, *own]
    return f"{where}:\n" + textwrap.indent("\n".join(lines), "    ")


def place_of_profile(found: ModelFile, layers: Layers, name: str) -> str:
    """The file and the table to edit, or else the model, for a profile that is written nowhere."""
    table = f"profiles.{toml_key(name)}"
    return {
        "sidecar": f"{found.stem}.toml: {table}",
        "override": f"{layers.config_file}: overrides.{table}, for {found.stem}",
        "host": f"{layers.config_file}: {table}, for {found.stem}",
    }.get(layers.profiles_from, found.file)


def check_keep_fp32(model: SourceModel, layers: Layers, build: BuildConfig) -> None:
    for pattern in layers.sidecar.build.keep_fp32 or ():
        if pattern in (build.keep_fp32 or ()) and not model.info.node_patterns[pattern]:
            raise SidecarError(
                f'keep_fp32: "{pattern}" matches no node name or operator. '
                f"Correct or remove it. Its operators: {quoted(sorted(model.info.operators))}."
            )


def suggest_profile(
    name: str, written: Profile, inputs: tuple[Tensor, ...], answer: ShapeAnswer
) -> list[str]:
    """The lines of `[profiles.<name>]`. Of what is written, `values` and `fixed` are kept."""
    spans = {place: answer.spans[place[:2]] for place in dynamic_axes(inputs)}
    leading = {span for place, span in spans.items() if place.position == 0}
    batch = leading.pop() if len(leading) == 1 else None
    dims = dict(_dims(spans, batch, inputs))
    lines = [f"[profiles.{name}]", *([f"batch = {batch}"] if batch else [])]
    lines += _table("dims", dims)
    axes, values = Axes(Profile(batch, dims), inputs), written_values(written, inputs)
    unnamed = {place.input for place, span in spans.items() if axes.at(place) != span}
    shapes = resolve(Profile(), inputs, answer.spans).shapes
    for tensor in inputs:
        parts = [_bounds(shapes[tensor.name])] if tensor.name in unnamed else []
        parts += [f"values = {{ {_bounds(values[tensor.name])} }}"] if tensor.name in values else []
        if parts:
            lines.append(f"inputs.{toml_key(tensor.name)} = {{ {', '.join(parts)} }}")
    return [*lines, *_table("fixed", written.fixed)]


def _table(name: str, table: Mapping[str, object]) -> list[str]:
    items = (f"{toml_key(k)} = {json.dumps(v, ensure_ascii=False)}" for k, v in table.items())
    return [f"{name} = {{ {', '.join(items)} }}"] if table else []


def _dims(
    spans: dict[DynamicAxis, Span], batch: Span | None, inputs: tuple[Tensor, ...]
) -> Iterator[tuple[str, Span | str]]:
    named = {place.name: span for place, span in spans.items() if place.name}
    batches = {place.name for place in spans if batch and place.position == 0}
    plain = {n: span for n, span in named.items() if not terms(n) and n not in batches}
    yield from ((name, span) for name, span in plain.items() if not name.isdecimal())
    axes = Axes(Profile(batch, dict(plain)), inputs)
    for name, span in named.items():
        if terms(name) and axes.named(name) != span:  # Its label is not the sum that it is.
            pairs = (p for p in combinations(plain, 2) if total(plain[n] for n in p) == span)
            yield name, next((" + ".join(pair) for pair in pairs), span)


def _bounds(given: Range) -> str:
    return ", ".join(f"{bound} = {list(getattr(given, bound))}" for bound in BOUNDS)
