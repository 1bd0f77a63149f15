"""What a proof tries, and whether a freed batch keeps its samples apart."""

import msgspec
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.repair.building import build_all
from tests.repair.graphs import f32, graph, i64, rand
from trtd.compiler.graph.normalisation import normalise
from trtd.compiler.repair.batch_mixing import mixing_node
from trtd.compiler.verify.oracle import Oracle
from trtd.compiler.verify.proof import CannotProve, prove
from trtd.store.manifest import Repair

LENGTH = {"min": [1], "opt": [16], "max": [8192]}
PAIR = "(float[A] a, float[B] b) => (float[C] y)"
INTEGERS = "(int64[4] a) => (float[4] y)"
ROWS = "(float[N,4] a) => (float[N,4] y)"
# The original, a false repair of it, and the profile.
FALSE = {
    "equal_sizes_only": (
        graph(PAIR + "{ n = Shape(b)  f = Cast<to=1>(n)  y = Mul(a,f) }"),
        graph(PAIR + "{ n = Shape(a)  f = Cast<to=1>(n)  y = Mul(a,f) }"),
        {"a": LENGTH, "b": LENGTH},
    ),
    "at_min_and_opt_only": (
        graph(PAIR + "{ y = Identity(a) }"),
        graph(PAIR + "{ y = Slice(a,zero,opt) }", zero=i64(0), opt=i64(16)),
        {"a": LENGTH, "b": LENGTH},
    ),
    "unless_only_the_second_axis_is_one": (
        graph("(float[N,T] a) => (float[N,?] y) { s = Squeeze(a)  y = Mul(s,a) }"),
        graph("(float[N,T] a) => (float[N,?] y) { y = Mul(a,a) }"),
        {"a": {"min": [1, 1], "opt": [1, 512], "max": [512, 8192]}},
    ),
    "positive_only": (
        graph(INTEGERS + "{ y = Cast<to=1>(a) }"),
        graph(INTEGERS + "{ p = Abs(a)  y = Cast<to=1>(p) }"),
        {},
    ),
    "small_only": (
        graph(INTEGERS + "{ m = Mod(a,k)  y = Cast<to=1>(m) }", k=i64(7)),
        graph(
            INTEGERS + "{ f = Cast<to=1>(a)  i = Cast<to=7>(f)  m = Mod(i,k)  y = Cast<to=1>(m) }",
            k=i64(7),
        ),
        {},
    ),
}
# With values of one size, nothing is 10 below the batch's peak.
FLOORED = "{{ m = ReduceMax<axes={}>(a)  low = Sub(m,ten)  y = Max(a,low) }}"


def proved(folder, original, repair, shapes, traced=None):
    paths = folder / "original.onnx", folder / "repair.onnx"
    for case, path in zip((original, repair), paths, strict=True):
        onnx.save(case.model, path)
    return prove(*paths, shapes, {}, None, 0.99999, traced)


@pytest.mark.parametrize("name", FALSE)
def test_a_repair_that_is_right_only_for_some_inputs_is_not_proved(tmp_path, name):
    original, repair, shapes = FALSE[name]
    assert proved(tmp_path, original, original, shapes).cosine == pytest.approx(1)
    with pytest.raises(CannotProve, match="differs"):
        proved(tmp_path, original, repair, shapes)


def test_a_slow_model_is_proved_once_at_opt_and_then_at_sizes_that_end_in_time(
    tmp_path, monkeypatch
):
    seconds, run = [], Oracle.run

    def slowly(oracle, case):
        seconds.append(case["a"].size / 100)
        return run(oracle, case)

    monkeypatch.setattr(Oracle, "run", slowly)
    monkeypatch.setattr("time.process_time", lambda: sum(seconds))
    text = "(float[1,T] a) => (float[1,T] y) {{ y = {}(a) }}"
    original, false = (graph(text.format(kind)) for kind in ("Abs", "Relu"))
    shapes = {"a": {"min": [1, 1], "opt": [1, 1000], "max": [1, 4000]}}
    assert proved(tmp_path, original, original, shapes).cosine == pytest.approx(1)
    assert seconds[0] == 10
    assert len(set(seconds)) > 8
    assert sum(seconds) < 90
    with pytest.raises(CannotProve, match="differs"):
        proved(tmp_path, original, false, shapes)


def test_a_squeeze_whose_meaning_follows_a_size_is_named_and_no_lower_limit_is_offered(tmp_path):
    text = "(float[N,4] a) => (float[A,B] y) {{ s = {}(a)  y = Softmax<axis=0>(s) }}"
    original, repair = (graph(text.format(kind)) for kind in ("Squeeze", "Identity"))
    shapes = {"a": {"min": [1, 4], "opt": [2, 4], "max": [8, 4]}}
    with pytest.raises(CannotProve, match=r'"Squeeze_0" has no axes.*ever 1') as refusal:
        proved(tmp_path, original, repair, shapes)
    assert refusal.value.cure is None
    shapes["a"]["min"] = [2, 4]
    assert proved(tmp_path, original, repair, shapes).cosine == pytest.approx(1)


