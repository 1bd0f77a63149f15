"""What operators demand of their inputs' shapes, where ONNX's own inference does not check it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx import NodeProto, helper

from trtd.runtime.arrays import Array


class Known(NamedTuple):
    """A tensor of a known shape."""

    shape: tuple[int, ...]
    data: Array | None
    is_weight: bool


class Violation(NamedTuple):
    cause: str
    rows: int | None = None  # Of the table that an index has passed.


_Inputs = Sequence[Known]
Attributes = dict[str, Any]


def violation(node: NodeProto, inputs: _Inputs, output: tuple[int, ...] | None) -> Violation | None:
    """`inputs` are the node's first ones, as far as their shapes are known."""
    count, check = _CHECKS.get(node.op_type, (0, None))
    if not check or len(inputs) < count:
        return None
    found = check(inputs, attributes_of(node), output)
    return Violation(found) if isinstance(found, str) else found


def attributes_of(node: NodeProto) -> Attributes:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def sliced_rows(node: ir.Node, inputs: _Inputs) -> int | None:
    """The rows of a weight that a Slice reads past. Slice clamps, so only a later node fails."""
    if node.op_type != "Slice" or len(inputs) < 3 or not inputs[0].is_weight:
        return None
    ends, axes = inputs[2].data, inputs[3].data if len(inputs) > 3 else range(len(inputs[0].shape))
    if ends is None or axes is None:
        return None
    sizes = ((inputs[0].shape[axis], end) for axis, end in zip(axes, ends, strict=False))
    return next((size for size, end in sizes if size < end < 2**31 - 1), None)


def starts_on_last_row(starts: Array | None, rows: int) -> bool:
    """Or past it. A table of one row is meant to broadcast."""
    return starts is not None and 0 < rows - 1 <= starts.max(initial=0)


def _reshape(inputs: _Inputs, _: Attributes, output: tuple[int, ...] | None) -> str | None:
    if output is not None and math.prod(output) != math.prod(inputs[0].shape):
        return f"cannot make {list(output)} of {list(inputs[0].shape)}"
    return None


def _gather(inputs: _Inputs, attributes: Attributes, _: object) -> Violation | None:
    return out_of_bounds(inputs[1].data, inputs[0], attributes.get("axis", 0))


def _rotary(inputs: _Inputs, _: Attributes, __: object) -> Violation | None:
    return out_of_bounds(inputs[3].data, inputs[1], 0)


def _elements(inputs: _Inputs, attributes: Attributes, _: object) -> Violation | str | None:
    data, indices = inputs[0].shape, inputs[1].shape
    axis = attributes.get("axis", 0) % len(data)
    is_inside = all(indices[other] <= data[other] for other in range(len(data)) if other != axis)
    if not is_inside or any(updates.shape != indices for updates in inputs[2:]):
        return f"cannot take {' and '.join(str(list(each.shape)) for each in inputs)}"
    return _gather(inputs, attributes, None)


def _scatter_nd(inputs: _Inputs, attributes: Attributes, _: object) -> Violation | str | None:
    data, indices, updates = (each.shape for each in inputs)
    if updates != (places := indices[:-1] + data[indices[-1] :]):
        return f"cannot put {list(updates)} in {list(places)}"
    return _gather_nd(inputs, attributes, None)


def _gather_nd(inputs: _Inputs, attributes: Attributes, _: object) -> Violation | None:
    if (indices := inputs[1].data) is None:
        return None
    first, axes = attributes.get("batch_dims", 0), range(indices.shape[-1])
    found = (out_of_bounds(indices[..., axis], inputs[0], first + axis) for axis in axes)
    return next(filter(None, found), None)


def out_of_bounds(indices: Array | None, table: Known, axis: int) -> Violation | None:
    rows = table.shape[axis]
    if indices is None or not indices.size or -rows <= indices.min() <= indices.max() < rows:
        return None
    worst = indices.max() if indices.max() >= rows else indices.min()
    return Violation(f"reads row {worst} of {rows}", rows if table.is_weight else None)


def _convolution(inputs: _Inputs, attributes: Attributes, _: object) -> str | None:
    weights = inputs[1].shape
    channels = weights[1] * attributes.get("group", 1)
    return _channels(inputs[0].shape[1], channels) or _window(inputs, attributes, weights[2:])


def _pool(inputs: _Inputs, attributes: Attributes, _: object) -> str | None:
    return _window(inputs, attributes, attributes["kernel_shape"])


