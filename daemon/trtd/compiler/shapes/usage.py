"""What a graph does with an axis, as traces at different sizes of it show."""

from collections.abc import Iterator

import onnx_ir as ir

from trtd.compiler.graph.labels import label
from trtd.compiler.graph.structure import walk
from trtd.compiler.graph.tracer import Fault, Trace

_WINDOWED = frozenset({"AveragePool", "Conv", "LpPool", "MaxPool"})


def reader_in_order(graph: ir.Graph, one: Trace, other: Trace) -> ir.Node | None:
    """A layer that takes the axis in which the traces differ as time, and not as a batch."""
    for node in walk(graph):
        tensor = node.outputs[0] if node.op_type == "MatMul" else next(iter(node.inputs), None)
        sizes = zip(one.of(tensor).shape or (), other.of(tensor).shape or (), strict=False)
        moves = [first != second for first, second in sizes]
        if node.op_type in ("GRU", "LSTM", "RNN"):
            is_time = moves and moves[node.attributes.get_int("layout", 0)]
        elif node.op_type == "MatMul":  # Each row meets every other, as in attention.
            is_time = moves[-2:] == [True, True]
        else:
            is_time = node.op_type == "STFT" and any(moves[1:])
            is_time |= node.op_type in _WINDOWED and any(moves[2:])
        if is_time:
            return node
    return None


def change_of_rank(usual: Trace, other: Trace) -> Fault | None:
    """No plan can hold both branches of such an If, which PyTorch writes for `squeeze`."""
    for node in (each for each in usual.conditions if each in other.conditions):
        for value in node.outputs:
            was, now = usual.of(value).shape, other.of(value).shape
            if was is not None and now is not None and len(was) != len(now):
                return Fault(f'If node "{label(node)}" gives {len(now)} axes, and not {len(was)}')
    return None


def uneven_strides(graph: ir.Graph, trace: Trace) -> int:
    """How many strides do not divide what they are given. None does, at the size of training."""

    def remainders() -> Iterator[int]:
        for node in (each for each in walk(graph) if each.op_type in _WINDOWED):
            sizes, strides = trace.of(node.inputs[0]).sizes, node.attributes.get_ints("strides")
            pairs = zip((sizes or ())[2:], strides or (), strict=False)
            yield from (size % stride for size, stride in pairs if stride > 0)

    return sum(map(bool, remainders()))
