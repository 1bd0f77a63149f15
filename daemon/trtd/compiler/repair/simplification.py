"""The work around the rules: one opset, known shapes, folded constants, an unchanged interface."""

from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnx_shape_inference import (
    SYM_DATA_KEY,
    ShapeInferenceContext,
    infer_symbolic_shapes,
    registry,
)

from trtd.compiler.graph.constants import fold_constants
from trtd.compiler.graph.labels import record_label
from trtd.compiler.graph.normalisation import CannotRaiseOpset, arrange, raise_opset
from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import INT32, INT64, Unrepairable

OPSET = 21  # The rules write this or later. It is the first with blocked quantisation.
_IR_VERSION = 10
_DECLARED = "trtd.declared"
_DROPPED_MODE = ir.AttrString("coordinate_transformation_mode", "tf_half_pixel_for_nn")
# Folding these would turn small weights into large ones.
_NEVER_FOLDED = frozenset({"DequantizeLinear", "QuantizeLinear"})


class Interface:
    """The outputs as declared. Their shapes are set aside, since a trace may have left them."""

    def __init__(self, graph: ir.Graph) -> None:
        self.shapes = [value.shape for value in graph.outputs]
        self._declared = [(value.name, value.type) for value in graph.outputs]

    def mark(self, graph: ir.Graph) -> None:
        """For `declared_shape`."""
        for value, shape in zip(graph.outputs, self.shapes, strict=True):
            value.meta[_DECLARED] = shape

    def restore(self, graph: ir.Graph) -> None:
        for value, (name, type), shape in zip(
            graph.outputs, self._declared, self.shapes, strict=True
        ):
            value.name, value.type, value.shape = name, type or value.type, shape


def declared_shape(value: ir.Value) -> ir.Shape | None:
    """What the model says of an output of its own."""
    shape: ir.Shape | None = value.meta.get(_DECLARED)
    return shape


def label_nodes(model: ir.Model) -> dict[str, str]:
    """Give each node a name of its own, and return the operator of each name.

    What `keep_fp32` may call the node, its operator too, passes to all that replaces it.
    """
    if model.functions:
        common.InlinePass()(model)
    operators: dict[str, str] = {}
    for node in model.graph.all_nodes():
        outputs = [value.name for value in node.outputs if value.name]
        name = next(filter(None, (node.name, *outputs)), node.op_type)
        node.name = f"{name}_{len(operators)}" if name in operators else name
        record_label(node, name, node.op_type)
        operators[node.name] = node.op_type
    return operators


def normalise(model: ir.Model) -> bool:
    """Returns whether the opset was raised."""
    arrange(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Loop" and not any(node.inputs[1:]):
            _add_condition(node)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    opset = model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx", OPSET))
    if opset < OPSET:
        _raise_opset(model, opset)
    return opset < OPSET


def _add_condition(loop: ir.Node) -> None:
    """The passes drop a last input that is empty, and ONNX wants a Loop to have two."""
    always = ir.node("Constant", [], {"value": ir.tensor(True)}, name=f"{loop.name}/condition")
    always.outputs[0].name = always.name
    loop.prepend(always)
    loop.resize_inputs(2)
    loop.replace_input_with(1, always.outputs[0])


def _raise_opset(model: ir.Model, opset: int) -> None:
    # ONNX Runtime puts operators of its own in ONNX's domain, and the rules know them by its own.
    foreign = [n for n in model.graph.all_nodes() if not n.domain and not onnx.defs.has(n.op_type)]
    for node in foreign:
        node.domain = "com.microsoft"
        model.opset_imports.setdefault(node.domain, 1)
    # The converter stops at this mode, which the rule for Resize replaces.
    dropped = [n for n in model.graph.all_nodes() if _DROPPED_MODE.name in n.attributes]
    dropped = [n for n in dropped if n.attributes[_DROPPED_MODE.name].value == _DROPPED_MODE.value]
    for node in dropped:
        del node.attributes[_DROPPED_MODE.name]
    names = {node.name for node in dropped}
    infer(model)
    try:
        raise_opset(model, OPSET)
    except CannotRaiseOpset as error:
        raise Unrepairable(f"ONNX cannot convert it from opset {opset} to {OPSET}") from error
    common.RemoveUnusedNodesPass()(model)
    for node in model.graph.all_nodes():
        node.name = node.name or node.outputs[0].name  # Those that it added have none.
        if node.name in names:
            node.attributes.add(_DROPPED_MODE)


def _infer_cast(context: ShapeInferenceContext, node: ir.Node) -> None:
    """The library's own follows sizes into floats, and then divides them as integers."""
    (source,), (result,) = operands(node), node.outputs
    dtype = ir.DataType(node.attributes["to"].as_int())
    context.set_shape_and_dtype(result, source.shape, dtype)
    if dtype in (INT32, INT64) and (sizes := context.get_symbolic_value(source)) is not None:
        context.set_symbolic_value(result, sizes)


def _infer_slice(context: ShapeInferenceContext, node: ir.Node) -> None:
    """The library's own takes `x[:300]` to have 300 rows, though `x` may have fewer."""
    _library_slice(context, node)
    source, result = operands(node)[0], node.outputs[0]
    if source.shape is not None and result.shape is not None:
        result.shape = ir.Shape(
            context.new_symbolic_dim()
            if isinstance(size, int) and size > 1 and not isinstance(whole, int)
            else size
            for whole, size in zip(source.shape, result.shape, strict=True)
        )


registry.collect()
_library_slice = registry.get("", "Slice", version=OPSET)
registry.register("", "Cast", since_version=OPSET)(_infer_cast)
registry.register("", "Slice", since_version=OPSET)(_infer_slice)


def infer(model: ir.Model) -> None:
    # Recorded shapes may come from a trace, and the symbols of two runs would be confused.
    _forget_shapes(model)
    try:
        infer_symbolic_shapes(model, warn_on_missing=False, adopt_declared_symbols=False)
    except (ValueError, RuntimeError):  # It stops at a node that it finds fault with.
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def fold(model: ir.Model, blamed: Collection[str]) -> None:
    def should_fold(node: ir.Node) -> bool | None:
        if node.op_type in _NEVER_FOLDED:
            return False
        return True if node.op_type in blamed else None

    common.RemoveUnusedNodesPass()(model)
    infer(model)
    fold_constants(model, infers=True, wanted=should_fold)
    common.RemoveUnusedNodesPass()(model)


def finish(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.RemoveUnusedOpsetsPass()(model)
    common.NameFixPass()(model)
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            if value.is_initializer() or (graph is not model.graph and value.is_graph_input()):
                _copy_out(graph, index)
    _forget_shapes(model)


def _forget_shapes(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
            value.metadata_props.pop(SYM_DATA_KEY, None)


def _copy_out(graph: ir.Graph, index: int) -> None:
    """An output must be a node's."""
    value = graph.outputs[index]
    copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
    value.name = f"{value.name}/source"
    graph.append(ir.node("Identity", [value], outputs=[copy]))
    graph.outputs[index] = copy
