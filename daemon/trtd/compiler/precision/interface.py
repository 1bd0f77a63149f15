"""Makes a graph's fp32 inputs and outputs fp16, under the names that they had."""

from collections.abc import Iterable

import onnx_ir as ir

from trtd.compiler.graph.structure import (
    declare_like,
    element_type,
    forget_types,
    name_of,
    new_node,
)
from trtd.compiler.precision.halves import FP16

_WIDE = "__trtd_wide"


def narrow_interface(graph: ir.Graph) -> list[str]:
    """Returns notes."""
    inputs, outputs = _in_fp32(graph.inputs), _in_fp32(graph.outputs)
    if not inputs and not outputs:
        return ["io_precision has no effect: the model has no fp32 input or output"]
    casts = [_widened(graph, value) for value in reversed(inputs)]
    for value in outputs:
        if value not in inputs:
            casts += _narrowed(graph, value)
    # A value that is fp16 on both sides need not pass through fp32.
    for cast in casts:
        for reader, index in cast.outputs[0].uses():
            if reader.op_type == "Cast" and reader.graph is graph:
                reader.replace_input_with(index, cast.inputs[0])
        if not cast.outputs[0].uses():
            graph.remove(cast, safe=True)
    forget_types(graph)
    return []


def _in_fp32(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [each for each in dict.fromkeys(values) if element_type(each) is ir.DataType.FLOAT]


def _widened(graph: ir.Graph, value: ir.Value) -> ir.Node:
    """Returns the Cast that the input's readers now read."""
    uses = value.uses()
    cast = new_node("Cast", [value], name_of(value) + _WIDE, to=ir.DataType.FLOAT)
    for reader, index in uses:
        reader.replace_input_with(index, cast.outputs[0])
    if len(graph):
        graph.insert_before(graph[0], cast)
    else:
        graph.append(cast)
    value.type = ir.TensorType(FP16.element_type)
    return cast


def _narrowed(graph: ir.Graph, value: ir.Value) -> list[ir.Node]:
    """Returns the Cast that makes the output from fp16, if there is one."""
    name, maker = name_of(value), value.producer()
    value.name = name + _WIDE
    graph.append(cast := new_node("Cast", [value], name, to=FP16.element_type))
    declare_like(narrow := cast.outputs[0], value)
    narrow.type = ir.TensorType(FP16.element_type)
    graph.outputs[:] = [narrow if each is value else each for each in graph.outputs]
    if maker and maker.op_type == "Cast" and name_of(maker.inputs[0]) == name + FP16.suffix:
        return [maker]
    return []
