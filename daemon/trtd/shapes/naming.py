"""Which of the names in a profile a model has."""

from collections.abc import Iterator

from trtd.base.errors import did_you_mean, quoted
from trtd.base.patterns import matches
from trtd.config.profiles import Profile
from trtd.models.info import Tensor
from trtd.shapes.axes import dynamic_axes, plain_names


def unmatched(profile: Profile, inputs: tuple[Tensor, ...]) -> list[str]:
    """A sentence for each name in the profile that the model lacks."""
    names, axes = [tensor.name for tensor in inputs], _named_axes(inputs)
    used_inputs, used_dims = _used_inputs(profile, inputs), _used_dims(profile, axes)
    sentences = [
        f'it has no input "{key}".{did_you_mean(key, names)} Its inputs: {quoted(names)}.'
        for key in profile.inputs
        if key not in used_inputs
    ]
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


def _no_axis(name: str, axes: list[str]) -> str:
    hint = did_you_mean(name, axes)
    return f'it has no dynamic axis "{name}".{hint} Its named axes: {quoted(axes)}.'
