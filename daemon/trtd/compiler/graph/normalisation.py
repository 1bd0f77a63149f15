"""Brings a model to the one form that rewrites and checks assume, and to a later opset.

Nodes are labelled and in running order, functions are inlined, no two tensors share a name, no
initializer doubles as an input, and types are recorded. None of that changes what it computes.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import GraphProto, defs, inliner, shape_inference, version_converter
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from trtd.compiler.graph.labels import is_exempt, label, record_label
from trtd.compiler.graph.storage import hide_maps, read_model, rewrite_with, skeleton
from trtd.compiler.graph.structure import (
    bodies,
    collector_paused,
    declare_like,
    name_of,
    new_node,
    opset_of,
    results,
    walk,
)
from trtd.runtime.failures import Refused

_INITIALIZERS_APART_FROM_INPUTS = 4  # the first IR version that allows it
_IR_VERSIONS = {19: 9, 21: 10, 22: 10}  # The first that has the types of each opset.
_BODIES = {"If": 2, "Loop": 1, "Scan": 1}
_ASIDE = "trtd.aside"


class CannotRaiseOpset(Exception):
    pass


def load_model(path: Path, keep_fp32: Collection[str] = ()) -> ir.Model:
    model = read_model(path)
    normalise(model, keep_fp32)
    return model


@collector_paused()
def normalise(model: ir.Model, keep_fp32: Collection[str] = (), *, infers: bool = True) -> None:
    """Calls that `keep_fp32` names are not inlined. `model.graph` may be a new one afterwards."""
    for node in walk(model.graph):
        record_label(node)
    inline_functions(model, keep_fp32)
    arrange(model)
    if infers:
        infer_shapes(model)


def arrange(model: ir.Model) -> None:
    """The part of the normal form that neither labels, inlines nor infers."""
    met: set[ir.Node | None] = {None}
    is_sorted = True
    for node in walk(model.graph):
        is_sorted &= all(value.producer() in met for value in node.inputs if value)
        met.add(node)
        _check_parts(node)
        if node.op_type == "Constant" and not node.domain:
            _spell_as_tensor(node)
    for value in model.graph.initializers.values():
        # What is declared of a weight may be vaguer than the weight.
        is_vague = value.is_graph_input() or value.type is None or value.shape is None
        if is_vague and (tensor := value.const_value) is not None:
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _INITIALIZERS_APART_FROM_INPUTS)
    _make_names_unique(model.graph, {}, set())
    if not is_sorted:  # ONNX demands running order, but TensorRT does not, so such models exist.
        try:
            model.graph.sort()
        except ValueError as error:
            raise Refused("the graph has a cycle. Export it again.") from error


def inline_functions(model: ir.Model, keep_fp32: Collection[str]) -> None:
    """With ONNX's inliner, since the gate finds the tensors of stored graphs by its names."""
    if not model.functions:
        return
    inner = [node for function in model.functions.values() for node in walk(function)]
    for node in inner:
        record_label(node)
    # No rewrite looks inside a call, so leaving one in place exempts all of it.
    nodes = (*walk(model.graph), *inner)
    exempt = sorted({(node.domain, node.op_type) for node in nodes if is_exempt(node, keep_fp32)})
    inlined = rewrite_with(
        lambda proto: inliner.inline_selected_functions(proto, exempt, exclude=True), model
    )
    model.graph = inlined.graph
    model.functions.clear()
    model.functions.update(inlined.functions)


def _check_parts(node: ir.Node) -> None:
    """Only what rewrites rely on: ONNX's own checker also refuses models that TensorRT builds."""
    if node.domain:
        return
    if not node.outputs:
        part = "output"
    elif node.op_type == "Constant" and not node.attributes:
        part = "value"
    elif node.op_type in _BODIES and len(bodies(node)) < _BODIES[node.op_type]:
        part = "body"
    else:
        return
    raise Refused(f'{node.op_type} node "{label(node)}" is missing its {part}. Export it again.')


