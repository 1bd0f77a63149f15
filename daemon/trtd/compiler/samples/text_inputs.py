"""Makes every input of a text model from the tokens of a batch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from trtd.compiler.graph.inputs import Input
from trtd.compiler.samples.source import Case, Fitting
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


class _Role(Enum):
    """Each value is what an input's name must contain. The first that fits wins."""

    SWITCH = "use_cache|use_past"
    MASK = "mask"
    POSITIONS = "position|pos_id"
    TYPES = "type|segment"
    PAST = "past|cache"
    LENGTHS = "length|lens?$"
    IDS = ""


_IDS = re.compile("ids?$|token|text|word")
_INSTEAD = "Give the samples as .npz files, or set that input under `fixed`."


@dataclass(frozen=True)
class TextInputs:
    ids: Input
    roles: dict[Input, _Role]

    @classmethod
    def of(cls, inputs: Sequence[Input], title: str) -> "TextInputs":
        roles = {}
        for each in inputs:
            if not (role := _role(each)):
                raise Refused(
                    f'{title} holds texts, and input "{each.name}" cannot be made from a text. '
                    + _INSTEAD
                )
            roles[each] = role
        ids = [each for each in inputs if roles[each] is _Role.IDS]
        if not ids:
            raise Refused(f"{title} holds texts, and no input takes token ids. Use .npz files.")
        if ids[1:] and (odd := [each.name for each in ids if not _IDS.search(each.name.lower())]):
            raise Refused(
                f'{title} holds texts, and it is not known what input "{odd[0]}" takes. {_INSTEAD}'
            )
        return cls(ids[0], roles)

    def batch_size(self, fitting: Fitting) -> int:
        if _rank(self.ids) == 1:
            return 1
        return (self.ids.dims or [None])[0] or fitting.batches.get(self.ids.name, 1)

    def lengths(self, fitting: Fitting, most: int) -> tuple[int, int]:
        """How few and how many tokens a case may have."""
        if self.ids.dims and (static := self.ids.dims[-1]):
            return static, static
        if allowed := fitting.ranges.get(self.ids.name):
            least = allowed["min"][-1]
            return least, max(least, min(most, allowed["max"][-1]))
        return 1, most

    def case(self, batch: Sequence[Tokens], least: int, pad_id: int, fitting: Fitting) -> Case:
        lengths = np.array([len(row.ids) for row in batch])
        length = max(least, int(lengths.max()))
        mask = np.arange(length) < lengths[:, None]
        ids, types = np.full(mask.shape, pad_id), np.zeros(mask.shape, int)
        ids[mask] = np.concatenate([row.ids for row in batch])
        types[mask] = np.concatenate([row.types for row in batch])
        pasts = {
            each.name: np.zeros(_past_shape(each, len(batch), fitting), each.dtype)
            for each, role in self.roles.items()
            if role is _Role.PAST
        }
        # A past that cannot be empty is masked out, so the text still starts at position 0.
        past = next((array.shape[-2] for array in pasts.values()), 0)
        made = {
            _Role.SWITCH: np.zeros(1),
            _Role.MASK: np.pad(mask, ((0, 0), (past, 0))),
            _Role.POSITIONS: np.tile(np.arange(length), (len(batch), 1)),
            _Role.TYPES: types,
            _Role.LENGTHS: lengths,
            _Role.IDS: ids,
        }
        return {
            each.name: pasts[each.name] if role is _Role.PAST else _as_input(made[role], each)
            for each, role in self.roles.items()
        }


def _rank(wanted: Input) -> int:
    return 2 if wanted.dims is None else len(wanted.dims)


def _role(wanted: Input) -> _Role | None:
    rank, is_integer = _rank(wanted), wanted.dtype.kind in "iu"
    fits = {
        _Role.SWITCH: rank <= 1,
        _Role.MASK: rank in (1, 2),
        _Role.PAST: rank >= 3 and "encoder" not in wanted.name.lower(),
        _Role.LENGTHS: is_integer and rank <= 1 and "past" not in wanted.name.lower(),
    }
    named = (role for role in _Role if re.search(role.value, wanted.name.lower()))
    role = next(named)
    return role if fits.get(role, is_integer and rank in (1, 2)) else None


def _past_shape(wanted: Input, batch: int, fitting: Fitting) -> list[int]:
    """As short as it may be. Of several dynamic axes, the first is the batch."""
    allowed = fitting.ranges.get(wanted.name)
    least = allowed["min"] if allowed else [0] * _rank(wanted)
    dynamic = [axis for axis, dim in enumerate(wanted.dims or ()) if dim is None]
    shape = [dim or least[axis] for axis, dim in enumerate(wanted.dims or ())]
    if dynamic[1:] or dynamic == [0]:
        shape[dynamic[0]] = batch
    return shape


def _as_input(value: Array, wanted: Input) -> Array:
    while value.ndim > _rank(wanted):
        value = value[0, ...]
    return value.astype(wanted.dtype)