def test_a_freed_batch_is_tried_with_a_loud_sample_beside_a_quiet_one(tmp_path):
    shapes = {"a": {"min": [1, 4], "opt": [1, 4], "max": [8, 4]}}
    own, shared = (graph(ROWS + FLOORED.format(axes), ten=f32(10)) for axes in ([1], [0, 1]))
    assert proved(tmp_path, own, own, shapes, traced=1).cosine == pytest.approx(1)
    with pytest.raises(CannotProve, match="differs"):
        proved(tmp_path, shared, shared, shapes, traced=1)


@pytest.mark.parametrize(
    ("text", "mixing"),
    [
        ("m = ReduceMax<axes=[1]>(a)  y = Div(a,m)", None),
        ("t = Transpose(a)  s = Softmax<axis=0>(t)  y = Transpose(s)", None),
        ("f = Reshape(a,halves)  s = Softmax(f)  n = Shape(a)  y = Reshape(s,n)", None),
        ("m = ReduceMax<keepdims=0>(a)  y = Div(a,m)", "ReduceMax"),
        ("t = Transpose(a)  s = Softmax(t)  y = Transpose(s)", "Softmax"),
        ("f = Reshape(a,halves)  c = CumSum(f,zero)  n = Shape(a)  y = Reshape(c,n)", "CumSum"),
        ("t = Transpose(a)  g = MatMul(a,t)  y = MatMul(g,a)", "MatMul"),
        ("first = Gather(a,zero)  y = Sub(a,first)", "Gather"),
        ("g = com.microsoft.QuickGelu(a)  m = ReduceMax(g)  y = Div(a,m)", "ReduceMax"),
    ],
)
def test_the_graph_shows_which_node_mixes_samples(text, mixing):
    case = graph(f"{ROWS} {{ {text} }}", halves=i64(-1, 2), zero=np.int64(0))
    normalise(model := ir.from_proto(case.model))
    node = mixing_node(model, {"a": [1, 4]}, {"a"}, 1)
    assert (node and node.op_type) == mixing


def test_a_traced_batch_that_mixes_samples_is_not_freed(tmp_path):
    """No made-up sample reaches the limit, so only the graph shows it."""
    text = """(float[{0},2,4] x) => (float[{0},8] y) {{
        peak = ReduceMax<keepdims=0>(x)  m = Max(peak,limit)
        n = Div(x,m)  y = Reshape(n,flat) }}"""
    sizes = {"declared": "N", "asked": 1}
    models = {
        n: graph(text.format(s), limit=f32(1e4), flat=i64(1, 8)).model for n, s in sizes.items()
    }
    fused = "(float[N,4] x) => (float[N,4] y) { y = com.microsoft.BiasGelu(x,b) }"
    models["fused"] = graph(fused, b=rand(4)).model
    outcomes = build_all(tmp_path, models, {"asked": "[build]\ndynamic_batch = true"})
    assert outcomes["declared"].manifest.inputs[0].range.max == (1, 2, 4)
    assert '"ReduceMax_0" works across the samples' in outcomes["asked"].error

    def is_rebuilt(name, operator, revision):
        repair = Repair(name, revision, "", (operator,), (), 1, True, 1.0)
        stored = msgspec.structs.replace(outcomes["fused"].manifest, repairs=(repair,))
        return stored.has_outdated_repairs

    assert is_rebuilt("batch", "Reshape", 1)
    assert is_rebuilt("operators", "Resize", 1)
    assert is_rebuilt("masks", "NonZero", 1)
    assert not is_rebuilt("operators", "Resize", outcomes["fused"].manifest.repairs[0].revision)
    assert not is_rebuilt("fused", "BiasGelu", 1)


HEADS = """h = Gather(table,ids)  v = Reshape(h,heads)  t = Transpose<perm=[0,2,1]>(v)
    scores = Reshape(t,rows)  is_padding = Equal(ids,pad)  {}
    masked = Where(mask,zero,scores)  y = Reshape(masked,whole)"""
SPREAD = {
    "by_sample": "u = Unsqueeze(is_padding,one)  e = Tile(u,inner)  mask = Reshape(e,rows)",
    "by_head": "mask = Concat<axis=0>(is_padding,is_padding)",
}
FIRST_ROW = """v = Reshape(x,flat)  nan = IsNaN(x)  has = Not(nan)  c = Cast<to=6>(has)
    at = ArgMax<axis=1>(c)  all = Reshape(x,any)  first = Gather(all,at)  y = Where(nan,first,v)"""


def test_a_batch_is_not_freed_if_padding_or_a_gap_would_reach_another_sample(tmp_path):
    numbers = {"heads": i64(1, 12, 2), "rows": i64(-1, 12), "whole": i64(-1, 24), "one": i64(1)}
    numbers |= {
        "inner": i64(1, 2, 1),
        "pad": np.int64(4999),
        "zero": f32(0),
        "table": rand(5000, 2),
    }
    models = {}
    for name, spread in SPREAD.items():
        text = f"(int64[N,12] ids) => (float[N,24] y) {{ {HEADS.format(spread)} }}"
        models[name] = graph(text, **{n: x for n, x in numbers.items() if n in text}).model
    text = f"(float[N,12] x) => (float[N,12] y) {{ {FIRST_ROW} }}"
    models["gap"] = graph(text, flat=i64(1, 12), any=i64(-1)).model
    outcomes = build_all(tmp_path, models)
    freed = [n for n, each in outcomes.items() if each.manifest.recipe.settings.dynamic_batch]
    assert freed == ["by_sample"]
