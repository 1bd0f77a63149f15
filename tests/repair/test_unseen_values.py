"""Repairs are right at values that no proof makes up, or else leave the node to be refused."""

import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime import InferenceSession

from tests.repair.building import build_all
from tests.repair.graphs import assert_close, f32, graph, i64, rand, rewritten, run
from trtd.compiler.graph.normalisation import normalise
from trtd.compiler.samples.seeds import InputMaker
from trtd.compiler.verify.oracle import CaseSpec
from trtd.compiler.verify.proof_inputs import proof_cases

EDGES = i64(0, 1, 6, 7, 2**62, 2**63 - 1, -(2**63), -8, -7, -1)


def unsigned(text, result="int64", **weights):
    """Every pair of `EDGES`, as uint64."""
    to = {"int64": 7, "float": 1}[result]
    return graph(
        f"""(int64[A,1] l, int64[B] r) => ({result}[C,D] y) {{
        a = Cast<to=13>(l)  b = Cast<to=13>(r)  {text}  y = Cast<to={to}>(c) }}""",
        feed={"l": EDGES[:, None], "r": EDGES[1:]},
        **weights,
    )


def selected(reduction):
    """Of nothing: no value reaches the limit."""
    return graph(
        f"""(float[N,6] x) => (float y) {{
        m = Greater(x,z)  n = NonZero(m)  at = Transpose(n)  g = GatherND(x,at)
        y = {reduction}<keepdims=0>(g) }}""",
        z=f32(50),
    )


def loop_without_condition():
    case = graph(
        """(float[N,3] x) => (float[2,N,3] y) {
        y = Loop(two) <body = b (int64 i, bool c) => (bool c2, float[N,3] row) {
        c2 = Identity(c)  row = com.microsoft.QuickGelu(x) }> }""",
        two=np.int64(2),
    )
    case.model.graph.node[0].input.append("")
    return case


def cached(inputs, nodes, present, **feed):
    """GroupQueryAttention with two tokens in a cache that has room for six."""
    return graph(
        f"""(float[1,1,16] x, float[1,1,P,16] past, int32[1] last, {inputs})
            => (float[1,1,16] y, float[1,1,{present},16] k, float[1,1,{present},16] v) {{ {nodes}
        y,k,v = com.microsoft.GroupQueryAttention<num_heads=1,
            kv_num_heads=1>(x,x,x,past,past,last,total) }}""",
        feed={"past": rand(1, 1, 6, 16), "last": np.array([2], np.int32), **feed},
    )


def no_rows(operator, depth):
    return graph(
        f"""(float[N,3] x, int64[T,{depth}] at, float[T,3] u) => (float[N,3] y) {{
        y = {operator}<reduction="add">(x,at,u) }}""",
        feed={"x": rand(0, 3), "at": np.zeros((0, depth), np.int64), "u": rand(0, 3)},
    )


