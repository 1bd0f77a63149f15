import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from tests.precision.graphs import normal, text_model
from trtd.compiler.graph.normalisation import load_model, raise_opset
from trtd.compiler.graph.session import Session
from trtd.compiler.graph.storage import array, read_model, write_model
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
    read = read_model(path)
    on_disk = [isinstance(each, ir.ExternalTensor) for each in read.graph.initializers.tensors()]
    assert on_disk == [True, False, False]

    x, (w, b, v) = normal(1, 200), map(numpy_helper.to_array, model.graph.initializer)
    np.testing.assert_allclose(Session(read).run({"x": x})["y"], x @ w @ v + b, atol=1e-2)
    write_model(read, tmp_path / "out")
    written = onnx.load(tmp_path / "out/model.onnx")
    assert written.graph.initializer == model.graph.initializer
    assert onnx.printer.to_text(written) == onnx.printer.to_text(model)
    assert (tmp_path / "out/model.onnx").read_bytes() == written.SerializeToString()


@pytest.mark.parametrize("kept", [70_000, 170_000, -5])
def test_a_file_that_is_cut_short_is_refused(model, tmp_path, kept):
    (path := tmp_path / "a.onnx").write_bytes(model.SerializeToString()[:kept])
    with pytest.raises(Refused, match="not a whole ONNX model"):
        read_model(path)


@pytest.mark.parametrize("kept", [None, 1000])
def test_external_data_that_is_missing_or_short_is_refused_by_name(model, tmp_path, kept):
    onnx.save(model, path := tmp_path / "a.onnx", save_as_external_data=True, location="a.data")
    content = (data := tmp_path / "a.data").read_bytes()
    data.write_bytes(content[:kept]) if kept else data.unlink()
    with pytest.raises(Refused, match='weight "w" is missing or cut short'):
        write_model(read_model(path), tmp_path / "out")


def test_weights_stay_on_disk_through_the_normal_form_and_a_later_opset(model, tmp_path):
    onnx.save(model, path := tmp_path / "a.onnx")
    raise_opset(loaded := load_model(path), 21)
    weight = loaded.graph.initializers["w"].const_value
    assert (loaded.opset_imports, isinstance(weight, ir.ExternalTensor)) == ({"": 21}, True)
    np.testing.assert_array_equal(array(weight), numpy_helper.to_array(model.graph.initializer[0]))


def test_a_weight_with_metadata_keeps_its_type_for_inference(model, tmp_path):
    noted = model.graph.value_info.add()
    noted.CopyFrom(helper.make_tensor_value_info("w", 1, [200, 200]))
    noted.metadata_props.add(key="origin", value="linear.weight")
    onnx.save(model, path := tmp_path / "a.onnx")
    assert load_model(path).graph[0].outputs[0].shape == [1, 200]


def sparse_model(indices, dims):
    model = text_model("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, s) }")
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "s")
    places = numpy_helper.from_array(np.array(indices, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, dims))
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_weight_is_read(tmp_path, indices):
    onnx.save(sparse_model(indices, [2, 3]), path := tmp_path / "a.onnx")
    y = Session(load_model(path)).run({"x": np.zeros((2, 3), np.float32)})["y"]
    assert y.tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (sparse_model([1, 5], [2**20, 2**20]), '"s", the sparse weights are over 512 MiB'),
        (sparse_model([1, 6], [2, 3]), '"s" is missing or cut short'),
        (text_model("g (float x) => (float y) { y = Neg(x) y = Abs(x) }"), "'y' is redeclared"),
        (text_model("g (float x) => (float y) { a = Neg(y) y = Abs(a) }"), "has a cycle"),
    ],
)
def test_a_graph_that_cannot_be_held_is_refused_with_the_cause(tmp_path, model, cause):
    onnx.save(model, path := tmp_path / "a.onnx")
    with pytest.raises(Refused, match=cause):
        load_model(path)


def test_an_output_of_maps_is_written_as_it_was_read(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (float[1, 2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(x) }"""
    )
    onnx.save(model, path := tmp_path / "a.onnx")
    written = write_model(loaded := load_model(path), tmp_path / "out")
    assert onnx.load(written).graph.output == model.graph.output
    assert Session(loaded).run({"x": np.ones((1, 2), np.float32)})["y"] == [{3: 1, 4: 1}]


def test_a_body_may_return_a_tensor_of_the_graph_around_it(conversion):
    model = text_model(
        """g (float[1, 200] x, bool c) => (float[1, 200] y) { h = MatMul(x, w)
        y = If(c) <then_branch = t () => (float[1, 200] h) {},
                   else_branch = e () => (float[1, 200] o) { o = Neg(h) }> }""",
        w=normal(200, 200),
    )
    conversion.put(model).convert("fp16")
    x, w = normal(1, 200), numpy_helper.to_array(model.graph.initializer[0])
    y = Session(read_model(conversion.converted)).run({"x": x, "c": np.array(True)})["y"]
    np.testing.assert_allclose(y, x @ w, atol=0.2)
