"""The cases after those of the gate, on which the result of a search is judged."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from trtd.compiler.graph.dataset import Dataset, least_batches
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.seeding import seeded_cases
from trtd.compiler.graph.session import Session
from trtd.compiler.verify.reference import Reference, References
from trtd.runtime.protocol import Range

_FEWEST = 2  # One case says too little to overrule several.


def held_out_references(
    model: OnnxModel,
    used: References,
    data: Path | None,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
) -> list[Reference]:
    """As many as the gate used, if there are that many more."""
    count = len(used.for_graph)
    end = count + max(count, _FEWEST)
    if data and not used.are_seeded:
        dataset = Dataset.open(data, model_inputs(model.graph), "the sample data")
        cases = dataset.cases(least_batches(shapes), shapes)
    else:
        sizes = {name: list(array.shape) for name, array in used.for_graph[0].inputs.items()}
        same = {name: Range(min=size, opt=size, max=size) for name, size in sizes.items()}
        cases = seeded_cases(model.graph, same, values, count=end, lengthen=False)
    others, session = list(islice(cases, count, end)), Session(model)
    return [Reference(case, session.run(case)) for case in others if len(others) >= _FEWEST]
