"""bf16, fp8, int4, weights alone, fallback precisions, and fp16 inputs and outputs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from tests.precision.conversion import batches
from tests.precision.graphs import dense_model, normal, overflowing_model, text_model
from trtd.compiler.passes.int4 import round_in_blocks
from trtd.runtime.arrays import load_arrays
from trtd.runtime.failures import Refused

FP16, BF16 = {"fallback_precision": "fp16"}, {"fallback_precision": "bf16"}
ALONE = {"weights_only": True}


def operators(conversion):
    return [node.op_type for node in onnx.load(conversion.converted).graph.node]


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("precision", "settings", "stored", "least", "most"),
    [
        ("bf16", {}, {"bfloat16"}, 0.9999, 0.999999),
        ("int8", FP16, {"int8", "float16"}, 0.999, 0.99999),
        ("int8", BF16, {"int8", "bfloat16"}, 0.999, 0.99999),
        ("int8", ALONE, {"int8", "float32"}, 0.9999, 0.999999),
        ("fp8", FP16, {"float8_e4m3fn", "float16"}, 0.999, 0.9998),
        ("fp8", FP16 | ALONE, {"float8_e4m3fn", "float16"}, 0.999, 0.9999),
        ("int4", FP16, {"int4", "float16"}, 0.985, 0.998),
        ("int4", BF16, {"int4", "bfloat16"}, 0.985, 0.998),
    ],
)
def test_each_form_has_its_types_and_the_cosine_that_onnx_itself_gives(
    conversion, opset, precision, settings, stored, least, most
):
    x = normal(8, 32, seed=3)
    data = conversion.data(x=x)
    is_calibrated = precision in ("int8", "fp8") and "weights_only" not in settings
    calibration = data if is_calibrated else None
    conversion.put(dense_model(opset)).convert(precision, calibration=calibration, **settings)

    assert {str(array.dtype) for array in conversion.weights().values()} == stored
    assert ("QuantizeLinear" in operators(conversion)) == is_calibrated
    result = conversion.check(data, x=batches(32))
    assert result.error is None
    assert least < result.cosine < most
    models = (conversion.original, conversion.converted)
    a, b = (ReferenceEvaluator(str(each)).run(None, {"x": x})[0].ravel() for each in models)
    assert b.dtype == np.float32
    assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) == pytest.approx(result.cosine, abs=3e-4)


def test_bf16_holds_what_overflows_fp16_and_a_fallback_to_fp16_is_cured(conversion):
    conversion.put(overflowing_model()).convert("bf16")
    assert conversion.check(x=batches(16)).cosine > 0.9999
    conversion.convert("int8", **ALONE, **FP16)
    assert "product" in conversion.check(x=batches(16)).cure


def test_bf16_keeps_the_lowest_mask_finite_and_leaves_what_tensorrt_lacks(conversion):
    text = """g (float[1, 4, 8, 8] x) => (float[1, 4, 6, 6] y) {
        [conv] c = Conv(x, k)
        [swish] h = HardSwish(c)
        masked = Add(h, lowest)
        y = Softmax(masked)
    }"""
    lowest = np.array(np.finfo(np.float32).min)
    notes = conversion.put(text_model(text, k=normal(4, 4, 3, 3), lowest=lowest)).convert("bf16")

    assert 'no bf16 form of their operators: "swish"' in " ".join(notes)
    assert conversion.weights()["k__trtd_bf16"].dtype.name == "bfloat16"
    assert conversion.check(conversion.data(x=normal(8, 4, 8, 8))).error is None


def test_an_fp16_export_is_quantised_with_fp16_scales(conversion):
    text = "g (float16[batch, 64] x) => (float16[batch, 8] y) { y = MatMul(x, w) }"
    conversion.put(text_model(text, w=normal(64, 8).astype(np.float16))).convert("int4", **FP16)
    assert {str(array.dtype) for array in conversion.weights().values()} == {"int4", "float16"}
    assert conversion.check(x=batches(64)).cosine > 0.98


def test_tiny_weights_get_fp16_scales_that_cover_them(conversion):
    text = "g (float[batch, 32] x) => (float[batch, 8] y) { y = MatMul(x, w) }"
    weights = normal(32, 8) * np.array([1, 0, 1e-3, 1e-4, 1e-9, 1, 1, 1], np.float32)
    conversion.put(text_model(text, w=weights)).convert("int8", **ALONE, **FP16)
    (scales,) = (array for name, array in conversion.weights().items() if ".scale" in name)
    assert (scales > 0).all()
    assert (scales.astype(np.float64) * 127 >= np.abs(weights).max(axis=0) * 0.99999).all()


def test_int4_says_so_when_no_layer_suits_it(conversion):
    text = "g (float[batch, 2, 40] x) => (float[batch, 2, 8] y) { y = MatMul(x, w) }"
    (note,) = conversion.put(text_model(text, w=normal(40, 8))).convert("int4", **FP16)
    assert note.startswith("int4 has no effect, and the graph is in fp16")


def test_a_graph_in_the_same_type_is_left_alone_and_one_in_another_is_refused(conversion):
    conversion.put(dense_model()).convert("fp8", **ALONE)
    first = operators(conversion)
    conversion.put(onnx.load(conversion.converted))
    assert "built as it is" in conversion.convert("fp8", **FP16)[0]
    assert operators(conversion) == first
    with pytest.raises(Refused, match=r'"int4" cannot be applied.* quantised to fp8'):
        conversion.convert("int4")


def test_int4_beats_plain_rounding_and_more_so_with_moments():
    weights, mixing = normal(128, 64), normal(128, 128, seed=1) * np.geomspace(1, 0.01, 128)
    fitted, fresh = (normal(512, 128, seed=seed) @ mixing.T for seed in (2, 3))

    def error(steps, scales):
        return np.square(fresh @ (steps.astype(float) * scales.repeat(64, 0) - weights)).mean()

    scales = np.abs(weights).reshape(2, 64, 64).max(axis=1) / 7
    plain = error(np.rint(weights / scales.repeat(64, 0)), scales)
    single = np.dtype(np.float32)
    assert error(*round_in_blocks(weights, 64, single, None)) < 0.85 * plain
    assert error(*round_in_blocks(weights, 64, single, fitted.T @ fitted)) < 0.35 * plain


def test_int4_is_not_fitted_to_the_samples_that_judge_it(conversion):
    x, converted = normal(40, 32, seed=5), []
    for changed in (slice(0), slice(16), slice(16, 40)):
        x[changed, 0] *= 30
        conversion.put(dense_model()).convert("int4", calibration=conversion.data(x=x))
        converted.append(conversion.converted.read_bytes())
    assert converted[0] == converted[1] != converted[2]


@pytest.mark.parametrize(("precision", "casts"), [("fp32", 2), ("fp16", 0), ("bf16", 2)])
def test_io_precision_narrows_the_interface_and_the_engines_cases(conversion, precision, casts):
    text = "g (float[batch, 2, 32] x) => (float[batch, 2, 16] y) { h = MatMul(x, w) y = Relu(h) }"
    conversion.put(text_model(text, w=normal(32, 16))).convert(precision, io_precision="fp16")

    graph = onnx.load(conversion.converted).graph
    declared = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)}
    assert declared == {"x": TensorProto.FLOAT16, "y": TensorProto.FLOAT16}
    to_fp32 = [n for n in graph.node if n.op_type == "Cast" and n.attribute[0].i == 1]
    assert len(to_fp32) <= casts
    assert 0.9999 < conversion.check(x=batches(2, 32)).cosine < 1
    assert load_arrays(conversion.samples / "0.inputs.npz")["x"].dtype == np.float16


def test_io_precision_copes_with_outputs_that_are_inputs_or_are_read_again(conversion):
    text = """g (float[batch, 4] x, int64[batch] n) =>
        (float[batch, 4] x, float[batch, 4] a, float[batch, 4] b, int64[batch] m) {
        a = Relu(x)
        yes = Constant<value = bool {1}>()
        b = If(yes) <
            then_branch = t () => (float[batch, 4] o) { o = Add(a, x) },
            else_branch = e () => (float[batch, 4] o) { o = Neg(a) }
        >
        m = Neg(n)
    }"""
    conversion.put(text_model(text)).convert("fp16", io_precision="fp16")
    outputs = onnx.load(conversion.converted).graph.output
    types = [value.type.tensor_type.elem_type for value in outputs]
    assert types == [TensorProto.FLOAT16] * 3 + [TensorProto.INT64]
    assert conversion.check(x=batches(4), n=batches()).cosine > 0.99999


def test_an_output_beyond_fp16_is_blamed_on_io_precision(conversion):
    text = "g (float[batch, 4] x) => (float[batch, 4] y) { y = Mul(x, gain) }"
    conversion.put(text_model(text, gain=np.array(1e6, np.float32)))
    conversion.convert("fp16", io_precision="fp16")
    result = conversion.check(x=batches(4))
    assert result.error.startswith('output "y" reaches')
    assert (result.error.endswith("Remove io_precision."), result.cure) == (True, [])
