"""Finds, before a run, a tensor that the shapes of its inputs would make too large."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from trtd.compiler.graph.constants import Allowance
from trtd.compiler.graph.inference import Value
from trtd.compiler.graph.structure import constants, walk
from trtd.compiler.graph.tracer import Trace, Tracer
from trtd.runtime.arrays import Array

# They are told the size of their result, so a few bytes of a file can ask for any.
_GROWING = frozenset({"ConstantOfShape", "Expand", "Pad", "Range", "Resize", "Tile"})
_USUAL_GROWTH = 8  # Of an earlier tensor, by padding it, upsampling it or making zeros like it.


class Growth:
    def __init__(self, model: ir.Model) -> None:
        self._inputs, self._nodes = list(model.graph.inputs), list(walk(model.graph))
        self._weights = list(constants(model.graph).values())
        can_grow = any(node.op_type in _GROWING for node in self._nodes)
        self._tracer = Tracer(model) if can_grow else None
        self._passed: set[object] = set()

    def check(self, case: Mapping[str, Array]) -> None:
        """Raises `ConstantTooLarge`. Only the first case of each shape is traced."""
        shapes = tuple((name, array.shape) for name, array in case.items())
        if self._tracer and shapes not in self._passed:
            self._check_trace(self._tracer.trace({name: _traced(x) for name, x in case.items()}))
            self._passed.add(shapes)

    def _check_trace(self, trace: Trace) -> None:
        given = sum(trace.of(value).byte_size for value in self._inputs)
        allowance, largest = Allowance.of(self._weights, given), 0
        for node in self._nodes:
            for made in map(trace.of, node.outputs):
                count = math.prod(made.sizes or ())
                if node.op_type not in _GROWING:
                    largest = max(largest, count)
                elif count > _USUAL_GROWTH * largest:
                    allowance.check(node, made)


def _traced(array: Array) -> Value:
    """With the values of what may be a shape."""
    if array.dtype.kind == "i" and array.ndim <= 1 and array.size <= 32:
        return Value.of(array)
    return Value(ir.DataType.from_numpy(array.dtype), array.shape)
