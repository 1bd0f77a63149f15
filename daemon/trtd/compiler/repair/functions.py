"""Replaces an operator with the body that ONNX itself defines it by."""

from collections.abc import Callable, Container, Iterator
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

_DOMAIN = "trtd.inlined"
# Rules serve these better. The last two have loops for bodies, which TensorRT takes no better.
_HAS_RULE = ("DynamicQuantizeLinear", "Range", "SequenceMap")
# TensorRT has layers for these. They are inlined only once it has refused one.
_NATIVE = frozenset(
    {"CastLike", "Celu", "Clip", "DepthToSpace", "Elu", "Gelu", "Gemm", "GreaterOrEqual"}
    | {"HardSigmoid", "HardSwish", "LayerNormalization", "LeakyRelu", "LessOrEqual", "LogSoftmax"}
    | {"Mish", "PRelu", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "Relu"}
    | {"ReduceSumSquare", "Selu", "Shrink", "Softmax", "Softplus", "Softsign", "SpaceToDepth"}
    | {"ThresholdedRelu"}
)


def inline(
    model: ir.Model,
    is_blamed: Callable[[ir.Node], bool],
    spared: Container[ir.Node],
    names: Iterator[int],
) -> list[ir.Node]:
    """Returns the nodes that were replaced."""
    calls = []
    for node in model.graph.all_nodes():
        if node.op_type in _HAS_RULE or (node.op_type in _NATIVE and not is_blamed(node)):
            continue
        if node not in spared and (body := _body(node, model.opset_imports.get(node.domain, 1))):
            function = ir.serde.deserialize_function(body)
            function.domain, function.name = _DOMAIN, f"{node.op_type}_{next(names)}"
            function.opset_imports.update(model.opset_imports)
            for inner in function.all_nodes():
                inner.name = f"{node.name}/{inner.op_type}_{next(names)}"
                inner.doc_string = node.doc_string
            model.functions[function.identifier()] = function
            node.domain, node.op_type = function.domain, function.name
            node.resize_outputs(len(function.outputs))
            calls.append(node)
    if calls:
        InlinePass()(model)
    return calls


def _body(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    try:
        schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    except onnx.defs.SchemaError:
        return None
    fixed = [version for version in schema.function_opset_versions if version <= opset]
    built = [v for v in schema.context_dependent_function_opset_versions if v <= opset]
    if not (fixed or built) or any(v is not None and v.type is None for v in node.inputs):
        return None
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.name:
            node.attributes.add(ir.serde.deserialize_attribute(attribute.default_value))
    if fixed:
        data = schema.get_function_with_opset_version(max(fixed))
    else:
        types = [
            b"" if v is None else ir.serde.serialize_value(v).type.SerializeToString()
            for v in node.inputs
        ]
        proto = ir.serde.serialize_node(node).SerializeToString()
        data = schema.get_context_dependent_function_with_opset_version(max(built), proto, types)
    if not data:
        return None
    body = onnx.FunctionProto.FromString(data)
    # It declares the optional outputs that this node lacks, and computes nothing for them.
    for name in sorted(set(body.output) - {name for inner in body.node for name in inner.output}):
        body.node.append(onnx.helper.make_node("Identity", body.input[:1], [name]))
    return body