def _spell_as_tensor(constant: ir.Node) -> None:
    for name in ("value_float", "value_floats"):
        if name in constant.attributes:
            value = np.array(constant.attributes.pop(name).value, np.float32)
            constant.attributes.add(ir.AttrTensor("value", ir.Tensor(value)))


def _make_names_unique(graph: ir.Graph, outer: dict[str, ir.Value], taken: set[str]) -> None:
    """Sibling bodies may use one name for different tensors."""
    defined = [*graph.inputs, *graph.initializers.values()]
    defined += [value for node in graph for value in results(node)]
    visible = outer | {name_of(value): value for value in defined}
    for value in dict.fromkeys(defined):
        if (name := name_of(value)) in taken:
            value.name = _numbered(name, len(taken))
        taken.add(name_of(value))
    for index, value in enumerate(graph.outputs):
        # onnx-ir does not link a body's output to the outer tensor that it names.
        is_made = value.producer() or value.is_graph_input() or value.is_initializer()
        if not is_made and (source := outer.get(name := name_of(value))):
            graph.append(copy := new_node("Identity", [source], f"{name}.{len(taken)}.passed"))
            declare_like(copy.outputs[0], value)
            graph.outputs[index] = copy.outputs[0]
            taken.add(name_of(copy.outputs[0]))
    for node in graph:
        for body in bodies(node):
            _make_names_unique(body, visible, taken)


def _numbered(name: str, number: int) -> str:
    """A suffix that a conversion added stays last, since it tells the tensor's type."""
    stem, mark, suffix = name.partition("__trtd_")
    return f"{stem}__trtd_{number}{mark}{suffix}"


def infer_shapes(model: ir.Model, *, data_prop: bool = False) -> None:
    """ONNX's own inference, which adds to the types and shapes that are recorded.

    onnx-ir's pass for it hides errors, and builds a second model to read the result.
    """
    try:
        inferred = shape_inference.infer_shapes(skeleton(model)[0], data_prop=data_prop)
    except shape_inference.InferenceError as error:
        raise Refused(f"the graph's types do not agree: {error}. Export it again.") from error
    except ValueError:  # As for a Loop with one input. The builder names the node at fault.
        return
    hide_maps(inferred)
    _record_types(model.graph, inferred.graph, {})


_Declared = tuple[ir.TypeProtocol | None, ir.Shape | None]


def _record_types(graph: ir.Graph, inferred: GraphProto, parsed: dict[bytes, _Declared]) -> None:
    values = {value.name: value for value in graph.inputs}
    for node, proto in zip(graph, inferred.node, strict=True):
        values.update((value.name, value) for value in node.outputs)
        for body in bodies(node):
            (found,) = (a.g for a in proto.attribute if node.attributes[a.name].value is body)
            _record_types(body, found, parsed)
    for each in (*inferred.value_info, *inferred.input, *inferred.output):
        if value := values.get(each.name):
            if (key := each.type.SerializeToString()) not in parsed:
                parsed[key] = (
                    ir.serde.deserialize_type_proto_for_type(each.type),
                    ir.serde.deserialize_type_proto_for_shape(each.type),
                )
            value.type, shape = parsed[key]
            value.shape = None if shape is None else shape.copy()


def raise_opset(model: ir.Model, opset: int) -> None:
    """If it is lower. `model.graph` is then a new one, in which the added nodes have no label."""
    model.ir_version = max(model.ir_version, _IR_VERSIONS.get(opset, 0))
    if (current := opset_of(model)) >= opset:
        return
    # ONNX Runtime puts operators of its own in ONNX's domain, which stops the converter.
    for node in walk(model.graph):
        if not node.domain and not defs.has(node.op_type, current):
            node.domain = _ASIDE
    model.opset_imports[_ASIDE] = 1
    try:
        raised = rewrite_with(lambda proto: version_converter.convert_version(proto, opset), model)
        model.graph = raised.graph
    except (RuntimeError, shape_inference.InferenceError, version_converter.ConvertError) as error:
        raise CannotRaiseOpset from error
    finally:
        del model.opset_imports[_ASIDE]
        for node in walk(model.graph):
            if node.domain == _ASIDE:
                node.domain = ""
