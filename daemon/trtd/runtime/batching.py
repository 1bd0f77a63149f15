"""Whether a server may join requests along the first axis, and cut each output apart again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from trtd.runtime.protocol import Range

Shapes = dict[str, tuple[int, ...]]
# The outputs' shapes for those of the inputs. -1 is an unknown size, and () an unknown rank.
Infer = Callable[[Shapes], Sequence[Sequence[int]]]

_EVERY_BATCH_UP_TO = 16


def are_batchable(profiles: Sequence[Mapping[str, Range]], infer: Infer) -> bool | None:
    answers = [is_batchable(ranges, infer) for ranges in profiles]
    return False if False in answers else all(answers) or None


def is_batchable(ranges: Mapping[str, Range], infer: Infer) -> bool | None:
    """Whether each output's first axis is the batch, and no other axis changes with the batch.

    None if `infer` cannot tell. `ranges` has every input.
    """
    spans = {(each["min"][0], each["max"][0]) for each in ranges.values()}
    if len(spans) != 1:
        return False
    least, most = spans.pop()
    is_proved = True
    for corner in _corners(ranges):
        rest = None
        for batch in _batches(max(least, 1), most):
            outputs = infer({name: (batch, *sizes) for name, sizes in corner.items()})
            if any(not shape or shape[0] < 0 for shape in outputs):
                is_proved = False
                break
            others = [tuple(shape[1:]) for shape in outputs]
            if any(shape[0] != batch for shape in outputs) or rest not in (None, others):
                return False
            rest = others
    return is_proved or None


def _corners(ranges: Mapping[str, Range]) -> Iterator[Shapes]:
    """The other axes at the profile's min, opt and max."""
    seen: list[Shapes] = []
    for bound in ("min", "opt", "max"):
        corner = {name: tuple(each[bound][1:]) for name, each in ranges.items()}
        if corner not in seen:
            seen.append(corner)
            yield corner


def _batches(least: int, most: int) -> list[int]:
    first = range(least, min(least + _EVERY_BATCH_UP_TO, most))
    return sorted({*first, max(least, most - 1), most})
