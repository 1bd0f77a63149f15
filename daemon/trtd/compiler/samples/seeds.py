"""Makes up inputs that are valid for a model, the same ones every time."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from enum import Enum, auto
from functools import cached_property
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtd.base.patterns import is_mask
from trtd.compiler.graph.compared import Compared, compared_constants, end_tokens
from trtd.compiler.graph.flow import MOVING, SCALING, reached
from trtd.compiler.graph.inputs import Input, model_inputs
from trtd.compiler.graph.operators import INDEXING
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.graph.size_inputs import whole_number_floats
from trtd.compiler.graph.structure import (
    constants,
    element_type,
    name_of,
    readers,
    shape_sources,
    walk,
)
from trtd.compiler.samples.peaks import Loud, Peaks, limits_of, smooth_noise
from trtd.compiler.samples.source import Case
from trtd.runtime.arrays import Array
from trtd.runtime.protocol import Range

Bound = Literal["min", "opt", "max"]
Ranges = Mapping[str, Range]
Shapes = Mapping[str, tuple[int, ...]]

_SAME_VALUES = frozenset(
    {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze"}
    | {"Tile", "Transpose", "Unsqueeze"}
)
_SURELY_POSITIONS = re.compile(r"(^|[_./])(position_ids?|cache_position)($|[:.])")
# These may as well be distances, or places that the caller picks.
_MAYBE_POSITIONS = re.compile(r"position|^pos(_ids)?$")
_LEAST_POSITIONS = 64  # A smaller table is more likely one of tags.
_SETTING_ELEMENTS = 16
_HARD_SPREADS = (3, 1, 1)  # Normalised images and features have a spread of about 1.
_SIGNED_SPREAD = 3.0
_INTEGER_RANGES = (4, 100)
_MOST_MODES = 8
_USUAL_SIZE = 64


class Role(Enum):
    """What an input holds, as far as its name, its type and its readers tell."""

    MASK = auto()
    POSITIONS = auto()
    REALS = auto()
    IDS = auto()  # rows of an embedding table
    LENGTHS = auto()  # of the items of another input
    BOUNDED = auto()  # places or counts whose limit is not known
    INTEGERS = auto()


def _role(wanted: Input, has_table: bool) -> Role:
    name = wanted.name.lower()
    tests = {  # The first that holds wins.
        Role.MASK: is_mask(name),
        Role.POSITIONS: "position" in name and "mask" not in name,
        Role.REALS: wanted.dtype.kind == "f",
        Role.IDS: has_table,
        Role.LENGTHS: re.search("length|lens?$", name),
        Role.BOUNDED: re.search("mask|len", name),
    }
    return next((role for role, holds in tests.items() if holds), Role.INTEGERS)


class InputMaker:
    def __init__(self, graph: ir.Graph) -> None:
        """Raises `CannotRunGraph` for an input that NumPy cannot make."""
        self.inputs = model_inputs(graph)
        self.guesses_positions = True  # A guess may narrow a choice, but not fail what is written.
        self.tables: dict[str, int] = {}  # The rows of the smallest table that an input indexes.
        self.end_tokens = end_tokens(graph)
        self._graph = graph
        self._summed, self._indices = set[str](), set[str]()
        self._weights = weights = constants(graph)
        for wanted, value in zip(self.inputs, graph.inputs, strict=True):
            for node, operand in readers(value, _SAME_VALUES) if wanted.dtype.kind != "f" else ():
                name, table = wanted.name, weights.get(node.inputs[0])
                if node.op_type == "CumSum" and operand == 0:
                    self._summed.add(name)
                elif node.op_type in INDEXING and operand == 1 and table is None:
                    self._indices.add(name)
                elif node.op_type == "Gather" and operand == 1 and table is not None:
                    rows = table.shape.numpy()[node.attributes.get_int("axis", 0)]
                    self.tables[name] = min(rows, self.tables.get(name, rows))
        self.roles = {i.name: _role(i, bool(self.tables.get(i.name))) for i in self.inputs}

    def plain(self, wanted: Input, shapes: Shapes) -> Array:
        """Values that are valid at any shape, and reach as far into tables as real ones."""
        name, shape, dtype = wanted.name, shapes[wanted.name], wanted.dtype
        is_picked = name in self._indices and "index" in name  # `mask_index` may be a place.
        is_ones = self.roles[name] is Role.MASK and not is_picked
        if is_ones or dtype.kind == "b" or name in self._summed:
            return np.ones(shape, dtype)
        if name in self._float_sizes:
            return np.full(shape, self._float_sizes[name], dtype)
        if dtype.kind == "f":
            return np.random.default_rng(0).random(shape, np.float32).astype(dtype)
        if shape and self._counts_tokens(wanted):
            masks = (s[-1] for n, s in shapes.items() if s and is_mask(n) and "encoder" not in n)
            end = max([shape[-1], *masks])
            return np.broadcast_to(np.arange(end - shape[-1], end, dtype=dtype), shape).copy()
        if name in self._indices:  # Only the first row is sure to be there.
            return np.zeros(shape, dtype)
        if self.roles[name] is Role.LENGTHS:
            return np.full(shape, self._length(name, shapes)).astype(dtype)
        # Not a padding token, which would take no position.
        return self._ended(name, np.full(shape, min(self.tables.get(name, 0) // 2, 100), dtype))

    def seeded(self, shapes: Ranges, values: Ranges, at: Bound = "opt") -> Iterator[Case]:
        """Random cases without end, at one bound of a profile. Every second one is padded."""
        sizes = {each.name: _shape(each, shapes.get(each.name), at) for each in self.inputs}
        for index in itertools.count():
            random, case = np.random.default_rng(index), {}
            for wanted in self.inputs:
                name = wanted.name
                if name in values:
                    made = np.reshape(values[name][at], sizes[name])
                elif self.roles[name] is Role.MASK:
                    made = _mask(sizes[name], is_padded=index % 2 == 1)
                else:
                    made = self._ended(name, self._drawn(wanted, sizes, random), 1 + index % 2)
                case[name] = np.asarray(made, wanted.dtype)
            yield case

    def harder(self, like: Case) -> Iterator[Case]:
        """Cases of the same shapes that drive activations higher than uniform noise does."""
        for index, spread in enumerate(_HARD_SPREADS):
            random, case = np.random.default_rng(index), dict(like)
            for name, given in like.items():
                if self.roles[name] is Role.REALS and not self._is_size_setting(name, given):
                    made = self.peaks.placed(name, smooth_noise(given.shape, random) * spread)
                    case[name] = np.asarray(made, given.dtype)
                elif self.roles[name] is Role.IDS:
                    # As in text, low ids are common: they are special tokens and punctuation.
                    ids = (self.tables[name] + 1) ** random.random(given.shape) ** (1 + index) - 1
                    case[name] = np.asarray(ids, given.dtype)
                elif self.roles[name] is Role.MASK and index == 1 and given.ndim:
                    # Padding on the left, where a causal mask leaves a token nothing to attend to.
                    case[name] = _mask(given.shape, is_padded=True)[..., ::-1].astype(given.dtype)
            yield case

    def varied(self, like: Case) -> Iterator[Case]:
        """Cases of the same shapes that take the graph's other branches, and a padded one.

        Most models have none. The model need not run on each.
        """
        choices = self._modes(like)
        # First each value alone, since there may be too many ways to combine them.
        alone = ({name: value} for name, values in choices.items() for value in values)
        combined = (
            dict(zip(choices, v, strict=True)) for v in itertools.product(*choices.values())
        )
        modes = itertools.chain(alone, combined if len(choices) > 1 else ())
        for mode in itertools.islice(modes, max(_MOST_MODES, sum(map(len, choices.values())))):
            if any((like[name] != value).any() for name, value in mode.items()):
                yield like | {name: np.full_like(like[name], value) for name, value in mode.items()}
        padded = {n: v - v // 4 for n, v in like.items() if self.roles[n] is Role.LENGTHS}
        for each in self._compared:
            given = like[each.input]
            # A graph may also tell padding by its value.
            is_filled = self.roles[each.input] in (Role.IDS, Role.REALS) and given.ndim > 1
            if is_filled and not each.is_ordering:
                shown = _mask(given.shape[:2], is_padded=True).astype(bool)
                padded[each.input] = np.where(shown.T, given.T, each.constant).T
        if any((value != like[name]).any() for name, value in padded.items()):
            yield like | {name: np.asarray(v, like[name].dtype) for name, v in padded.items()}

    def loudest(self, like: Case) -> Iterator[Loud]:
        """Cases of the same shapes with values as large as callers may send."""
        return self.peaks.loudest(like, self._numbers(like, (Role.REALS, Role.INTEGERS)))

    def unbounded(self, like: Case) -> Iterator[Loud]:
        """Cases of the same shapes with huge values, in the inputs that nothing bounds."""
        # A name such as "positions" or "lengths" may as well be that of places on a map.
        numbers = self._numbers(like, set(Role) - {Role.IDS})
        return self.peaks.unbounded(like, (n for n in numbers if self._may_be_large(n)))

    def wider(self, like: Case, left: Collection[str]) -> Iterator[Case]:
        """A seeded case with floats of both signs, and then with larger integers, but for `left`.

        Values between 0 and 1 never reach the other side of a comparison.
        """
        case, integers = dict(like), []
        for name, given in like.items():
            role, kind = self.roles[name], given.dtype.kind
            if kind == "f" and role is not Role.MASK and not self._is_size_setting(name, given):
                if not self.peaks.is_far(name):  # Such values lie on both sides of their centre.
                    case[name] = np.asarray((given - 0.5) * 2 * _SIGNED_SPREAD, given.dtype)
            elif kind == "i" and role is Role.INTEGERS and name not in left:
                integers.append(name)
        yield case
        for most in _INTEGER_RANGES if integers else ():
            draw = np.random.default_rng(most).integers
            yield case | {n: draw(0, most, case[n].shape, case[n].dtype) for n in integers}

    def _drawn(self, wanted: Input, shapes: Shapes, random: np.random.Generator) -> Array:
        name = wanted.name
        role, shape, rows = self.roles[name], shapes[name], self.tables.get(name)
        if name in self._float_sizes:
            return np.full(shape, self._float_sizes[name])
        if wanted.dtype.kind == "f":
            return self.peaks.drawn(name, shape, random)
        if role is Role.POSITIONS and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
        if role is Role.LENGTHS:
            return np.full(shape, self._length(name, shapes))
        return random.integers(0, rows or (256 if wanted.dtype == np.uint8 else 2), shape)

    def _ended(self, name: str, ids: Array, count: int = 1) -> Array:
        """Each sample gets `count` end tokens, at places of its own, if the graph needs them."""
        if (token := self.end_tokens.get(name)) is None or not ids.ndim:
            return ids
        places = np.random.default_rng(0).random(ids.shape).argsort(-1) < count
        return np.where(places, token, np.where(ids == token, token == 0, ids)).astype(ids.dtype)

    def _numbers(self, like: Case, roles: Collection[Role]) -> Iterator[str]:
        """The inputs that may be made large. A size or a count of rounds could take any time."""
        has_loop = any(node.op_type == "Loop" for node in walk(self._graph))
        return (
            name
            for value in self._graph.inputs
            if self.roles[name := name_of(value)] in roles
            and name not in self._sizing
            and not (has_loop and like[name].size == 1)
            and (like[name].dtype.kind == "f" or self._is_amount(value))
        )

    def _may_be_large(self, name: str) -> bool:
        """Those that count tokens or frames are bounded by another input's size."""
        if self.roles[name] in (Role.REALS, Role.INTEGERS):
            return True
        value = next(each for each in self._graph.inputs if each.name == name)
        is_weighed = any(
            node.op_type in ("Conv", "Gemm", "MatMul") and node.inputs[1] in self._weights
            for node in reached(value, MOVING)
        )
        return is_weighed and not _SURELY_POSITIONS.search(name.lower())

    def _modes(self, like: Case) -> dict[str, list[float]]:
        """The values of each input that lead to the branches of an If."""
        found: dict[str, list[float]] = {}
        for each in self._compared:
            if each.chooses_branch:
                values = (*found.get(each.input, ()), *_sides(each, like[each.input]))
                found[each.input] = list(dict.fromkeys(values))
        return found

    def _length(self, name: str, shapes: Shapes) -> int:
        axes = [
            (dim is not None, each.name.partition("_")[0] != name.partition("_")[0], size)
            for each in self.inputs
            for dim, size in list(zip(each.dims or (), shapes[each.name], strict=False))[1:]
            if each.name != name
        ]
        # A dynamic axis before a static one, and "text" rather than "speech" for "text_lengths".
        return min(axes)[2] if axes else 1

    def _counts_tokens(self, wanted: Input) -> bool:
        name, has_rows = wanted.name.lower(), len(wanted.dims or ()) > 1
        is_likely = has_rows and self.tables.get(wanted.name, 0) >= _LEAST_POSITIONS
        is_guessed = is_likely and self.guesses_positions and _MAYBE_POSITIONS.search(name)
        return bool(is_guessed or _SURELY_POSITIONS.search(name))

    def _is_amount(self, integers: ir.Value) -> bool:
        """The graph computes with it in floats, and picks no row and no branch by it."""
        name, nodes = name_of(integers), reached(integers, MOVING | SCALING | {"Clip"})
        is_mode = any(each.input == name and each.chooses_branch for each in self._compared)
        is_cast = any(element_type(node.outputs[0]) is ir.DataType.FLOAT for node in nodes)
        return is_cast and not is_mode and name not in self._indices

    def _is_size_setting(self, name: str, given: Array) -> bool:
        """Such as the speed of speech, at whose larger values a run may never end."""
        return given.size <= _SETTING_ELEMENTS and name in self._sizing

    @cached_property
    def _compared(self) -> list[Compared]:
        return compared_constants(self._graph)

    @cached_property
    def peaks(self) -> Peaks:
        return Peaks(self._graph, self._weights)

    @cached_property
    def _float_sizes(self) -> dict[str, int]:
        """For sizes, and speeds that divide one. Near 0 they would give nothing, or too much."""
        divisors = (
            wanted.name
            for wanted, value in zip(self.inputs, self._graph.inputs, strict=True)
            if wanted.dtype.kind == "f"
            and any(node.op_type == "Div" and at for node, at in readers(value, _SAME_VALUES))
            and wanted.name in self._sizing
        )
        sizes = dict.fromkeys(whole_number_floats(self._graph), _USUAL_SIZE)
        return dict.fromkeys(divisors, 1) | sizes

    @cached_property
    def _sizing(self) -> set[str]:
        return set(map(name_of, shape_sources(self._graph)))


def _shape(wanted: Input, profile: Range | None, at: Bound) -> tuple[int, ...]:
    if profile:
        return tuple(profile[at])
    if wanted.dims is None or None in wanted.dims:
        raise CannotRunGraph(f'no profile gives the shape of input "{wanted.name}"')
    return tuple(dim or 0 for dim in wanted.dims)


def _mask(shape: tuple[int, ...], *, is_padded: bool) -> Array:
    mask = np.ones(shape)
    if is_padded and shape:
        mask[..., shape[-1] - shape[-1] // 4 :] = 0
    return mask


def _sides(compared: Compared, given: Array) -> list[float]:
    """Values for which the comparison comes out each way."""
    constant = compared.constant
    if given.dtype.kind == "b":
        return [False, True]
    if not compared.is_ordering:
        return [constant, 0 if constant else 1]
    least, most = limits_of(given)
    return [each for each in (constant + 1, constant - 1) if least <= each <= most]
