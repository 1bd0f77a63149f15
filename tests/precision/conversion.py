"""Converts and checks one model in a folder of its own."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from trtd.base.accuracy import Criteria
from trtd.compiler.passes.pipeline import run_passes
from trtd.compiler.verify.gate import check_graph
from trtd.compiler.verify.oracle import CaseSpec
from trtd.compiler.verify.search import search_graph
from trtd.compiler.verify.verdicts import GateResult


def span(least: list[int], opt: list[int], most: list[int]) -> dict[str, list[int]]:
    return {"min": least, "opt": opt, "max": most}


def batches(*dims: int) -> dict[str, list[int]]:
    return span([1, *dims], [1, *dims], [8, *dims])


def run(model: Path, **inputs: np.ndarray) -> list[np.ndarray]:
    import onnxruntime  # only after trtd has turned its telemetry off

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options).run(None, inputs)


@dataclass
class Conversion:
    folder: Path
    precision: str = "fp32"

    def __post_init__(self) -> None:
        self.original = self.folder / "source" / "model.onnx"
        self.converted = self.folder / "out" / "model.onnx"
        self.samples = self.folder / "samples"
        self.original.parent.mkdir()

    def put(self, model: onnx.ModelProto, **options: object) -> "Conversion":
        onnx.save(model, self.original, **options)
        return self

    def data(self, **arrays: np.ndarray) -> Path:
        np.savez(self.folder / "data.npz", **arrays)
        return self.folder / "data.npz"

    def convert(self, precision, keep_fp32=(), calibration=None, method="minmax", **more):
        self.precision, self.calibration = precision, calibration
        settings = {"precision": precision, "keep_fp32": keep_fp32, "calibration_method": method}
        self.settings = settings = settings | more
        notes = run_passes(self.original, self.converted.parent, [precision], settings, calibration)
        onnx.checker.check_model(self.converted, full_check=True)
        return notes

    def check(
        self, data=None, min_cosine=None, values=None, headroom=False, criteria=None, **shapes
    ) -> GateResult:
        return check_graph(
            self.original,
            self.converted if self.converted.exists() else None,
            self.samples,
            CaseSpec(data, shapes, values or {}),
            Criteria(self.precision, min_cosine, **criteria or {}),
            headroom=headroom,
        )

    def search(self, data, min_cosine, seconds=60, criteria=None, **shapes) -> GateResult:
        """For the last conversion."""
        return search_graph(
            self.original,
            settings=self.settings,
            calibration=self.calibration,
            spec=CaseSpec(data, shapes, {}),
            criteria=Criteria(self.precision, min_cosine, **criteria or {}),
            seconds=seconds,
        )

    def weights(self) -> dict[str, np.ndarray]:
        stored = onnx.load(self.converted).graph.initializer
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in stored}

    def fp16_operators(self) -> list[str]:
        """Those that give fp16, by ONNX's own type inference, bodies included."""

        def within(graph: onnx.GraphProto) -> list[str]:
            types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
            found = []
            for node in graph.node:
                found += [op for each in node.attribute for op in within(each.g)]
                if node.op_type != "Cast" and types.get(node.output[0]) == onnx.TensorProto.FLOAT16:
                    found.append(node.op_type)
            return found

        return within(onnx.shape_inference.infer_shapes(onnx.load(self.converted)).graph)
