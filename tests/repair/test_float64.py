"""TensorRT has no float64. What needs its digits is computed in integers, or refused."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.repair.building import build_all
from tests.repair.graphs import assert_close, graph, i64, rand, rewritten, run
from trtd.compiler.graph.float64 import NARROWED, lossy_nodes
from trtd.compiler.graph.normalisation import normalise
from trtd.models.info import read_info

TIMES = 1_700_000_000 + i64(0, 59, 3599, 86_399, 1_234_567, -3_400_000_000).reshape(-1, 1)
LATER = TIMES + i64(5, 30, 61, 0, -7, 1).reshape(-1, 1)


def doubles(**values):
    return {name: np.array(value, np.float64) for name, value in values.items()}


def of_times(text, result="float", **weights):
    to = {"float": 1, "int64": 7, "bool": 9}[result]
    return graph(
        f"""(int64[N,1] time, int64[N,1] before) => ({result}[A,B] y) {{
        a = Cast<to=11>(time)  b = Cast<to=11>(before)  {text}  y = Cast<to={to}>(c) }}""",
        feed={"time": LATER, "before": TIMES},
        **weights,
    )


def of_doubles(text, **weights):
    return graph(f"(double[N,4] a, double[N,4] b) => (double[N,K] c) {{ {text} }}", **weights)


def of_floats(text, **weights):
    return graph(
        f"(float[N,4] x) => (float[N,K] y) {{ a = Cast<to=11>(x)  {text}  y = Cast<to=1>(c) }}",
        **weights,
    )


EXACT = {
    "gap": of_times("c = Sub(a,b)"),
    "gap_in_hours": of_times("p = Div(a,h)  q = Div(b,h)  c = Sub(p,q)", **doubles(h=3600)),
    "negated": of_times("n = Neg(b)  c = Add(a,n)"),
    "since_a_date": of_times(
        "d = Sub(a,t)  c = Clip(d,l,h)", **doubles(t=1.7e9 + 0.25, l=-99, h=99)
    ),
    "time_of_day": of_times("c = Mod<fmod=1>(a,day)", **doubles(day=86400)),
    "hour": of_times(
        "h = Div(a,s)  f = Floor(h)  c = Mod<fmod=1>(f,day)", **doubles(s=3600, day=24)
    ),
    "rounded": of_times("h = Div(a,s)  r = Round(h)  u = Ceil(h)  c = Sub(r,u)", **doubles(s=10)),
    "minutes": of_times("c = Div(a,s)", "int64", **doubles(s=60)),
    "cycles": of_times("p = Mul(a,w)  c = Sin(p)", **doubles(w=[2 * np.pi / 86400, 0.01, 5])),
    "later": of_times("c = Greater(a,b)", "bool"),
    "deadline": of_times("c = GreaterOrEqual(a,t)", "bool", **doubles(t=1.7e9 + 5.5)),
    "since_the_last": of_times("j = Concat<axis=1>(a,b)  m = ReduceMax<axes=[1]>(j)  c = Sub(j,m)"),
}
LOSSY = {
    "gap_of_doubles": of_doubles("c = Sub(a,b)"),
    "gap_by_weights": of_doubles("c = MatMul(a,w)", **doubles(w=[[1], [-1], [0], [0]])),
    "coordinates": of_doubles("d = Sub(a,m)  c = Div(d,s)", **doubles(m=[-73.97] * 4, s=0.004)),
    "cycles_of_doubles": of_doubles("p = Mul(a,w)  c = Cos(p)", **doubles(w=2 * np.pi / 86400)),
    "from_the_mean": of_times("m = ReduceMean<axes=[0]>(a)  c = Sub(a,m)"),
    "large_offset": of_floats("d = Add(a,k)  c = Sub(d,k)", **doubles(k=1e7)),
    "variance": of_floats(
        """s = Mul(a,a)  e = ReduceMean<axes=[1]>(s)  m = ReduceMean<axes=[1]>(a)
        q = Mul(m,m)  c = Sub(e,q)"""
    ),
    "phase": of_floats("p = CumSum(a,one)  c = Sin(p)", one=np.int64(1)),
    "log_of_powers": of_floats("e = Exp(a)  s = ReduceSum(e,one)  c = Log(s)", one=i64(1)),
    "tiny_constant": of_floats("s = Abs(a)  t = Add(s,k)  c = Log(t)", **doubles(k=1e-300)),
    "in_a_branch": of_doubles(
        "c = If(f) <then_branch = t () => (p) { p = Sub(a,b) }, "
        "else_branch = e () => (q) { q = Neg(a) }>",
        f=np.array(True),
    ),
}
WEIGHTS = doubles(w=rand(4, 4), m=[85000, 3, 40, 0.5], s=[30000, 1, 12, 0.2])
HARMLESS = {
    "network": of_doubles(
        "d = Sub(a,m)  n = Div(d,s)  h = MatMul(n,w)  r = Add(h,b)  c = Softmax(r)", **WEIGHTS
    ),
    "centred": of_floats("m = ReduceMean<axes=[1]>(a)  d = Sub(a,m)  c = Tanh(d)"),
    "price": of_floats("p = Mul(a,s)  c = Add(p,m)", **doubles(s=3e4, m=2e5)),
    "counts": of_times("p = Div(a,k)  c = Sub(p,h)", **doubles(k=255, h=0.5)),
    "ratio": of_times("c = Div(a,b)"),
}


def lossy(case):
    normalise(model := ir.from_proto(case.model))
    return lossy_nodes(model.graph)


@pytest.mark.parametrize("name", EXACT)
def test_arithmetic_on_integers_stays_exact_with_no_float64(name):
    case = EXACT[name]
    rewriter = rewritten(case)
    model = ir.to_proto(rewriter.model)
    assert (rewriter.lossy, "double" in onnx.printer.to_text(model)) == ({}, False)
    assert_close(run(model, case.feed), run(case.model, case.feed), 1e-6)


@pytest.mark.parametrize("name", LOSSY)
def test_what_needs_more_digits_is_found(name):
    assert lossy(LOSSY[name])
    assert name == "in_a_branch" or rewritten(LOSSY[name]).lossy


@pytest.mark.parametrize("name", HARMLESS)
def test_other_float64_is_left_to_be_narrowed(name):
    assert not lossy(HARMLESS[name])


def test_the_reader_sees_float64_in_a_cast_an_input_or_a_weight(tmp_path):
    def has_float64(case):
        onnx.save(case.model, path := tmp_path / "m.onnx")
        with path.open("rb") as file:
            return read_info(file).has_float64

    weight = graph("(float[2] x) => (float[2] y) { y = Pow(x,k) }", **doubles(k=2))
    plain = graph("(float[2,12] x) => (float[2,12] y) { y = LRN<size=11>(x) }")
    cases = [EXACT["gap"], LOSSY["gap_of_doubles"], weight, plain]
    assert list(map(has_float64, cases)) == [True, True, True, False]


def test_a_build_is_exact_or_refused_with_cures_that_work(tmp_path):
    mixed = of_doubles(
        "d = Sub(a,b)  f = Cast<to=1>(d)  h = MatMul(f,w)  c = Cast<to=11>(h)", w=rand(4, 4)
    )
    builds = {
        "gap": (EXACT["gap"], ""),
        "off": (EXACT["gap"], "[build]\nrepair = false"),
        "harmless": (HARMLESS["network"], ""),
        "unproved": (
            graph("(double[N,1,4] a) => (double[N,1,4] c) { c = Conv(a,w) }", **doubles(w=[[[2]]])),
            "",
        ),
        "cast_like": (
            graph(
                "(int64[N,1] t) => (double[N,1] c) { a = CastLike(t,k)  c = Mod<fmod=1>(a,a) }",
                **doubles(k=1),
            ),
            "",
        ),
        "refused": (mixed, ""),
        "small": (mixed, '[build]\nverify = { data = "samples.npz" }'),
        "large": (mixed, '[build]\nverify = { data = "times.npz" }'),
    }
    small = doubles(a=rand(4, 4), b=rand(4, 4, seed=1))
    files = {"times.npz": {name: x + 1.7e9 for name, x in small.items()}}
    models = {name: case.model for name, (case, _) in builds.items()}
    sidecars = {name: text for name, (_, text) in builds.items()}
    outcomes = build_all(tmp_path, models, sidecars, small, files)

    assert run(outcomes["gap"].graph, EXACT["gap"].feed)["y"].tolist() == (LATER - TIMES).tolist()
    assert outcomes["gap"].manifest.recipe.float64  # So an earlier engine has another key.
    assert "repair = false" in outcomes["off"].error
    for name, state in (("harmless", "repaired"), ("unproved", "built")):
        assert (outcomes[name].state, NARROWED in outcomes[name].manifest.notes) == (state, True)
    for said in ('"Sub_0"', "int64", "verify = { data", "partition = true"):
        assert said in outcomes["refused"].error
    assert "TensorRT has no float64" in outcomes["cast_like"].error
    assert outcomes["small"].state == "repaired"
    assert "differs from the original" in outcomes["large"].error
