import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.precision.graphs import normal, text_model
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import Session
from trtd.runtime.failures import Refused

TEXT = """g (float[1, 200] x) => (float[1, 200] y) {
    h = MatMul(x, w) s = MatMul(h, v) y = Add(s, b) }"""


@pytest.fixture
def model():
    model = text_model(TEXT, w=normal(200, 200), b=normal(200))
    values = normal(200, 200).T.ravel()
    model.graph.initializer.append(onnx.helper.make_tensor("v", 1, [200, 200], values))
    return model


def test_large_weights_stay_in_the_file_and_are_saved_back_as_they_were(model, tmp_path):
    onnx.save(model, path := tmp_path / "a.onnx")
    read = OnnxModel.read(path)
    assert [bool(tensor.external_data) for tensor in read.graph.initializer] == [True, False, False]

    x, (w, b, v) = normal(1, 200), map(numpy_helper.to_array, model.graph.initializer)
    np.testing.assert_allclose(Session(read).run({"x": x})["y"], x @ w @ v + b, atol=1e-2)
    read.save(tmp_path / "out")
    assert onnx.load(tmp_path / "out/model.onnx") == model
    assert (tmp_path / "out/model.onnx").read_bytes() == model.SerializeToString()


@pytest.mark.parametrize("kept", [70_000, 170_000, -5])
def test_a_file_that_is_cut_short_is_refused(model, tmp_path, kept):
    (path := tmp_path / "a.onnx").write_bytes(model.SerializeToString()[:kept])
    with pytest.raises(Refused, match="not a whole ONNX model"):
        OnnxModel.read(path)
