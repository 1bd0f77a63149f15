"""Models of a few bytes that would grow to gigabytes."""

import tracemalloc

import msgspec
import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto

from tests.limits.graphs import calling, feeding_det, parsed
from tests.units.test_model_info import info_of
from trtd.base.errors import ModelError
from trtd.compiler.graph.normalisation import normalise
from trtd.compiler.graph.session import Session
from trtd.compiler.repair import simplification
from trtd.compiler.verify.oracle import Oracle
from trtd.models.access import AllowedPaths
from trtd.models.files import ModelFiles
from trtd.models.info import ModelInfo
from trtd.runtime.failures import Refused

TWICE = "t = NEXT(a) b = NEXT(t)"
BRANCH = "branch () => (float[2] o) { o = %s }"
IF = "c = Constant<value = bool {1}>() %s = If(c) <then_branch%s, else_branch%s>"
CALLED, GIVEN = f" = {BRANCH % 'NEXT(a)'}", ": graph = @g"
PASSED_TWICE = f"b = NEXT<g = branch () => (float[2] o) {{ {IF % ('o', GIVEN, GIVEN)} }}>(a)"
WEIGHT = f"w = Constant<value = float[70000] {{{', '.join('1' * 70000)}}}>() b = Relu(a)"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (calling(30, TWICE), "nodes, which is past"),
        (calling(20, IF % ("b", CALLED, CALLED)), "nodes, which is past"),
        (
            calling(30, TWICE, main=(IF % ("y", CALLED, CALLED)).replace("NEXT(a)", "f.F0(x)")),
            "nodes, which is past",
        ),
        (
            calling(
                30,
                PASSED_TWICE,
                main=f"y = f.F0<g = {BRANCH % 'Relu(x)'}>(x)",
                last=IF % ("b", GIVEN, GIVEN),
                attributes="<g>",
            ),
            "nodes, which is past",
        ),
        (calling(15, TWICE), "6,60. nodes"),
        (calling(10, TWICE, last=WEIGHT), "256 MiB"),
        (calling(3, "b = NEXT(a)", last="b = f.F1(a)"), '"F1" calls itself'),
        (calling(2000, "b = NEXT(a)"), "deeper than 64"),
    ],
)
def test_functions_that_inline_to_too_much_are_refused_on_reading(model, cause):
    with pytest.raises(ModelError, match=cause):
        info_of(model.SerializeToString())


def test_ordinary_functions_are_read():
    model = calling(10, TWICE)
    model.functions[-1].name = "Relu"  # As an exporter names a module that wraps the operator.
    for call in model.functions[-2].node:
        call.op_type = "Relu"
    assert "Relu" in info_of(model.SerializeToString()).operators


def test_a_model_with_many_weights_may_inline_to_more():
    """As a language model does, whose layers call one function."""
    model = calling(14, TWICE)
    model.graph.initializer.extend(TensorProto(name=f"w{n}", data_type=1) for n in range(1000))
    assert "Relu" in info_of(model.SerializeToString()).operators


def test_a_file_that_an_earlier_release_read_is_checked_too(tmp_path):
    (path := tmp_path / "a.onnx").write_bytes(calling(30, TWICE).SerializeToString())
    allowed = AllowedPaths((tmp_path,))
    known = ModelFiles(path, {}, allowed).source(path, "the model")
    known = msgspec.structs.replace(
        known, info=ModelInfo((), (), 18, {}, {}, frozenset(), None, {})
    )
    with pytest.raises(ModelError, match="inlining"):
        ModelFiles(path, {str(path): known}, allowed).source(path, "the model", frozenset())


def makers(count):
    """Of `count` matrices of 16 bytes."""
    shape, one = f"int64[3] shape = {{{count}, 2, 2}}", "float[1, 1, 1] one = {1}"
    return [
        feeding_det("c = ConstantOfShape(shape)", shape),
        feeding_det("c = Expand(one, shape)", f"{shape}, {one}"),
        feeding_det("c = Tile(one, shape)", f"{shape}, {one}"),
        feeding_det("c = Resize(one, , , shape)", f"{shape}, {one}"),
        feeding_det("c = Pad(one, pads)", f"int64[6] pads = {{{count}, 1, 1, 0, 0, 0}}, {one}"),
        feeding_det(
            "r = Range(start, end, step) c = Reshape(r, shape)",
            f"{shape}, float start = {{0}}, float end = {{{4 * count}}}, float step = {{1}}",
        ),
        feeding_det(
            "half = Constant<value_floats = [0.5]>() all = Div(sizes, half) "
            "shape = Cast<to = 7>(all) c = ConstantOfShape(shape)",
            f"float[3] sizes = {{{count // 2}, 1, 1}}",
        ),
        feeding_det(
            "r = Neg(x) m = Shape(r) shape = Concat<axis = 0>(n, m) c = ConstantOfShape(shape)",
            f"int64[1] n = {{{count}}}",
        ),
    ]


