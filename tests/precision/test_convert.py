"""What holds for both precisions."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.precision.conversion import batches
from tests.precision.graphs import dense_model, normal
from trtd.compiler.graph import storage
from trtd.runtime.failures import Refused

both = pytest.mark.parametrize("precision", ["fp16", "int8"])
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


@pytest.fixture
def data(conversion):
    return conversion.data(x=normal(32, 32))


@both
@pytest.mark.parametrize("opset", [11, 13, 21])
def test_inputs_outputs_and_metadata_are_kept(conversion, data, precision, opset):
    model = dense_model(opset)
    model.metadata_props.add(key="names", value="cat, dog")
    conversion.put(model).convert(precision, calibration=data)
    result = onnx.load(conversion.converted)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert result.metadata_props == model.metadata_props
    assert conversion.check(x=batches(32)).cosine > 0.999


@both
def test_converting_twice_gives_the_same_bytes(conversion, data, precision):
    conversion.put(dense_model()).convert(precision, ["Relu", "second"], data)
    first = conversion.converted.read_bytes()
    conversion.convert(precision, ["second", "Relu"], data)
    assert conversion.converted.read_bytes() == first


@both
@pytest.mark.parametrize("opset", [11, 17])
def test_external_weights_are_read_and_their_folder_is_untouched(
    conversion, data, precision, opset
):
    conversion.put(dense_model(opset), **EXTERNAL)
    before = {path: path.read_bytes() for path in conversion.original.parent.iterdir()}
    conversion.convert(precision, ["first"], data)
    assert conversion.check(x=batches(32)).cosine > 0.999
    assert {path: path.read_bytes() for path in conversion.original.parent.iterdir()} == before
    assert list(conversion.converted.parent.iterdir()) == [conversion.converted]


@both
def test_a_result_too_large_for_one_file_gets_a_data_file(conversion, data, precision, monkeypatch):
    monkeypatch.setattr(storage, "ONE_FILE_BYTES", 1000)
    conversion.put(dense_model(), **EXTERNAL).convert(precision, ["first"], data)
    assert conversion.converted.with_name("model.onnx.data").stat().st_size == 32 * 64 * 4
    assert conversion.check(x=batches(32)).cosine > 0.999


@both
def test_nodes_out_of_order_and_weights_listed_as_inputs_convert(conversion, data, precision):
    model = dense_model()
    model.graph.node.reverse()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w1", 1, [32, 64]))
    conversion.put(model).convert(precision, calibration=data)
    assert [value.name for value in onnx.load(conversion.converted).graph.input] == ["x"]
    assert conversion.check(x=batches(32)).cosine > 0.999


@both
@pytest.mark.parametrize(
    ("name", "pattern", "exempt"),
    [
        ("/block.0/MatMul", "/block.*", True),
        ("/block.0/MatMul", "/BLOCK.*", False),
        ("/block.0/MatMul", "/**/block.0/*", True),
        ("layers[0]", "layers[0]", True),
        ("first", "MatMul", True),
        ("", "h", True),
    ],
)
def test_keep_fp32_matches_names_operators_and_outputs(
    conversion, data, precision, name, pattern, exempt
):
    model = dense_model()
    next(node for node in model.graph.node if node.name == "first").name = name
    conversion.put(model).convert(precision, [pattern], data)
    kept = [each.shape for each in conversion.weights().values() if each.dtype == np.float32]
    assert ((32, 64) in kept) == exempt


def test_weights_cut_short_are_refused_without_naming_a_path(conversion):
    conversion.put(dense_model(), **EXTERNAL)
    conversion.original.with_name("weights.bin").write_bytes(b"short")
    with pytest.raises(Refused, match=r'^the data of weight "w\d" is missing or cut short[^/]*$'):
        conversion.convert("fp16")


def test_a_file_that_is_not_onnx_is_refused(conversion):
    conversion.original.write_text("not a model at all")
    with pytest.raises(Refused, match="not a whole ONNX model"):
        conversion.convert("fp16")


@pytest.mark.parametrize(
    ("operator", "outputs", "lack"),
    [("Constant", ["k"], "value"), ("Cast", [], "output"), ("If", ["k"], "body")],
)
def test_a_node_that_lacks_a_part_is_refused_by_name(conversion, operator, outputs, lack):
    model = dense_model()
    model.graph.node.append(onnx.helper.make_node(operator, ["x"], outputs, "torn"))
    with pytest.raises(Refused, match=f'^{operator} node "torn" is missing its {lack}. Export'):
        conversion.put(model).convert("fp16")


@pytest.mark.parametrize(
    ("module", "heavy"), [("base.precisions", []), ("compiler.verify.verdicts", ["numpy"])]
)
def test_light_modules_import_nothing_heavy(module, heavy):
    script = (
        f"import sys, trtd.{module};"
        "print(*(name for name in ('numpy', 'onnx', 'onnxruntime') if name in sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == heavy


@pytest.mark.parametrize("module", ["passes.int8", "verify.gate"])
def test_onnx_runtime_leaves_no_telemetry_in_the_home_folder(tmp_path, module):
    command = [sys.executable, "-c", f"import trtd.compiler.{module}"]
    subprocess.run(command, env={"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []
