"""Repairs beside the other settings, a fixed batch, and what is said when nothing helps."""

import numpy as np
import pytest

from tests.repair.building import build_all
from tests.repair.graphs import assert_close, f32, graph, i64, rand, run

FUSED = graph(
    """(float[N,T,16] x, float[1] gain) => (float[N,T,8] y) {
    a = MatMul(x, w)  g = com.microsoft.QuickGelu(a)  s = Mul(g, gain)
    t = Tanh(s)  y = MatMul(t, v) }""",
    w=rand(16, 16),
    v=rand(16, 8),
)
FLATTEN = "(float[{0},2,4] x) => (float[{0},5] y) {{ f = Reshape(x, flat)  y = MatMul(f, w) }}"
BAKED, STATIC = (graph(FLATTEN.format(n), flat=i64(1, 8), w=rand(8, 5)) for n in ("N", 1))
MIXING = graph("(float[1,4] x) => (float[1,4] y) { m = ReduceMean<axes=[0,1]>(x)  y = Sub(x, m) }")
ALSO_OUTPUT = "(float[{0},8] x, float[{0},2] state) => (float[{0},8] y, float[{0},2] state)"
SEARCHES = """(float[N,8] x) => (int64[2,K] y, float[U] z) {{
    h = {}  y = NonZero(h)  z = Unique(h) }}"""
