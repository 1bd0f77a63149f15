"""Brings a model to the one form that rewrites and checks assume.

Nodes are labelled and in running order, functions are inlined, no two tensors share a name, no
initializer doubles as an input, and types are recorded. None of that changes what it computes.
"""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, inliner, numpy_helper, shape_inference

from trtd.compiler.graph.exemptions import is_exempt, label, record_labels
from trtd.compiler.graph.operators import STANDARD_DOMAINS
from trtd.compiler.graph.traversal import bodies, reads, set_nodes, walk
from trtd.runtime.failures import Refused

_INITIALIZERS_APART_FROM_INPUTS = 4  # the first IR version that allows it
_BODIES = {"If": 2, "Loop": 1, "Scan": 1}


def normalise(model: ModelProto, keep_fp32: Sequence[str]) -> ModelProto:
    record_labels(model.graph.node)
    if model.functions:
        model = _inline(model, keep_fp32)
    for node in walk(model.graph.node):
        _check_parts(node)
    _separate_weights_from_inputs(model)
    _spell_constants_as_tensors(model.graph)
    _make_names_unique(model.graph, {}, set())
    _sort(model.graph)
    return infer_shapes(model)


def infer_shapes(model: ModelProto, *, data_prop: bool = False) -> ModelProto:
    try:
        return shape_inference.infer_shapes(model, data_prop=data_prop)
    except shape_inference.InferenceError as error:
        raise Refused(f"the graph's types do not agree: {error}. Export it again.") from error
    except ValueError:  # As for a Loop with one input. The builder names the node at fault.
        return model


def _inline(model: ModelProto, keep_fp32: Sequence[str]) -> ModelProto:
    nodes = list(walk(model.graph.node))
    for function in model.functions:
        record_labels(function.node)
        nodes += walk(function.node)
    # No rewrite looks inside a call, so leaving one in place exempts all of it.
    exempt = {(node.domain, node.op_type) for node in nodes if is_exempt(node, keep_fp32)}
    return inliner.inline_selected_functions(model, sorted(exempt), exclude=True)


def _check_parts(node: NodeProto) -> None:
    """Only what rewrites rely on: ONNX's own checker also refuses models that TensorRT builds."""
    if node.domain not in STANDARD_DOMAINS:
        return
    present = {
        "output": bool(node.output),
        "value": node.op_type != "Constant" or bool(node.attribute),
        "body": len(bodies(node)) >= _BODIES.get(node.op_type, 0),
    }
    for part, is_present in present.items():
        if not is_present:
            raise Refused(
                f'{node.op_type} node "{label(node)}" is missing its {part}. Export it again.'
            )


def _separate_weights_from_inputs(model: ModelProto) -> None:
    weights = {tensor.name for tensor in model.graph.initializer}
    for index, value in reversed(list(enumerate(model.graph.input))):
        if value.name in weights:
            del model.graph.input[index]
    model.ir_version = max(model.ir_version, _INITIALIZERS_APART_FROM_INPUTS)


def _spell_constants_as_tensors(graph: GraphProto) -> None:
    for node in walk(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name.startswith("value_float"):
            value = np.array(helper.get_attribute_value(node.attribute[0]), np.float32)
            tensor = numpy_helper.from_array(value)
            node.attribute[0].CopyFrom(helper.make_attribute("value", tensor))


def _make_names_unique(graph: GraphProto, outer: Mapping[str, str], taken: set[str]) -> None:
    """Sibling bodies may use one name for different tensors."""
    renamed = dict(outer)
    defined = [value.name for value in graph.input] + [value.name for value in graph.initializer]
    defined += [name for node in graph.node for name in node.output if name]
    for name in dict.fromkeys(defined):
        renamed[name] = _numbered(name, len(taken)) if name in taken else name
        taken.add(renamed[name])
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)
    for tensor in graph.initializer:
        tensor.name = renamed[tensor.name]
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        for body in bodies(node):
            _make_names_unique(body, renamed, taken)


def _numbered(name: str, number: int) -> str:
    """A suffix that a conversion added stays last, since it tells the tensor's type."""
    stem, mark, suffix = name.partition("__trtd_")
    return f"{stem}__trtd_{number}{mark}{suffix}"


def _sort(graph: GraphProto) -> None:
    """ONNX demands running order, but TensorRT forgives its absence, so such models exist."""
    for node in graph.node:
        for body in bodies(node):
            _sort(body)
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {
        index: [maker[name] for name in reads(node) if name in maker]
        for index, node in enumerate(graph.node)
    }
    if all(earlier < index for index in needs for earlier in needs[index]):
        return
    try:
        set_nodes(graph, [graph.node[index] for index in TopologicalSorter(needs).static_order()])
    except CycleError as error:
        raise Refused("the graph has a cycle. Export it again.") from error