SHIFTS = np.array([0, 1, 33, 63], np.uint64)
RIGHT = {
    **{f"uint64_{op}": unsigned(f"c = {op}(a,b)") for op in ("Less", "Max", "Div", "Mod")},
    "uint64_right": unsigned('c = BitShift<direction="RIGHT">(a,by)', by=SHIFTS),
    "uint64_left": unsigned('c = BitShift<direction="LEFT">(a,by)', by=SHIFTS),
    "uint64_as_float": unsigned("c = Identity(a)", "float"),
    **{f"empty_{op}": selected(op) for op in ("ReduceMax", "ReduceMin", "ReduceL2")},
    "least_int8": graph(
        "(int8[2] x) => (int8[2] y) { y = Abs(x) }", feed={"x": np.array([-128, -3], np.int8)}
    ),
    "short_compress": graph(
        """(float[N,6] x, bool[3] m) => (float[N,1] y) {
        g = Compress<axis=1>(x,m)  y = ReduceSum(g,one) }""",
        feed={"m": np.array([True, False, True])},
        one=i64(1),
    ),
    "mask_of_one_row": graph(
        """(float[4,4] x, bool[1] m) => (float[4,4] y) {
        n = NonZero(m)  at = Transpose(n)  g = GatherND(x,at)  u = Neg(g)
        y = ScatterND(x,at,u) }""",
        feed={"m": np.array([True])},
    ),
    "no_updates": graph(
        """(float[4,3] x, int64[T,1] at, float[T,3] u) => (float[4,3] y) {
        y = ScatterND<reduction="add">(x,at,u) }""",
        feed={"at": np.zeros((0, 1), np.int64), "u": rand(0, 3)},
    ),
    "no_rows": no_rows("ScatterND", 1),
    "no_rows_of_elements": no_rows("ScatterElements", 3),
    "nothing_assigned": graph(
        """(float[N,3] x, bool[N] m, float[T,3] u) => (float[N,3] y) {
        n = NonZero(m)  at = Transpose(n)  y = ScatterND(x,at,u) }""",
        feed={"m": np.zeros(3, bool), "u": rand(0, 3)},
    ),
    "no_boxes": graph(
        """(float[N,2,H,W] x, float[T,4] boxes, int64[T] of) => (float[T,2,2,3] y) {
        y = RoiAlign<output_height=2, output_width=3>(x,boxes,of) }""",
        feed={"boxes": rand(0, 4), "of": i64()},
    ),
    "more_keys_than_queries": graph(
        """(float[1,N,8] q, float[1,T,8] kv, int32[1,T] mask) => (float[1,N,8] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q,kv,kv,,mask) }""",
        feed={"mask": np.ones((1, 5), np.int32)},
    ),
    "cache_declared_fixed": cached("int32 total", "", "P", total=np.array(3, np.int32)),
    "cache_longer_than_its_mask": cached(
        "int64[1,N] mask", "n = Size(mask)  total = Cast<to=6>(n)", "A"
    ),
    "scattered_flags": graph(
        """(bool[N,6] x, int64[N,9] at, bool[N,9] u) => (bool[N,6] y) {
        y = ScatterElements<axis=1, reduction="mul">(x,at,u) }"""
    ),
    "crop_of_the_same_width": graph(
        """(float[1,1,H,W] x) => (float[1,1,5,12] y) { y = Resize<mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize">(x,roi,,s) }""",
        roi=f32([0, 0, 0.1, 0.2, 1, 1, 0.8, 0.9]),
        s=i64(1, 1, 5, 12),
    ),
    "resize_of_opset_11": graph(
        """(float[N,1,H,W] x) => (float[N,1,h,w] y) { y = Resize<nearest_mode="floor",
        coordinate_transformation_mode="tf_half_pixel_for_nn">(x,roi,s) }""",
        opset=11,
        roi=f32([]),
        s=f32([1, 1, 0.5, 2]),
    ),
    "loop_without_condition": loop_without_condition(),
}
MIXING = {
    "rows_dealt_out_anew": graph(
        """(float[6,3] x, bool[6] m) => (float[6,3] y) {
        n = NonZero(m)  at = Transpose(n)  g = GatherND(x,at)  t = Transpose(g)
        u = Reshape(t,s)  y = ScatterND(x,at,u) }""",
        s=i64(-1, 3),
    ),
    "rows_into_columns": graph(
        """(float[4,4] x, bool[4] m) => (float[4,4] y) {
        r = Unsqueeze(m,one)  re = Expand(r,s)  rn = NonZero(re)  rows = Transpose(rn)
        c = Unsqueeze(m,zero)  ce = Expand(c,s)  cn = NonZero(ce)  columns = Transpose(cn)
        g = GatherND(x,rows)  y = ScatterND(x,columns,g) }""",
        zero=i64(0),
        one=i64(1),
        s=i64(4, 4),
    ),
}
BUILT = {
    "short_slice": graph(
        "(float[5,6,4] x) => (float[2,6,4] y) { y = Slice(x,s,e) }",
        s=np.array([1], np.int32),
        e=np.array([3], np.int32),
    ),
    "scatter_in_a_branch": graph(
        """(float[N,6] x, int64[N,3] at, float[N,3] u, bool f) => (float[N,6] y) {
        y = If(f) <then_branch = a () => (p) {
        p = ScatterElements<axis=1, reduction="add">(x,at,u) },
        else_branch = b () => (q) { q = Neg(x) }> }""",
        feed={"f": np.array(True)},
    ),
    "fused_in_int8": graph(
        """(float[N,8] x) => (float[N,16] y) {
        y = com.microsoft.FusedGemm<activation="Relu">(x,w) }""",
        w=rand(8, 16),
    ),
    "branches_in_fp16": graph(
        """(float[N,8] x, bool f) => (float[N,8] y) {
        y = If(f) <then_branch = a () => (p) { p = com.microsoft.BiasGelu(x,w) },
        else_branch = b () => (q) { q = com.microsoft.FastGelu(x,w) }> }""",
        w=rand(8),
    ),
}
SIDECARS = {
    "fused_in_int8": '[build]\nprecision = "int8"\ncalibration = { data = "samples.npz" }',
    "branches_in_fp16": '[build]\nprecision = "fp16"',
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_rule_gives_the_originals_outputs(name):
    case = RIGHT[name]
    rewriter = rewritten(case)
    assert set(rewriter.applied) - {"opset", "constants"}
    actual, expected = run(ir.to_proto(rewriter.model), case.feed), run(case.model, case.feed)
    np.testing.assert_array_equal(np.isinf(actual["y"]), np.isinf(expected["y"]))
    assert_close(actual, expected)


@pytest.mark.parametrize("mode", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_the_nearest_pixel_is_the_originals_at_every_size(mode):
    case = graph(
        f"""(float[W] x) => (float[60] y) {{ y = Resize<nearest_mode="{mode}",
        coordinate_transformation_mode="half_pixel_symmetric">(x,,,size) }}""",
        opset=19,
        size=i64(60),
    )
    models = case.model, ir.to_proto(rewritten(case).model)
    original, repair = (InferenceSession(each.SerializeToString()) for each in models)
    for width in range(1, 400):
        feed = {"x": np.arange(width, dtype=np.float32)}
        np.testing.assert_array_equal(repair.run(None, feed), original.run(None, feed), str(width))


@pytest.mark.parametrize("name", MIXING)
def test_a_selection_whose_values_change_places_is_not_repaired(name):
    assert "NonZero" in {node.op_type for node in rewritten(MIXING[name]).model.graph}


def test_an_input_that_sets_a_size_is_never_made_large():
    """As Piper's `scales` does. At 3, this one would ask for 10^13 steps."""
    model = graph(
        """(float[4] x, float[1] speed) => (float[4] y, float[N] steps) {
        y = Relu(x)  s = Mul(speed,ten)  e = Exp(s)  n = Squeeze(e)  steps = Range(zero,n,one) }""",
        ten=f32(10),
        zero=np.float32(0),
        one=np.float32(1),
    ).model
    loaded = ir.from_proto(model).graph
    cases = list(proof_cases(loaded, loaded, CaseSpec(None, {}, {}), None))
    cases += InputMaker(loaded).harder(cases[0])
    assert all(0 <= case["speed"] < 1 for case in cases)
    assert min(case["x"].min() for case in cases) < -1


def test_a_graph_that_onnxs_inference_fails_on_is_left_untyped():
    model = loop_without_condition().model
    del model.graph.node[0].input[1]
    normalise(loaded := ir.from_proto(model))
    assert [node.op_type for node in loaded.graph] == ["Loop"]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    models = {name: case.model for name, case in BUILT.items()}
    return build_all(tmp_path_factory.mktemp("unseen"), models, SIDECARS, {"x": rand(64, 8)})


@pytest.mark.parametrize("name", BUILT)
def test_it_builds(outcomes, name):
    case, outcome = BUILT[name], outcomes[name]
    assert outcome.state == "repaired", outcome.error
    tolerance = 0.05 if name in SIDECARS else 1e-4
    assert_close(run(outcome.graph, case.feed), run(case.model, case.feed), tolerance)
