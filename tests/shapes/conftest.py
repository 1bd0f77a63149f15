"""Analyses a graph in this process, and runs the result on ONNX Runtime."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec import to_builtins
from onnx import helper

from trtd.compiler.shapes.analysis import choose_shapes
from trtd.config.profiles import Profile, Span
from trtd.models.access import AllowedPaths
from trtd.models.info import read_info
from trtd.shapes.queries import axis_queries

VALUES = {"ids": 5, "b": 1, "lengths": 1}  # Those that 0 would not put to the test.


@pytest.fixture
def analyse(tmp_path):
    def saved(model, name, profile):
        # A worker keeps what it has loaded, and is never given two models at one path.
        onnx.save(model, path := Path(mkdtemp(dir=tmp_path), name))
        with AllowedPaths((tmp_path,)).open(path) as opened:
            axes = axis_queries(profile, read_info(opened).inputs)
        return {"model": str(path), "axes": to_builtins(axes)}

    def analyse(model, facts=None, written=None, samples=None, encoder=None, served=None):
        if samples:
            np.savez(tmp_path / "samples.npz", **samples)
        dims = {name: Span(*span) for name, span in (written or {}).items()}
        request = saved(model, "model.onnx", Profile(dims=dims)) | {
            "values": {},
            "fixed": {},
            "served": served or {},
            "facts": facts or {},
            "data": samples and str(tmp_path / "samples.npz"),
            "encoder": encoder and saved(encoder, "encoder.onnx", Profile()),
        }
        result = choose_shapes(request)
        if result["axes"]:
            assert_runs(model, result["axes"])
        return result | {axis["name"]: axis for axis in result["axes"]}

    return analyse


def assert_runs(model, axes):
    """ONNX Runtime is the judge of every range here."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    # The max of the batch and that of the rest take turns, since both at once fill the budget.
    for of_batch, bound in ((0, 0), (1, 1), (0, 2), (2, 0)):
        sizes = {
            tuple(place): axis["span"][bound if any(at for _, at in axis["places"]) else of_batch]
            for axis in axes
            for place in axis["places"]
        }
        feed = {}
        for each in model.graph.input:
            declared = each.type.tensor_type
            shape = [
                sizes.get((each.name, n), d.dim_value) for n, d in enumerate(declared.shape.dim)
            ]
            dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
            feed[each.name] = np.full(shape, VALUES.get(each.name, 0), dtype)
        session.run(None, feed)
