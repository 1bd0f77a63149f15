"""The operators that ONNX Runtime writes for x86, on channels in blocks of 8 or 16."""

import functools

import numpy as np

from trtd.compiler.repair.replacement import (
    Outputs,
    Replacement,
    Rule,
    Value,
    ask_runtime,
    constant_of,
)
from trtd.compiler.repair.rules.fused import convolution

_DOMAIN = "com.microsoft.nchwc"
_PROBE = f"""<ir_version: 10, opset_import: ["": 17, "{_DOMAIN}": 1]>
    g (float[1,4,1,1] x) => (float[1,C,1,1] y) {{ y = {_DOMAIN}.ReorderInput(x) }}"""
_PLAIN = "trtd.plain"  # Where a value in blocks keeps the plain one that it was made from.


def reorder_input(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    if op.attribute("channels_last"):
        x = op.Transpose(x, perm=[0, 3, 1, 2])
    missing = op.Mod(op.Neg(op.size(x, 1)), _block())
    return _blocked(op, op.Pad(x, op.sizes(0, missing), None, [1]))


def reorder_output(op: Replacement) -> Outputs:
    y = op.slice(_plain(op, op.inputs(1)[0]), 1, 0, op.attribute("channels"))
    return op.Transpose(y, perm=[0, 2, 3, 1]) if op.attribute("channels_last") else y


def conv(op: Replacement) -> Outputs:
    x, stored, bias, addend = op.inputs(4)
    block, weights = _block(), constant_of(stored)
    outputs, inputs, *kernel = weights.shape
    if inputs < block:  # Only the filters are in blocks, and a first layer's input is plain.
        weights = weights.reshape(-1, inputs, *kernel, block).transpose(0, 4, 1, 2, 3)
    else:
        weights = weights.reshape(outputs // block, -1, *kernel, block, block)
        weights = weights.transpose(0, 5, 1, 4, 2, 3)
    if inputs >= block or op.attribute("group", 1) > 1:
        x = _plain(op, x)
    filters = op.constant(weights.reshape(outputs, inputs, *kernel))
    return _blocked(op, convolution(op, x, filters, bias, addend and _plain(op, addend)))


def pool(op: Replacement) -> Outputs:
    x = _plain(op, op.inputs(1)[0])
    return _blocked(op, op.emit(op.node.op_type, 1, x, **op.attributes())[0])


def upsample(op: Replacement) -> Outputs:
    y = op.Resize(
        _plain(op, op.inputs(1)[0]),
        None,
        np.array(op.attribute("scales"), np.float32),
        mode=op.attribute("mode", "nearest"),
        nearest_mode="floor",
        coordinate_transformation_mode=op.attribute("coordinate_transformation_mode", "asymmetric"),
    )
    return _blocked(op, y)


@functools.cache
def _block() -> int:
    """No model records it. One made for another size does not run right here, nor is proved."""
    return int(ask_runtime(_PROBE, x=np.zeros((1, 4, 1, 1), np.float32)).shape[1])


def _blocked(op: Replacement, x: Value) -> Value:
    """The shape stays, and the values move. Standard operators may work on them as they lie."""
    parts = op.reshape(x, 0, -1, _block(), op.Shape(x, start=2))
    y = op.Reshape(op.Transpose(parts, perm=[0, 1, 3, 4, 2]), op.Shape(x))
    y.meta[_PLAIN] = x
    return y


def _plain(op: Replacement, x: Value) -> Value:
    if (source := x.meta.get(_PLAIN)) and source.producer().graph is op.node.graph:
        return op.Identity(source)
    parts = op.reshape(x, 0, -1, op.Shape(x, start=2), _block())
    return op.Reshape(op.Transpose(parts, perm=[0, 1, 4, 2, 3]), op.Shape(x))


RULES: dict[str, Rule] = {
    **{
        f"{_DOMAIN}.{scope}{kind}Pool": pool
        for scope in ("", "Global")
        for kind in ("Average", "Max")
    },
    f"{_DOMAIN}.Conv": conv,
    f"{_DOMAIN}.ReorderInput": reorder_input,
    f"{_DOMAIN}.ReorderOutput": reorder_output,
    f"{_DOMAIN}.Upsample": upsample,
}
