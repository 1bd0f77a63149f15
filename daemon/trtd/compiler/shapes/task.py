"""Gathers the evidence for one model from the files of its job, and analyses it."""

from pathlib import Path

from onnx import GraphProto, TensorProto

from trtd.compiler.graph.dataset import Dataset
from trtd.compiler.graph.fixing import bind_inputs
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.shapes.analysis import Analysis
from trtd.compiler.shapes.evidence import DEFAULT_BATCH, Evidence, Wanted
from trtd.compiler.shapes.roles import Role
from trtd.runtime.failures import Refused
from trtd.runtime.protocol import ShapesRequest, ShapesResult


def choose_shapes(request: ShapesRequest) -> ShapesResult:
    evidence = Evidence(request["facts"], encoded=_encoded(request))
    model = OnnxModel.read(Path(request["model"]))
    bind_inputs(model.graph, request["fixed"])
    model = model.in_normal_form(())
    if data := request["data"]:
        evidence.samples = _sample_shapes(Path(data), model.graph)
    try:
        result = Analysis(model, evidence, request["values"]).of(request["axes"])
    except CannotRunGraph as error:
        raise Refused(str(error)) from None
    return {**result, "switches": _switches(model.graph)}


def _sample_shapes(path: Path, graph: GraphProto) -> list[dict[str, tuple[int, ...]]]:
    try:
        return Dataset.open(path, model_inputs(graph), "the sample data").shapes()
    except (Refused, CannotRunGraph):  # The step that needs the samples reports this.
        return []


def _encoded(request: ShapesRequest) -> dict[Role, Wanted]:
    """What the encoder beside a decoder gives, across the range that it gets itself."""
    if not (encoder := request["encoder"]):
        return {}
    try:
        model = OnnxModel.load(Path(encoder["model"]))
        analysis = Analysis(model, Evidence(request["facts"]), {})
    except (Refused, CannotRunGraph):  # Its own slot reports this.
        return {}
    chooser, fault = analysis.choose(encoder["axes"])
    if fault:
        return {}
    traces = (analysis.prover.trace(chooser.space.shapes(chooser.corner(n))) for n in range(3))
    outputs = (trace.values.get(model.graph.output[0].name) for trace in traces)
    shapes = [each.sizes for each in outputs if each and each.sizes and len(each.sizes) == 3]
    if len(shapes) < 3:
        return {}
    batch, length, _ = zip(*shapes, strict=True)
    reason = "that is what the encoder beside it gives"
    smaller = {Role.BATCH: Wanted(batch, reason)} if batch[2] < DEFAULT_BATCH[2] else {}
    return {Role.ENCODED: Wanted(length, reason), **smaller}


def _switches(graph: GraphProto) -> list[str]:
    """The inputs that do nothing but choose a branch of an If."""
    conditions = {node.input[0] for node in graph.node if node.op_type == "If"}
    flags = (each for each in graph.input if each.type.tensor_type.elem_type == TensorProto.BOOL)
    return [each.name for each in flags if each.name in conditions]
