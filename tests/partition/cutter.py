"""Cuts models in a folder, and looks at the pieces with the real libraries."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import onnxruntime

from tests.harness import models
from trtd.compiler.partition.cut import partition
from trtd.runtime.protocol import Piece


def span(least, usual, most):
    return {"min": least, "opt": usual, "max": most}


BATCHES = {"x": span([1, 64], [1, 64], [8, 64])}


@dataclass(frozen=True)
class Cut:
    model: Path
    out: Path
    pieces: list[Piece]

    @property
    def engines(self):
        return [piece["engine"] for piece in self.pieces]

    def path(self, index):
        return self.out / self.pieces[index]["file"]

    def graph(self, index):
        return onnx.load(self.path(index)).graph

    def operators(self, index):
        return [node.op_type for node in self.graph(index).node if node.op_type != "Constant"]

    def axes(self, index):
        """Each input's axes: a size, a name, or None."""
        return {
            value.name: [
                d.dim_value or d.dim_param or None for d in value.type.tensor_type.shape.dim
            ]
            for value in self.graph(index).input
        }

    def assert_matches_whole(self, inputs):
        tensors = dict(inputs)
        for index, piece in enumerate(self.pieces):
            results = _run(self.path(index), {name: tensors[name] for name in piece["inputs"]})
            assert list(results) == piece["outputs"]
            tensors |= results
        for name, expected in _run(self.model, inputs).items():
            np.testing.assert_allclose(tensors[name], expected, rtol=1e-5, atol=1e-5, strict=True)

    def builds(self, index):
        """Whether TensorRT-RTX makes an engine of the piece, with its ranges."""
        bounds = {name: list(each.values()) for name, each in self.pieces[index]["shapes"].items()}
        script = Path(models.__file__).with_name("bare_build.py")
        arguments = [script, self.path(index), self.out / "engine", json.dumps(bounds)]
        return subprocess.run([sys.executable, *arguments], check=False).returncode == 0


@dataclass(frozen=True)
class Cutter:
    folder: Path

    def cut(self, model, *, samples=(), **settings):
        """`model` is a path or a graph; `samples` are inputs whose first axis is 1."""
        job = Path(mkdtemp(dir=self.folder))
        if not isinstance(model, Path):
            onnx.save(model, job / "model.onnx")
            model = job / "model.onnx"
        defaults = {
            "cpu_nodes": [],
            "unparsable": [],
            "data": None,
            "shapes": BATCHES,
            "values": {},
        }
        if samples:
            defaults["data"] = job / "data.npz"
            columns = {
                name: np.concatenate([each[name] for each in samples]) for name in samples[0]
            }
            np.savez(defaults["data"], **columns)
        return Cut(model, job / "out", partition(model, job / "out", **defaults | settings))


def _run(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
