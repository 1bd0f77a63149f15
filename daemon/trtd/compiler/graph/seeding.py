"""Makes up inputs that are valid for a model, the same ones every time."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto

from trtd.compiler.graph.dataset import Case
from trtd.compiler.graph.inputs import Input, model_inputs
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.graph.sizing import size_settings
from trtd.compiler.graph.traversal import constants, walk
from trtd.runtime.arrays import Array
from trtd.runtime.protocol import Range

# Over a single token, attention is the identity and hides every fault in it.
_SHORTEST_AXIS = 8
_HARD_SPREADS = (3, 1, 1)  # Normalised images and features have a spread of about 1.
_SAME_VALUES = frozenset(
    {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze"}
    | {"Tile", "Transpose", "Unsqueeze"}
)


def seeded_cases(
    graph: GraphProto,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
    *,
    count: int,
    lengthen: bool,
) -> Iterator[Case]:
    """Cases at the profile's opt shapes; with `lengthen`, short axes grow as far as it allows."""
    inputs = model_inputs(graph)
    sizes = {each.name: _shape(each, shapes.get(each.name), lengthen) for each in inputs}
    tables = {each.name: table_rows(graph, each.name) for each in inputs if each.dtype.kind != "f"}
    for index in range(count):
        random = np.random.default_rng(index)
        case = {}
        for each in inputs:
            name, shape = each.name, sizes[each.name]
            if name in values:
                made = np.reshape(values[name]["opt"], shape)
            elif "mask" in name.lower():
                made = _mask(shape, padded=index % 2 == 1)
            elif each.dtype.kind == "f":
                made = random.random(shape)  # in the domain of Log and Sqrt, and of images
            else:
                made = _integers(each, shape, tables[name], length_of(name, inputs, sizes), random)
            case[name] = np.asarray(made, each.dtype)
        yield case


def harder_cases(graph: GraphProto, like: Case) -> Iterator[Case]:
    """Cases of the same shapes that drive a model's activations higher than uniform noise does."""
    tables = {name: table_rows(graph, name) for name in like if like[name].dtype.kind != "f"}
    settings = size_settings(graph, like)
    for index, spread in enumerate(_HARD_SPREADS):
        random, case = np.random.default_rng(index), dict(like)
        for name, given in like.items():
            if "mask" in name.lower() or "position" in name.lower():
                continue
            if given.dtype.kind == "f" and name not in settings:
                case[name] = np.asarray(_smooth(given.shape, random) * spread, given.dtype)
            elif rows := tables.get(name):
                # As in text, low ids are common: they are the special tokens and the punctuation.
                ids = (rows + 1) ** random.random(given.shape) ** (1 + index) - 1
                case[name] = np.asarray(ids, given.dtype)
        yield case


def _smooth(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Noise averages out in a filter, and the flat areas of an image or a sound do not."""
    areas = tuple(min(size, 4) if axis > 1 else size for axis, size in enumerate(shape))
    pairs = zip(shape, areas, strict=True)
    places = (np.arange(size) * count // (size or 1) for size, count in pairs)
    flat = random.normal(size=areas)[np.ix_(*places)]
    return np.asarray((flat + random.normal(size=shape)) / np.sqrt(2))


def _shape(wanted: Input, profile: Range | None, lengthen: bool) -> tuple[int, ...]:
    if profile is None:
        if wanted.dims is None or None in wanted.dims:
            raise CannotRunGraph(f'no profile gives the shape of input "{wanted.name}"')
        return tuple(dim or 0 for dim in wanted.dims)
    if not lengthen:
        return tuple(profile["opt"])
    return tuple(
        opt if opt > 1 else min(most, _SHORTEST_AXIS if axis else 1)
        for axis, (opt, most) in enumerate(zip(profile["opt"], profile["max"], strict=True))
    )


def _mask(shape: tuple[int, ...], *, padded: bool) -> Array:
    mask = np.ones(shape)
    if padded and shape:
        mask[..., shape[-1] - shape[-1] // 4 :] = 0
    return mask


def _integers(
    wanted: Input,
    shape: tuple[int, ...],
    table_rows: int | None,
    length: int | None,
    random: np.random.Generator,
) -> Array:
    name = wanted.name.lower()
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (table_rows or shape[-1] or 1), shape)
    if table_rows:
        return random.integers(0, table_rows, shape)
    if wanted.dtype == np.uint8:
        return random.integers(0, 256, shape)
    if length is not None:
        return np.full(shape, length)
    return random.integers(0, 2, shape)


def length_of(
    name: str, inputs: Sequence[Input], shapes: Mapping[str, tuple[int, ...]]
) -> int | None:
    """The value of an input that gives the length of another's items, if this is one."""
    if "length" not in name.lower() and not name.lower().endswith(("len", "lens")):
        return None
    axes = [
        (dim is not None, each.name.partition("_")[0] != name.partition("_")[0], size)
        for each in inputs
        for dim, size in list(zip(each.dims or (), shapes[each.name], strict=False))[1:]
        if each.name != name
    ]
    # A dynamic axis before a static one, and of "text" rather than "speech" for "text_lengths".
    return min(axes)[2] if axes else 1


def table_rows(graph: GraphProto, name: str) -> int | None:
    """The size of the smallest embedding table that this input indexes."""
    tables = constants(graph)
    sizes = []
    for node, operand in readers_of(graph, name):
        if node.op_type == "Gather" and operand == 1 and node.input[0] in tables:
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            sizes.append(tables[node.input[0]].dims[axis])
    return min(sizes, default=None)


def readers_of(graph: GraphProto, name: str) -> Iterator[tuple[NodeProto, int]]:
    """Each node that reads a tensor's values as they are, and which of its operands they are."""
    copies = {name}
    for node in walk(graph.node):
        if node.op_type in _SAME_VALUES and node.input[0] in copies:
            copies.add(node.output[0])
        else:
            yield from ((node, n) for n, operand in enumerate(node.input) if operand in copies)
