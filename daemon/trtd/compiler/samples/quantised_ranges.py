"""The values that a quantised graph was calibrated for, as its first steps show.

Numbers from 0 to 1 may all round to one step, or all be clipped, and then every case is the same.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.flow import MOVING, sources
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import Constants, element_type
from trtd.compiler.samples.scales import Standard

_KEEPING = MOVING | {"Abs", "AveragePool", "LeakyRelu", "MaxPool", "Relu", "Resize"}
_FEWEST_STEPS = 8  # That numbers from 0 to 1 must span.
_LEAST_WIDTH = 1 / 8  # Of a range that does not clip most of them.
_MOST_NODES = 16  # Between an input and its steps. Further on, their size is a poor guess.
_Range = tuple[float, float, float]  # The lowest value, the highest, and one step.


def quantised_range(value: ir.Value, weights: Constants) -> Standard | None:
    """The range is two spreads to each side. None if numbers from 0 to 1 suit the input."""
    if element_type(value) is not ir.DataType.FLOAT:
        return None
    found = _ranges(value, weights, 1.0, 0.0, set(), _MOST_NODES)
    if not (finest := min(found, key=lambda each: each[2], default=None)):
        return None
    low, high, step = finest
    if step * _FEWEST_STEPS <= 1 and high - low >= _LEAST_WIDTH:
        return None
    return Standard(np.array((low + high) / 2), np.array((high - low) / 4))


def _ranges(
    value: ir.Value,
    weights: Constants,
    gain: float,
    offset: float | None,
    seen: set[ir.Node],
    room: int,
) -> Iterator[_Range]:
    """In the input's units. `value` is `gain * input + offset`, or only about that large."""
    for node, _ in value.uses() if room and 0 < gain < np.inf else ():
        if node in seen or value not in sources(node):
            continue
        seen.add(node)
        if steps := _steps(node, weights):
            low, high, step = steps
            if offset is None:
                low, high = -(half := (high - low) / 4), half  # The largest sums are far out.
            shift = offset or 0
            yield (low - shift) / gain, (high - shift) / gain, step / gain
        elif after := _after(node, value, weights, gain, offset):
            yield from _ranges(node.outputs[0], weights, *after, seen, room - 1)


def _steps(node: ir.Node, weights: Constants) -> _Range | None:
    if node.op_type == "Round":
        return _rounded(node, weights)
    if node.op_type != "QuantizeLinear" or node.inputs[1] not in weights:
        return None
    given = [weights.get(each) for each in node.inputs[2:] if each]
    dtype = given[0].dtype if given and given[0] else element_type(node.outputs[0])
    dtype, step = dtype or ir.DataType.UINT8, _mean(weights[node.inputs[1]])
    if dtype.is_floating_point():  # Its steps grow with its values.
        return None
    zero = _mean(given[0]) if given and given[0] else 0
    return ((dtype.min - zero) * step, (dtype.max - zero) * step, step) if step > 0 else None


def _rounded(node: ir.Node, weights: Constants) -> _Range | None:
    """A repair writes Round, Add and Clip for the steps that TensorRT lacks."""
    zero = 0.0
    for _ in range(2):
        if len(readers := node.outputs[0].consumers()) != 1:
            break
        node = readers[0]
        numbers = [_mean(weights[each]) for each in node.inputs[1:] if each in weights]
        if node.op_type == "Clip" and len(numbers) == 2:
            return numbers[0] - zero, numbers[1] - zero, 1
        if node.op_type != "Add" or not numbers:
            break
        zero = numbers[0]
    return None


def _after(
    node: ir.Node, value: ir.Value, weights: Constants, gain: float, offset: float | None
) -> tuple[float, float | None] | None:
    """The gain and the offset of its result, if that grows with the input."""
    operator = node.op_type
    if operator in _KEEPING:
        return gain, offset
    others = (each for each in node.inputs[:2] if each is not value)
    if (stored := next((weights[each] for each in others if each in weights), None)) is None:
        return None
    if operator in ("Conv", "Gemm", "MatMul") and len(stored.shape) > 1:
        is_first = operator == "Conv" or node.attributes.get_int("transB")
        results = stored.shape.numpy()[0 if is_first else -1]
        return gain * float(np.linalg.norm(array(stored).astype(np.float32))) / results**0.5, None
    if operator not in ("Add", "Div", "Mul", "Sub") or not stored.size:
        return None
    number, is_first = _mean(stored), node.inputs[0] is value
    if operator == "Add" or (operator == "Sub" and is_first):
        return gain, None if offset is None else offset + (number if operator == "Add" else -number)
    if number <= 0 or not (operator == "Mul" or (operator == "Div" and is_first)):
        return None
    factor = number if operator == "Mul" else 1 / number
    return gain * factor, None if offset is None else offset * factor


def _mean(tensor: ir.TensorProtocol) -> float:
    return float(array(tensor).astype(np.float64).mean())
