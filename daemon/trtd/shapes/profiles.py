"""A written profile beside one model: the names that match, its constants, and flags over it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from trtd.base.errors import ModelError, SidecarError, did_you_mean, quoted
from trtd.base.modes import UNREAD
from trtd.base.patterns import matches
from trtd.config.build import BuildConfig
from trtd.config.layers import DEFAULT_BATCH, Layers
from trtd.config.profiles import Constant, InputRanges, Profile, Range
from trtd.models.info import Tensor
from trtd.shapes.axes import Axes, describe, dynamic_axes, lookup, plain_names


def unmatched(profile: Profile, inputs: tuple[Tensor, ...]) -> list[str]:
    """A sentence for each name in the profile that the model lacks."""
    if not (profile.inputs or profile.dims):
        return []
    names, axes = [tensor.name for tensor in inputs], _named_axes(inputs)
    used_inputs, used_dims = _used_inputs(profile, inputs), _used_dims(profile, axes)
    sentences = [_no_input(key, names) for key in profile.inputs if key not in used_inputs]
    sentences += [_no_axis(key, axes) for key in profile.dims if key not in used_dims]
    return sentences + broken_sums(profile, inputs)


def broken_sums(profile: Profile, inputs: tuple[Tensor, ...]) -> list[str]:
    """A sentence for each part of a sum that neither the model nor `dims` has."""
    axes = _named_axes(inputs)
    return [
        f'dims gives "{key}" as "{profile.dims[key]}", but {_no_axis(part, axes)} '
        'Write a range, like [1, 8, 32], or axes and numbers joined by "+".'
        for key, part in _unknown_parts(profile, axes)
    ]


def matched(profile: Profile, inputs: tuple[Tensor, ...]) -> Profile:
    """The profile without what `unmatched` lists."""
    axes = _named_axes(inputs)
    used = _used_dims(profile, axes) - {key for key, _ in _unknown_parts(profile, axes)}
    dims = {key: dim for key, dim in profile.dims.items() if key in used}
    given = {key: profile.inputs[key] for key in _used_inputs(profile, inputs)}
    return Profile(profile.batch, dims, given, profile.fixed, profile.precision)


def _named_axes(inputs: tuple[Tensor, ...]) -> list[str]:
    return sorted({place.name for place in dynamic_axes(inputs) if place.name})


def _used_inputs(profile: Profile, inputs: tuple[Tensor, ...]) -> list[str]:
    return [key for key in profile.inputs if any(matches(tensor.name, key) for tensor in inputs)]


def _used_dims(profile: Profile, axes: list[str]) -> set[str]:
    """A key may also name a part of one of the profile's own sums."""
    sums = [dim.strip() for dim in profile.dims.values() if isinstance(dim, str)]
    names = plain_names([*axes, *sums])
    return {k for k in profile.dims if k in axes or any(matches(name, k) for name in names)}


def _unknown_parts(profile: Profile, axes: list[str]) -> Iterator[tuple[str, str]]:
    known, used = {*plain_names(axes), *profile.dims}, _used_dims(profile, axes)
    for key, dim in profile.dims.items():
        if isinstance(dim, str) and key in used:
            yield from ((key, part) for part in plain_names([dim.strip()]) if part not in known)


def _no_input(name: str, inputs: list[str]) -> str:
    hint = did_you_mean(name, inputs)
    return f'the model has no input "{name}".{hint} Its inputs: {quoted(inputs)}.'


def _no_axis(name: str, axes: list[str]) -> str:
    hint = did_you_mean(name, axes)
    return f'the model has no dynamic axis "{name}".{hint} Its named axes: {quoted(axes)}.'


def fixed_inputs(
    layers: Layers, profile: str, build: BuildConfig, inputs: tuple[Tensor, ...]
) -> dict[str, Constant]:
    """A name that the model lacks is an error in its sidecar, and is skipped anywhere else."""
    fixed = (build.fixed or {}) | layers.profiles[profile].fixed
    own = layers.sidecar.profiles.get(profile)
    in_sidecar = (layers.sidecar.build.fixed or {}) | (own.fixed if own else {})
    names = [tensor.name for tensor in inputs]
    for name in sorted(fixed.keys() & in_sidecar.keys() - set(names)):
        raise SidecarError(f"fixed: {_no_input(name, names)}")
    if inputs and fixed.keys() >= set(names):
        raise ModelError(
            "fixed names every input, which leaves an engine nothing to do. Remove one."
        )
    return {t.name: _constant(t, fixed[t.name]) for t in inputs if t.name in fixed}


def _constant(tensor: Tensor, value: Constant) -> Constant:
    if value == UNREAD:
        return value
    subject = f'fixed: input "{tensor.name}" is {tensor.dtype} {describe(tensor.shape)}'
    if tensor.shape is None or dynamic_axes([tensor]):
        raise ModelError(f"{subject}. Only an input whose shape is fixed can become a constant.")
    numbers = value if isinstance(value, tuple) else (value,)
    count = math.prod(axis for axis in tensor.shape if isinstance(axis, int))
    if len(numbers) not in (1, count):
        raise ModelError(f"{subject}, and is given {len(numbers)} values. Give one, or {count}.")
    kind = bool if tensor.dtype == "bool" else int if "int" in tensor.dtype else float
    if wrong := [n for n in numbers if kind(n) != n or not _fits(n, tensor.dtype)]:
        raise ModelError(f"{subject}, which cannot hold {wrong[0]}. Give a value of that type.")
    return kind(numbers[0]) if len(set(numbers)) == 1 else tuple(map(kind, numbers))


def _fits(number: float, dtype: str) -> bool:
    unsigned, is_integer, bits = dtype.partition("int")
    if not is_integer:
        return dtype == "bool" or "float" in dtype
    least = 0 if unsigned else -(1 << (int(bits) - 1))
    return least <= number < least + (1 << int(bits))


def under_flags(layers: Layers, flags: Profile, inputs: tuple[Tensor, ...]) -> Layers:
    """A name that the model lacks stays, to be refused, only if a sidecar or a flag has it."""
    bases = layers.profiles
    if layers.profiles_from != "sidecar":
        bases = {name: matched(base, inputs) for name, base in bases.items()}
    profiles = {name: _overlaid(base, flags, inputs) for name, base in bases.items()}
    return replace(layers, profiles=profiles, profiles_from="flags")


def _overlaid(base: Profile, flags: Profile, inputs: tuple[Tensor, ...]) -> Profile:
    # What the flags decide is written by exact name, so that no rule of `base` can beat it.
    axes = Axes(flags, inputs)
    names = plain_names(place.name for place in dynamic_axes(inputs))
    dims = {name: span for name in names if (span := axes.named(name))}
    given = {}
    for tensor in inputs:
        old = lookup(base.inputs, tensor.name) or InputRanges()
        new = lookup(flags.inputs, tensor.name) or InputRanges()
        shape = new.shape or _patched(old.shape, tensor, axes)
        if (values := new.values or old.values) or shape:  # One that is `fixed` has neither.
            given[tensor.name] = InputRanges(shape, values)
    return Profile(
        flags.batch or base.batch or DEFAULT_BATCH,
        base.dims | flags.dims | dims,
        base.inputs | flags.inputs | given,
        base.fixed,
        base.precision,
    )


def _patched(shape: Range | None, tensor: Tensor, axes: Axes) -> Range | None:
    if shape is None or not shape.opt:
        return shape
    flagged = {place.position: axes.at(place) for place in dynamic_axes([tensor])}
    return Range.of(flagged.get(position) or span for position, span in enumerate(shape.spans()))
