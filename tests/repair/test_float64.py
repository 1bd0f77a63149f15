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
    to = {"float": 1, "int64": 7, "bool": 9, "double": 11}[result]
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
    "summed": of_times("n = Neg(b)  c = Sum(a,n)"),
    "least": of_times("m = Min(a,b)  c = Sub(a,m)"),
    "same": of_times("c = Equal(a,b)", "bool"),
    "since_the_last": of_times("j = Concat<axis=1>(a,b)  m = ReduceMax<axes=[1]>(j)  c = Sub(j,m)"),
}
PAIR = {"zero": i64(0), "one": i64(1), "two": i64(2)}
LOSSY = {
    "summed": of_doubles("n = Neg(b)  c = Sum(a,n)"),
    "mean": of_doubles("n = Neg(b)  t = Identity(n)  c = Mean(a,t)"),
    "joined": of_doubles("n = Neg(b)  j = Concat<axis=1>(a,n)  c = ReduceSum(j,one)", **PAIR),
    "signs": of_doubles("p = Mul(a,w)  c = ReduceSum(p,one)", **PAIR, **doubles(w=[1, -1, 0, 0])),
    "slices": of_doubles(
        "p = Slice(a,zero,one,one)  q = Slice(a,one,two,one) c = Sub(p,q)", **PAIR
    ),
    "bucket": of_times("q = Div(a,b)  f = Floor(q)  c = Sub(q,f)"),
    "since_a_float": graph(
        """(double[N] a, float[N] x) => (float[N] y) {
        b = Cast<to=11>(x)  c = Sub(a,b)  y = Cast<to=1>(c) }"""
    ),
    "end": of_doubles("c = Add(a,b)"),
    "end_of_integers": of_times("c = Add(a,s)", "double", **doubles(s=30)),
    "an_hour_later": of_times("c = Add(a,s)", "double", **doubles(s=3600)),
    "seconds": of_times("c = Div(a,s)", "double", **doubles(s=1000)),
    "soon": of_doubles("c = Add(a,s)", **doubles(s=30)),
    "from_milliseconds": of_doubles("c = Mul(a,s)", **doubles(s=0.001)),
    "deadline": of_doubles(
        "m = ReduceMax<axes=[1]>(a)  p = Div(m,k)  c = Sub(p,s)", **doubles(k=1000, s=0.5)
    ),
    "event_times": of_doubles("c = CumSum(a,one)", one=np.int64(1)),
    "recency": of_times("j = Concat<axis=1>(a,b)  c = Softmax(j)"),
    "newer": of_doubles("g = Greater(a,b)  c = Where(g,a,b)"),
    "same": of_doubles("e = Equal(a,b)  c = Cast<to=11>(e)"),
    "id": of_doubles("i = Cast<to=7>(a)  f = Cast<to=1>(i)  c = Cast<to=11>(f)"),
    "after_a_root": of_doubles("p = Sqrt(a)  q = Sqrt(b)  c = Sub(p,q)"),
    "after_lags": of_doubles("p = Sub(a,k)  c = Sub(p,b)", **doubles(k=[1, 5, 30, 60])),
    "picked": of_doubles("p = MatMul(a,w)  c = Sub(p,b)", **doubles(w=np.eye(4))),
    "with_a_pause": of_doubles("c = MatMul(a,w)", **doubles(w=[[1], [-1], [1], [0]])),
    "weights_first": of_doubles("c = Gemm<transB=1>(w,a)", **doubles(w=[[1, -1, 0, 0]])),
    "einsum": of_doubles('c = Einsum<equation="ij,kj->ik">(a,w)', **doubles(w=[[1, -1, 0, 0]])),
    "trend": of_doubles("h = Gemm(a,w,k)  c = Tanh(h)", **doubles(w=rand(4, 1), k=[-1.7e7])),
    "unlisted": of_doubles("c = Shrink<bias=1700000000.0>(a)"),
    "carried": of_doubles(
        """z = Tanh(a)  c = Loop(n,f,z) <body = l (int64 i, bool go, double[N,4] last) =>
        (bool on, double[N,4] next) { on = Identity(go)  d = Sub(a,last)  next = Max(d,b) }>""",
        n=np.int64(1000),
        f=np.array(True),
    ),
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
    "density": of_floats("n = Neg(a)  e = Exp(n)  s = ReduceSum(e,one)  c = Log(s)", one=i64(1)),
    "posterior": of_floats(
        "n = Sub(a,k)  e = Exp(n)  s = ReduceSum(e,one)  c = Div(e,s)", one=i64(1), **doubles(k=9)
    ),
    "odds": of_floats("p = Sigmoid(a)  q = Sub(k,p)  c = Div(p,q)", **doubles(k=1)),
    "clipped_odds": of_floats(
        "p = Sigmoid(a)  q = Sub(k,p)  r = Add(q,e)  c = Log(r)", **doubles(k=1, e=1e-12)
    ),
    "log_of_shares": of_floats("p = Softmax(a)  c = Log(p)"),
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
    "written_softmax": of_floats(
        "m = ReduceMax<axes=[1]>(a)  d = Sub(a,m)  e = Exp(d)  s = ReduceSum(e,one)  c = Div(e,s)",
        one=i64(1),
    ),
    "written_sigmoid": of_floats(
        "n = Neg(a)  e = Exp(n)  s = Add(e,k)  c = Div(k,s)", **doubles(k=1)
    ),
    "normalised_shares": of_floats(
        "p = Sigmoid(a)  b = Abs(p)  s = ReduceSum(b,one)  c = Div(p,s)", one=i64(1)
    ),
    "entropy": of_floats("p = Softmax(a)  q = Add(p,e)  c = Log(q)", **doubles(e=1e-12)),
    "centred": of_floats("m = ReduceMean<axes=[1]>(a)  d = Sub(a,m)  c = Tanh(d)"),
    "price": of_floats("p = Mul(a,s)  c = Add(p,m)", **doubles(s=3e4, m=2e5)),
    "counts": of_times("p = Div(a,k)  c = Sub(p,h)", **doubles(k=255, h=0.5)),
    "ratio": of_times("c = Div(a,b)", "double"),
    "log_of_counts": of_times("p = Add(a,k)  c = Log(p)", "double", **doubles(k=1)),
    "end_as_float": of_times("c = Add(a,b)"),
    "scaled": of_doubles("p = Mul(a,s)  c = Add(p,k)", **doubles(s=-2, k=1)),
    "standardised": of_doubles("d = Sub(a,m)  c = Div(d,s)", **doubles(m=0.5, s=0.2)),
    "largest": of_doubles("m = Max(a,b)  c = ReduceMean<axes=[1]>(m)"),
    "threshold": of_doubles("g = Greater(a,k)  c = Where(g,a,b)", **doubles(k=0.5)),
    "cosine": of_doubles(
        "p = Mul(a,b)  s = ReduceSum(p,one) n = ReduceL2(a)  c = Div(s,n)", **PAIR
    ),
    "regression": of_doubles("c = Gemm(a,w,k)", **doubles(w=rand(4, 1) * 4e4, k=[-3.6e6])),
    "by_hand": of_doubles("p = Mul(a,w)  c = ReduceSum(p,one)", **PAIR, **doubles(w=rand(4))),
    "residual": of_doubles("h = MatMul(a,w)  t = Tanh(h)  c = Add(a,t)", **WEIGHTS),
    "own_softmax": of_doubles(
        """h = MatMul(a,w)  t = ReduceMax<axes=[1]>(h)  d = Sub(h,t)  e = Exp(d)
        z = ReduceSum(e,one)  c = Div(e,z)""",
        **WEIGHTS,
        **PAIR,
    ),
    "rating": of_doubles("h = MatMul(a,w)  c = Round(h)", **WEIGHTS),
    "normalised": of_floats(
        "s = Mul(a,a)  v = ReduceMean<axes=[1]>(s)  r = Sqrt(v)  n = Div(a,r)  c = Sub(n,r)"
    ),
    "size": of_floats(
        "s = Shape(x)  d = Cast<to=11>(s)  h = Mul(d,k)  f = Floor(h)  i = Cast<to=7>(f)"
        "  c = Reshape(a,i)",
        **doubles(k=[2, 0.5]),
    ),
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


@pytest.mark.parametrize(
    "text", ["c = Sub(a,b)", "c = Mod<fmod=1>(a,day)", "d = Sub(a,date)  c = Div(d,day)"]
)
def test_a_span_of_integers_may_be_a_float64_output(text):
    case = of_times(text, "double", **doubles(day=86400, date=1.7e9))
    rewriter = rewritten(case)
    assert not rewriter.lossy
    assert_close(run(ir.to_proto(rewriter.model), case.feed), run(case.model, case.feed), 1e-6)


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
        "blurred": (LOSSY["end"], '[build]\nverify = { data = "times.npz" }'),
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
    assert "too few digits" in outcomes["blurred"].error
