"""Gives inputs the constant values that `fixed` names."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import GraphProto, helper

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.traversal import add_constant


def bind_inputs(graph: GraphProto, fixed: Mapping[str, object]) -> None:
    for index, declared in reversed(list(enumerate(graph.input))):
        if declared.name in fixed:
            tensor = declared.type.tensor_type
            value = np.array(
                fixed[declared.name], helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            )
            add_constant(
                graph, declared.name, np.resize(value, [d.dim_value for d in tensor.shape.dim])
            )
            del graph.input[index]


def with_fixed_inputs(path: Path, fixed: Mapping[str, object]) -> Path:
    """The model that the `fixed` pass must agree with. It is written beside its external data."""
    if not fixed:
        return path
    model, bound = OnnxModel.read(path), path.with_suffix(".fixed.onnx")
    bind_inputs(model.graph, fixed)
    bound.write_bytes(model.proto.SerializeToString())
    return bound
