"""What TensorRT must know before it runs, and that folding alone does not give it."""

import onnx_ir as ir

from trtd.compiler.repair.replacement import (
    INT64,
    Outputs,
    Replacement,
    Rule,
    Size,
    producer,
    rank_of,
)


def squeeze(op: Replacement) -> Outputs:
    """A dynamic axis is kept: TensorRT cannot let the number of axes depend on a size."""
    x, axes = op.inputs(2)
    if axes is not None or not rank_of(x):
        return None
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return op.Squeeze(x, ones) if ones else op.Identity(x)


def slice_axes(op: Replacement) -> Outputs:
    """With no axes, TensorRT wants a start for every axis, and ONNX only for the first ones."""
    x, starts, ends, axes, steps = op.inputs(5)
    if axes is not None or starts.shape is None or not starts.shape.is_static():
        return None
    if x.shape is not None and len(x.shape) == starts.shape[0]:
        return None
    count, dtype = starts.shape[0], starts.dtype
    steps = steps or op.constant([1] * count, dtype)
    return op.Slice(x, starts, ends, op.constant(range(count), dtype), steps)


def non_zero(op: Replacement) -> Outputs:
    """Before opset 11, exporters wrote a range as the places of a tensor of ones."""
    x = op.inputs(1)[0]
    fill = producer(x, "ConstantOfShape")
    value = fill.attributes.get_tensor("value") if fill else None
    return op.places(x, rank_of(x)) if value is not None and value.numpy().all() else None


def count(op: Replacement) -> Outputs:
    """How many NonZero finds, where nothing asks which they are."""
    search = producer(op.inputs(1)[0], "NonZero")
    if not search or any(node.op_type != "Shape" for node in search.outputs[0].consumers()):
        return None
    mask = search.inputs[0]
    assert mask is not None
    found = op.ReduceSum(op.cast(op.cast(op.reshape(mask, -1), ir.DataType.BOOL), INT64))
    sizes: list[Size] = [rank_of(mask), found]
    return op.sizes(*sizes[op.attribute("start") : op.attribute("end")])


RULES: dict[str, Rule] = {"NonZero": non_zero, "Slice": slice_axes, "Squeeze": squeeze}
LAST_RULES: dict[str, Rule] = {"Shape": count}