@pytest.mark.parametrize("model", makers(12_500_000))
def test_a_graph_that_makes_a_huge_constant_is_not_run(model):
    normalise(graph := ir.from_proto(model))
    with pytest.raises(Refused, match="makes 190 MiB"):
        Session(graph)


def oracle_of(body, constants):
    model = parsed(f"""g (float[batch] x) => (float y) <{constants}> {{
        rows = Shape(x) shape = Concat<axis = 0>(rows, sides) {body}
        y = ReduceMax<keepdims = 0>(c) }}""")
    normalise(graph := ir.from_proto(model))
    return Oracle(graph)


@pytest.mark.parametrize("maker", ["ConstantOfShape(shape)", "Expand(top, shape)"])
def test_a_mask_is_made_but_not_a_huge_tensor_that_follows_the_batch(maker):
    oracle = oracle_of(f"top = ReduceMax(x) c = {maker}", "int64[2] sides = {4096, 4096}")
    assert oracle.run({"x": np.zeros(1, np.float32)})["y"] == 0
    for run in (oracle.run, oracle.extremes):
        with pytest.raises(Refused, match="makes 768 MiB"):
            run({"x": np.zeros(12, np.float32)})


@pytest.mark.parametrize("model", makers(2_000_000))
def test_folding_computes_nothing_that_it_would_not_keep(model):
    graph = ir.from_proto(model)
    tracemalloc.start()
    try:
        simplification.fold(graph, {"Det", *(node.op_type for node in model.graph.node)})
        assert tracemalloc.get_traced_memory()[1] < 16e6
    finally:
        tracemalloc.stop()


BATCHED = parsed("""g (float[batch] x) => (float[batch] y)
    <int64[1] many = {200000000}, int64[3] pairs = {-1, 2, 2}> {
    rows = Shape(x) shape = Concat<axis = 0>(rows, many) c = ConstantOfShape(shape)
    m = Reshape(c, pairs) d = Det(m) s = ReduceSum<keepdims = 0>(d) y = Add(x, s) }""")


@pytest.mark.parametrize("model", [makers(50_000_000)[0], BATCHED], ids=["static", "batched"])
def test_a_huge_constant_before_a_refused_operator_fails_in_little_memory(site, model):
    model = site.drop("a.onnx", model)
    capped = ["prlimit", f"--data={600 << 20}"]
    error = site.trtd("build", model, expect=1, prefix=capped).stderr
    assert ('operator "Det"' in error, "MiB, and trtd runs no" in error) == (True, True), error


def test_a_run_that_its_data_makes_too_large_is_given_up(site):
    """As with a model of speech, no trace shows how much it needs: 8 GB for each item."""
    model = parsed("""g (float[batch, 4] x) => (float[n] y) <int64[1] many = {500000000}> {
        found = NonZero(x) count = Shape<start = 1>(found) size = Mul(count, many)
        y = ConstantOfShape(size) }""")
    capped = ["prlimit", f"--data={6 << 30}"]
    shown = site.trtd("inspect", site.drop("a.onnx", model), prefix=capped).stdout
    assert "not proved, since it is too large to try on the CPU" in shown


def test_a_repair_is_proved_without_a_max_that_needs_too_much(site):
    """It makes four bytes for a batch of up to three, and 8 GB for one of four."""
    model = parsed("""g (float[batch, 2, 2] x) => (float[batch] y)
        <int64[1] one = {1}, int64[1] four = {4}, int64[1] many = {2000000000}> {
        rows = Shape<end = 1>(x) is_max = Div(rows, four) more = Mul(is_max, many)
        size = Add(more, one) zeros = ConstantOfShape(size) zero = ReduceMax(zeros)
        d = Det(x) y = Add(d, zero) }""")
    capped = ["prlimit", f"--data={6 << 30}"]
    built = site.trtd("build", site.drop("a.onnx", model), "--batch", "1,1,4", prefix=capped)
    assert "repaired" in built.stderr
