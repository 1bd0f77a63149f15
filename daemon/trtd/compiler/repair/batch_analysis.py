"""Analyses a model's shapes as they will be once its batch is freed."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from trtd.compiler.graph.constants import bind_inputs
from trtd.compiler.graph.labels import label
from trtd.compiler.graph.storage import read_model, write_model
from trtd.compiler.graph.tracer import load_for_tracing
from trtd.compiler.repair.batch_mixing import mixing_node
from trtd.compiler.repair.replacement import Unrepairable
from trtd.compiler.repair.rewriter import Rewriter
from trtd.compiler.repair.task import least_cosine
from trtd.compiler.verify.proof import CannotProve, prove
from trtd.compiler.verify.proof_inputs import batched_inputs
from trtd.runtime.protocol import Range, ShapesRequest, ShapesResult


def with_free_batch(
    request: ShapesRequest, analyse: Callable[[ShapesRequest], ShapesResult], out: Path
) -> ShapesResult:
    """A graph can run at any batch and still mix its samples, so the range also needs a proof."""
    source, fixed = Path(request["model"]), request["fixed"]
    model = read_model(source)
    bind_inputs(model.graph, fixed)
    try:
        rewriter = Rewriter(model)
        traced = rewriter.free_batch()
        rewriter.finish()
        freed = write_model(model, out)
        result = analyse({**request, "model": str(freed), "fixed": {}})
        shapes = {} if result["error"] else _ranges(model.graph, result)
        # A batch of one mixes nothing, and it may be one because a sample takes gigabytes.
        if any(each["max"][0] > 1 for each in shapes.values()):
            _require_independence(freed, shapes, traced)
            least = least_cosine(rewriter)
            prove(source, freed, shapes, request["values"], None, least, traced, fixed=fixed)
    except (Unrepairable, CannotProve) as failure:
        # This proof reads no `verify` setting, so none is a cure.
        cause = failure.cause if isinstance(failure, CannotProve) else failure
        error = f"its batch cannot be freed. {cause}"
        return {"axes": [], "notes": [], "error": error, "switches": []}
    return {**result, "weights_read": None}  # The proof ran it.


def _require_independence(freed: Path, shapes: dict[str, Range], traced: int) -> None:
    model = load_for_tracing(freed, {})
    usual = {name: each["opt"] for name, each in shapes.items()}
    if node := mixing_node(model, usual, batched_inputs(model.graph), traced):
        raise Unrepairable(
            f'{node.op_type} node "{label(node)}" works across the samples of a batch, so one '
            "would change another's answer. Keep the batch fixed, or export the model so that "
            "this node leaves the batch axis alone."
        )


def _ranges(graph: ir.Graph, result: ShapesResult) -> dict[str, Range]:
    spans = {tuple(place): axis["span"] for axis in result["axes"] for place in axis["places"]}
    ranges = {}
    for value in graph.inputs:
        if value.name and value.shape and not value.shape.is_static():
            axes = [
                [size] * 3 if isinstance(size, int) else spans[value.name, axis]
                for axis, size in enumerate(value.shape)
            ]
            least, opt, most = map(list, zip(*axes, strict=True))
            ranges[value.name] = Range(min=least, opt=opt, max=most)
    return ranges