def _window(inputs: _Inputs, attributes: Attributes, kernel: Sequence[int]) -> str | None:
    rank, is_padded = len(kernel), attributes.get("auto_pad", b"").startswith(b"SAME")
    pads, dilations = (
        attributes.get("pads", [0] * 2 * rank),
        attributes.get("dilations", [1] * rank),
    )
    for axis, size in enumerate(inputs[0].shape[2:]):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        if not size or (size + pads[axis] + pads[axis + rank] < reach and not is_padded):
            return f"has a kernel of {reach}, and gets only {size}"
    return None


def _channels(given: int, wanted: int) -> str | None:
    return None if given == wanted else f"has weights for {wanted}, and gets {given}"


def _per_channel(inputs: _Inputs, _: Attributes, __: object) -> str | None:
    return _channels(inputs[0].shape[1], inputs[1].shape[0])


def _layer_norm(inputs: _Inputs, _: Attributes, __: object) -> str | None:
    pairs = zip(inputs[0].shape[::-1], inputs[1].shape[::-1], strict=False)
    return next((_channels(given, size) for given, size in pairs if size not in (1, given)), None)


def _gemm(inputs: _Inputs, attributes: Attributes, output: tuple[int, ...] | None) -> str | None:
    a, b = inputs[0].shape, inputs[1].shape
    if (
        output
        and len(inputs) > 2
        and (bias := _layer_norm([Known(output, None, False), inputs[2]], {}, None))
    ):
        return bias
    return _channels(a[not attributes.get("transA")], b[bool(attributes.get("transB"))])


def _einsum(inputs: _Inputs, attributes: Attributes, _: object) -> str | None:
    terms = attributes["equation"].decode().replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, inputs, strict=False):
        shape, (head, _, tail) = operand.shape, term.partition("...")
        for letter, size in (
            *zip(head, shape, strict=False),
            *zip(tail[::-1], shape[::-1], strict=False),
        ):
            if size != 1 and sizes.setdefault(letter, size) != size:
                return f"cannot take {' and '.join(str(list(each.shape)) for each in inputs)}"
    return None


def _recurrent(inputs: _Inputs, attributes: Attributes, _: object) -> str | None:
    batch = inputs[0].shape[not attributes.get("layout")]
    if (
        len(inputs) > 5
        and (state := inputs[5].shape)
        and state[not attributes.get("layout")] != batch
    ):
        return f"has a state of {list(state)}, and gets a batch of {batch}"
    return _channels(inputs[0].shape[2], inputs[1].shape[2])


def _space_to_depth(inputs: _Inputs, attributes: Attributes, _: object) -> str | None:
    if any(size % attributes["blocksize"] for size in inputs[0].shape[2:]):
        return f"cannot cut {list(inputs[0].shape)} into blocks of {attributes['blocksize']}"
    return None


def _depth_to_space(inputs: _Inputs, attributes: Attributes, _: object) -> str | None:
    if inputs[0].shape[1] % attributes["blocksize"] ** 2:
        return f"cannot make blocks of {attributes['blocksize']} of {list(inputs[0].shape)}"
    return None


def _pad(inputs: _Inputs, attributes: Attributes, _: object) -> str | None:
    shape, pads = inputs[0].shape, inputs[1].data
    if attributes.get("mode") != b"reflect" or pads is None or len(pads) != 2 * len(shape):
        return None
    short = (size for pad, size in zip(pads, shape * 2, strict=True) if pad and pad >= size)
    return next((f"reflects more than the {size} that it gets" for size in short), None)


_Check = Callable[[_Inputs, Attributes, "tuple[int, ...] | None"], "Violation | str | None"]
# Each check, and how many inputs it needs.
_CHECKS: dict[str, tuple[int, _Check]] = {
    "Reshape": (1, _reshape),
    "Einsum": (2, _einsum),
    "Gemm": (2, _gemm),
    "Pad": (2, _pad),
    "SpaceToDepth": (1, _space_to_depth),
    "DepthToSpace": (1, _depth_to_space),
    "Gather": (2, _gather),
    "RotaryEmbedding": (4, _rotary),
    "GatherND": (2, _gather_nd),
    "ScatterND": (3, _scatter_nd),
    **dict.fromkeys(("GatherElements", "ScatterElements"), (2, _elements)),
    **dict.fromkeys(("Conv", "ConvInteger"), (2, _convolution)),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), (1, _pool)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), (2, _per_channel)),
    **dict.fromkeys(("LayerNormalization", "PRelu", "RMSNormalization"), (2, _layer_norm)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (2, _recurrent)),
    "ConvTranspose": (2, _per_channel),
}
# Neither inference nor the checks above cover all that these demand, so they need a real run.
UNCHECKED = frozenset(
    {"Attention", "Col2Im", "DeformConv", "DFT", "Einsum", "GroupNormalization", "MaxUnpool"}
    | {"QLinearConv", "RotaryEmbedding", "STFT"}
)