PARITY = graph(
    """(float[N,8] x, int64 step) => (float[N,K] y) { r = Mod(step, two)  odd = Equal(r, one)
    y = If(odd) <then_branch = a () => (float[N,2] p) { p = MatMul(x, w) },
        else_branch = b () => (float[N,8] q) { q = Relu(x) }> }""",
    one=np.int64(1),
    two=np.int64(2),
    w=rand(8, 2),
)
BUILDS = {
    "fp16": (FUSED, '[build]\nprecision = "fp16"\nkeep_fp32 = ["QuickGelu_1"]'),
    "int8": (FUSED, '[build]\nprecision = "int8"\ncalibration = { data = "samples.npz" }'),
    "fixed": (FUSED, "[build]\nfixed = { gain = 2.0 }"),
    "off": (FUSED, "[build]\nrepair = false"),
    "baked": (BAKED, ""),
    "baked_off": (BAKED, "[build]\nrepair = false"),
    "baked_off_asked": (BAKED, "[build]\nrepair = false\n[profiles.default]\nbatch = [1, 2, 8]"),
    "static": (STATIC, ""),
    "freed": (STATIC, "[build]\ndynamic_batch = true\n[profiles.default]\nbatch = [1, 2, 4]"),
    "mixing": (MIXING, "[build]\ndynamic_batch = true"),
    "one_row": (
        graph("(float[N,2,4] x) => (float[N,8] y) { y = Reshape(x, s) }", s=i64(1, -1)),
        "",
    ),
    "double": (graph("(double[N,8] x) => (double[N,8] y) { y = Neg(x) }"), ""),
    "also_output": (graph(ALSO_OUTPUT.format("N") + "{ y = Neg(x) }"), ""),
    "also_output_off": (
        graph(ALSO_OUTPUT.format("N") + "{ y = Neg(x) }"),
        "[build]\nrepair = false",
    ),
    "also_output_static": (graph(ALSO_OUTPUT.format(1) + "{ y = Neg(x) }"), ""),
    "light": (graph(SEARCHES.format("Relu(x)")), ""),
    "heavy": (graph(SEARCHES.format("MatMul(x, w)"), w=rand(8, 8)), ""),
    "parity": (PARITY, ""),
    "parity_fixed": (PARITY, "[build]\nfixed = { step = 1 }"),
    "labels": (
        graph(
            """(float[N,8] x) => (string[N] y) {
            s = MatMul(x, w)  i = ArgMax<axis=1, keepdims=0>(s)  y = Gather(names, i) }""",
            w=rand(8, 2),
            names=np.array(["a", "b"], object),
        ),
        "",
    ),
    "rows_mix": (
        graph(
            """(float[N,T] x) => (float[N,T] y) {
            m = Greater(x, rare)  n = NonZero(m)  at = Transpose(n)
            g = GatherND(x, at)  u = Softmax(g)  y = ScatterND(x, at, u) }""",
            rare=f32(100),
        ),
        "",
    ),
    "unprovable": (
        graph(
            "(float[N,8] x) => (float[N,4] y) { y = com.microsoft.BiasSplitGelu(x, b) }", b=rand(8)
        ),
        "",
    ),
    "differs": (
        graph(
            """(float[N,T,16] x) => (float[N,T,16] y) { d = Cast<to=11>(x)  a = Add(d, large)
            s = Sub(a, large)  y = Cast<to=1>(s) }""",
            large=np.float64(1e7),
        ),
        '[build]\nverify = { data = "x.npz" }',
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    samples = {"x": rand(16, 8, 16), "gain": np.ones((16, 1), np.float32)}
    models = {name: case.model for name, (case, _) in BUILDS.items()}
    sidecars = {name: text for name, (_, text) in BUILDS.items() if text}
    return build_all(
        tmp_path_factory.mktemp("settings"),
        models,
        sidecars,
        samples,
        {"x.npz": {"x": samples["x"]}},
    )


@pytest.mark.parametrize(("name", "tolerance"), [("fp16", 0.01), ("int8", 0.1)])
def test_a_repaired_graph_is_then_converted(outcomes, name, tolerance):
    outcome, feed = outcomes[name], FUSED.feed | {"gain": f32([1])}
    assert outcome.state == "repaired", outcome.error
    actual, expected = run(outcome.graph, feed), run(FUSED.model, feed)
    assert_close(actual, expected, tolerance)
    assert not np.allclose(actual["y"], expected["y"], 1e-5, 1e-5)


def test_an_input_that_picks_a_shape_and_has_no_modes_gets_a_cure_that_works(outcomes):
    assert 'fixed = { "step" = VALUE }' in outcomes["parity"].error
    assert outcomes["parity_fixed"].state == "built"


def test_an_input_may_be_fixed_in_a_repaired_graph(outcomes):
    expected = run(FUSED.model, FUSED.feed | {"gain": f32([2])})
    assert_close(run(outcomes["fixed"].graph, {"x": FUSED.feed["x"]}), expected)


@pytest.mark.parametrize(("name", "most"), [("baked", 1024), ("freed", 4)])
def test_a_freed_batch_gives_each_sample_its_own_outputs(outcomes, name, most):
    outcome, x = outcomes[name], rand(min(most, 8), 2, 4)
    assert outcome.manifest.inputs[0].range.max == (most, 2, 4)
    rows = [run(BAKED.model, {"x": sample[None]})["y"] for sample in x]
    assert_close(run(outcome.graph, {"x": x}), {"y": np.concatenate(rows)})


def test_a_batch_that_is_not_freed_stays_at_its_one_size(outcomes):
    assert outcomes["baked_off"].manifest.inputs[0].range.max == (1, 2, 4)
    assert (outcomes["static"].state, outcomes["static"].manifest.repairs) == ("built", ())


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("double", 'input "x" is float32 in the engine, and float64 in the model'),
        ("double", 'output "y" is float32 in the engine, and float64 in the model'),
        ("fixed", 'the engine has no input "gain"'),
        ("freed", 'input "x" has shape [?, 2, 4] in the engine, and [1, 2, 4] in the model'),
        ("one_row", 'output "y" is declared with axis "N", and the graph always gives 1'),
        ("also_output_static", 'input "state" is also an output'),
    ],
)
def test_a_difference_from_the_models_interface_is_noted(outcomes, name, note):
    assert note in "\n".join(outcomes[name].manifest.notes)


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [
        ("off", ['"QuickGelu_1"', "repair = false"], []),
        ("baked_off_asked", ["must be 1"], []),
        ("mixing", ["batch cannot be freed"], []),
        ("also_output", ['output "state" is also an input'], ["__state"]),
        ("also_output_off", ['output "state" is also an input'], ["__state"]),
        ("light", ['"NonZero_1"', '"Unique_2"'], ["partition", "cudaError"]),
        ("heavy", ['"NonZero_1"', '"Unique_2"', "partition = true"], []),
        ("labels", ['output "y" is string', "partition = true"], []),
        ("rows_mix", ['"NonZero_1"'], []),
        ("unprovable", ['"BiasSplitGelu_0"'], ["partition"]),
        ("differs", ["differs from the original"], []),
    ],
)
def test_what_cannot_be_built_fails_for_good_and_says_why(outcomes, name, said, unsaid):
    outcome = outcomes[name]
    assert outcome.state == "failed"
    assert [text for text in (*said, *unsaid) if text in outcome.error] == said, outcome.error


def test_a_failed_proof_names_its_cure_for_a_host_that_has_it(outcomes):
    assert (outcomes["differs"].cure, outcomes["light"].cure) == ("min_cosine", None)
