"""The inputs that a repair is proved on: real ones, and made-up ones at several shapes."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from onnx import GraphProto

from trtd.compiler.graph.dataset import Case, Dataset, least_batches
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.seeding import seeded_cases, table_rows
from trtd.compiler.graph.sizing import size_settings
from trtd.runtime.arrays import Array
from trtd.runtime.protocol import Range

Ranges = Mapping[str, Range]
_Bound = Literal["min", "opt", "max"]
_BOUNDS: tuple[_Bound, ...] = ("opt", "min", "max")
_REAL_CASES = 4
_SMALL = 4096  # Elements of input. A profile's max is tried only if it is no larger.
_SIGNED_SPREAD = 3.0
_INTEGER_RANGES = (4, 100)  # A case that the original refuses is dropped.


def proof_cases(
    original: GraphProto,
    graph: GraphProto,
    shapes: Ranges,
    values: Ranges,
    data: Path | None,
    step: int | None,
) -> Iterator[Case]:
    """`graph` is the repaired one. With `step`, each batch is a multiple of it."""
    if data:
        dataset = Dataset.open(data, model_inputs(graph), "the sample data")
        batches = dict.fromkeys(batched_inputs(graph), 2 * step) if step else None
        yield from islice(dataset.cases(batches or least_batches(shapes), shapes), _REAL_CASES)
    for point in _points(shapes, values, batched_inputs(graph), step):
        seeded = seeded_cases(graph, *point, count=2, lengthen=False)
        first, second = (case | _cache_lengths(original, case) for case in islice(seeded, 2))
        yield first
        settings = size_settings(graph, second)
        yield (case := {n: x if n in settings else _signed(n, x) for n, x in second.items()})
        plain = [name for name in case if _is_plain_integer(graph, name, case[name], values)]
        for most in _INTEGER_RANGES if plain else ():
            draw = np.random.default_rng(most).integers
            yield case | {n: draw(0, most, case[n].shape, case[n].dtype) for n in plain}


def _cache_lengths(graph: GraphProto, case: Case) -> Case:
    """GroupQueryAttention runs only if its lengths agree with its tokens and its cache."""
    node = next((each for each in graph.node if each.op_type == "GroupQueryAttention"), None)
    tokens = next((array.shape[1] for array in case.values() if array.ndim > 1), None)
    if not node or not tokens or len(node.input) < 7:
        return {}
    past, _, last, total = node.input[3:7]
    length = tokens + (case[past].shape[2] if past in case else 0)
    given = {last: length - 1, total: length}
    return {name: np.full_like(case[name], given[name]) for name in given.keys() & case.keys()}


def _points(
    shapes: Ranges, values: Ranges, batched: set[str], step: int | None
) -> Iterator[tuple[dict[str, Range], dict[str, Range]]]:
    """The profile's opt and min, a point with several samples and tokens, and its max if small."""
    several = {
        name: [
            max(least, min(most, opt if axis and opt > 1 else 8 if axis else 3))
            for axis, (least, opt, most) in enumerate(
                zip(r["min"], r["opt"], r["max"], strict=True)
            )
        ]
        for name, r in shapes.items()
    }
    points: list[tuple[dict[str, list[int]], _Bound]] = [(several, "opt")]
    points += [({name: r[at] for name, r in shapes.items()}, at) for at in _BOUNDS]
    seen = []
    for sizes, at in points:
        if at == "max" and sum(map(math.prod, sizes.values())) > _SMALL:
            continue
        if step:
            sizes = {
                n: [-(-s[0] // step) * step, *s[1:]] if n in batched else s
                for n, s in sizes.items()
            }
        given = {name: r[at] for name, r in values.items()}
        if (sizes, given) not in seen:
            seen.append((sizes, given))
            yield _exactly(sizes), _exactly(given)


def _exactly(sizes: Mapping[str, list[int]]) -> dict[str, Range]:
    return {name: Range(min=each, opt=each, max=each) for name, each in sizes.items()}


def _signed(name: str, array: Array) -> Array:
    """Seeded floats lie between 0 and 1, which never reaches the other side of a comparison."""
    if array.dtype.kind != "f" or "mask" in name.lower():
        return array
    return np.asarray((array - 0.5) * 2 * _SIGNED_SPREAD, array.dtype)


def _is_plain_integer(graph: GraphProto, name: str, array: Array, values: Ranges) -> bool:
    """Nothing says what it means, so it was seeded with 0 and 1."""
    is_named = any(word in name.lower() for word in ("mask", "len", "position"))
    return array.dtype.kind == "i" and not (is_named or name in values or table_rows(graph, name))


def batched_inputs(graph: GraphProto) -> set[str]:
    firsts = {x.name: dims[0] for x in graph.input if (dims := x.type.tensor_type.shape.dim)}
    return {name for name, dim in firsts.items() if dim == next(iter(firsts.values()))}
