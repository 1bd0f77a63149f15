"""Finds weights that would spoil a model's answers, as a training run that diverged leaves them."""

from pathlib import Path

from trtd.compiler.graph.operators import MEASURING, RESHAPING
from trtd.compiler.steps import Step

_PASSING = RESHAPING | {"Cast", "CastLike", "Expand", "Tile"}
# These test a value, or give it only where the model asks for it, so NaN may mean "missing".
_CHOOSING = MEASURING | {"Equal", "IsNaN", "Loop", "Pad", "ScatterElements", "ScatterND", "Where"}
# Infinity is usual in masks and bounds, but never in either operand of one of these.
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})


class FindBadWeights(Step[list[str]], frozen=True):
    """Gives a phrase for each."""

    task, heading, phase = "find_bad_weights", "check the weights", "checking the weights"
    model: str

    def work(self, out: Path) -> list[str]:
        import numpy as np

        from trtd.compiler.graph.normalisation import normalise
        from trtd.compiler.graph.storage import array, read_model
        from trtd.compiler.graph.structure import constants, name_of, readers

        if (model := read_model(Path(self.model))).functions:
            normalise(model, infers=False)
        found = {}
        for value, tensor in constants(model.graph).items():
            uses = list(readers(value, _PASSING)) if value else []
            is_computed_with = any(node.op_type not in _CHOOSING for node, _ in uses)
            if id(tensor) in found or not (tensor.dtype.is_floating_point() and is_computed_with):
                continue
            is_factor = any(node.op_type in _PRODUCTS and at < 2 for node, at in uses)
            values = array(tensor)
            if np.isnan(values).any():
                found[id(tensor)] = f'"{name_of(value)}" holds NaN'
            elif is_factor and np.isinf(values).any():
                found[id(tensor)] = f'"{name_of(value)}" holds infinity'
        return list(found.values())
