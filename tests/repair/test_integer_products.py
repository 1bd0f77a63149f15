"""A quantised original is judged by what ONNX defines, whatever this CPU's kernels make of it."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.repair.building import build_all
from tests.repair.graphs import assert_close, f32, graph, ints, rand, run
from trtd.compiler.graph.session import Session

U8, S8 = np.uint8, np.int8
X, IMAGE = "(uint8[N,64] x)", "(uint8[N,16,4,4] x)"
BYTES, SUMS, REALS = (f" => ({kind}[?,?] y)" for kind in ("uint8", "int32", "float"))
# Each has the shape of its weights. Only a CPU without VNNI gets these wrong.
PRODUCTS = {
    "integer": (X + SUMS + "{ y = MatMulInteger(x,w,xz,wz) }", (64, 8)),
    "no_zero_points": (X + SUMS + "{ y = MatMulInteger(x,w) }", (64, 8)),
    "quantised_as_it_runs": (
        "(float[N,64] x)" + SUMS + "{ q,c,z = DynamicQuantizeLinear(x) y = MatMulInteger(q,w,z) }",
        (64, 8),
    ),
    "linear": (X + BYTES + "{ y = QLinearMatMul(x,s,xz,w,s,wz,ys,yz) }", (64, 8)),
    "convolution": (
        IMAGE + " => (uint8[?,?,?,?] y) { y = QLinearConv(x,s,xz,w,s,wz,ys,yz) }",
        (8, 16, 3, 3),
    ),
    "gemm": (X + REALS + "{ y = com.microsoft.QGemm(x,s,xz,w,s,wz) }", (64, 8)),
    "to_float": (X + REALS + "{ y = com.microsoft.MatMulIntegerToFloat(x,w,s,s,xz,wz) }", (64, 8)),
    "fused": (
        "(float[N,64] x)" + REALS + "{ y = com.microsoft.DynamicQuantizeMatMul(x,w,s,wz) }",
        (64, 8),
    ),
    "attention": (
        "(uint8[N,T,64] x) => (float[?,?,?] y)"
        '{ y = com.microsoft.QAttention<num_heads=2>(x,w,bias,s,s,"",xz,wz) }',
        (64, 24),
    ),
    "lstm": (
        "(float[T,1,8] x) => (float[?,?,?,?] y) { y = com.microsoft.DynamicQuantizeLSTM"
        '<hidden_size=8>(x,w,w,"","","","","",ss,wzs,ss,wzs) }',
        (1, 8, 32),
    ),
}


def product(name, *, is_signed):
    """With unsigned weights, every CPU computes it exactly."""
    text, shape = PRODUCTS[name]
    dtype, zero = (S8, 0) if is_signed else (U8, 128)
    if not is_signed:
        text = text.replace("(x,w)", '(x,w,"",wz)').replace("(q,w,z)", "(q,w,z,wz)")
    return graph(
        text,
        w=(ints(-127, 128, *shape) + zero).astype(dtype),
        wz=dtype(zero),
        wzs=np.array([zero], dtype),
        xz=U8(3),
        yz=U8(128),
        s=f32(0.01),
        ss=f32([0.01]),
        ys=f32(0.3),
        bias=rand(24),
    )


@pytest.mark.parametrize("name", PRODUCTS)
def test_signed_weights_give_the_exact_sums(name):
    signed, unsigned = (product(name, is_signed=each) for each in (True, False))
    found = Session(ir.from_proto(signed.model)).run(signed.feed)
    assert_close(found, run(unsigned.model, signed.feed), 1e-6)


def test_a_signed_image_and_unsigned_filters_give_the_exact_sums():
    x, w = ints(-128, 128, 1, 16, 3, 3, dtype=S8), ints(0, 256, 8, 16, 3, 3, dtype=U8)
    case = graph("(int8[1,16,3,3] x) => (int32[1,8,1,1] y) { y = ConvInteger(x,w) }", w=w)
    found = Session(ir.from_proto(case.model)).run({"x": x})["y"]
    assert found.ravel().tolist() == (x.astype(int) * w).sum((1, 2, 3)).tolist()


def test_an_engine_for_the_cpu_gives_the_exact_sums(site):
    signed, unsigned = (product("integer", is_signed=each) for each in (True, False))
    site.configure('[targets.default]\nbackend = "onnxruntime"')
    site.drop("a.onnx", signed.model)
    site.once()
    (found,) = onnxruntime.InferenceSession(site.engine("a")).run(None, signed.feed)
    assert_close({"y": found}, run(unsigned.model, signed.feed))


def test_models_that_prepare_their_own_inputs_are_repaired(tmp_path):
    """Made-up inputs leave the first with large sums that hardly vary, and the second with NaN."""
    layers = "a = MatMul(p,v)  b = Relu(a)  y = MatMul(b,w) }"
    starts = {"scaled": "d = Div(x,k)  p = Add(d,one)", "logarithm": "a1 = Add(x,one)  p = Log(a1)"}
    weights = {"v": np.sign(rand(64, 32)), "w": rand(32, 8), "k": f32(30), "one": f32(1)}
    models = {}
    for name, start in starts.items():
        case = graph(f"(float[N,64] x) => (float[N,8] y) {{ {start}  {layers}", **weights)
        quantize_dynamic(case.model, tmp_path / name)
        models[name] = onnx.load(tmp_path / name)
    outcomes = build_all(tmp_path, models)
    assert {n: (each.state, each.error) for n, each in outcomes.items()} == dict.fromkeys(
        starts, ("repaired", "")
    )
