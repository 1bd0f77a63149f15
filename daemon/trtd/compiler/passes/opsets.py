"""Raises a graph to the opset that a precision's types and operators need."""

from onnx import defs, version_converter
from onnx.shape_inference import InferenceError

from trtd.compiler.graph.exemptions import record_labels
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.normal_form import infer_shapes
from trtd.compiler.graph.operators import HEAVY, STANDARD_DOMAINS
from trtd.compiler.graph.traversal import walk
from trtd.compiler.passes.halves import BF16
from trtd.runtime.failures import Refused

_IR_VERSIONS = {19: 9, 21: 10, 22: 10}  # The first that has the types of each opset.
_BF16_FOR_MOST, _BF16_FOR_ALL = 16, 22
_ASIDE = "trtd.aside"


def raise_opset(model: OnnxModel, opset: int, precision: str) -> None:
    model.proto.ir_version = max(model.proto.ir_version, _IR_VERSIONS.get(opset, 0))
    if model.opset >= opset:
        return
    # ONNX Runtime puts operators of its own in ONNX's domain, which stops the converter.
    for node in walk(model.graph.node):
        if node.domain in STANDARD_DOMAINS and not defs.has(node.op_type, model.opset):
            node.domain = _ASIDE
    imports = model.proto.opset_import
    imports.add(domain=_ASIDE, version=1)
    try:
        raised = version_converter.convert_version(model.proto, opset)
    except (RuntimeError, InferenceError, version_converter.ConvertError) as error:
        raise Refused(
            f"{precision} needs opset {opset}, and the graph cannot be raised to it from "
            f"{model.opset}. Export it with opset {opset} or later."
        ) from error
    model.proto.CopyFrom(raised)
    imports = model.proto.opset_import
    del imports[[each.domain for each in imports].index(_ASIDE)]
    for node in walk(model.graph.node):
        if node.domain == _ASIDE:
            node.domain = ""


def describe_new_nodes(model: OnnxModel) -> None:
    """Label the nodes that raising added, and record their types."""
    record_labels(n for n in walk(model.graph.node) if not n.doc_string)
    model.proto.CopyFrom(infer_shapes(model.proto))


def raise_for_bf16(model: OnnxModel) -> None:
    """No further than its layers need, since older TensorRT knows fewer opsets."""
    heavy = {node.op_type for node in walk(model.graph.node)} & HEAVY
    late = any(not _has_bf16(op, _BF16_FOR_MOST) and _has_bf16(op, _BF16_FOR_ALL) for op in heavy)
    raise_opset(model, _BF16_FOR_ALL if late else _BF16_FOR_MOST, BF16.name)
    describe_new_nodes(model)


def _has_bf16(operator: str, opset: int) -> bool:
    constraints = (
        defs.get_schema(operator, opset).type_constraints if defs.has(operator, opset) else ()
    )
    return any(BF16.in_schemas in each.allowed_type_strs for each in constraints)
