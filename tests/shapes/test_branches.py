"""An If on shapes, whose branches TensorRT cannot hold together."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.repair.building import build_all
from tests.repair.graphs import assert_close, rand, run
from tests.shapes.graphs import graph
from trtd.compiler.shapes.branches import settled_conditions

SQUEEZE = """If(test) <then_branch = a () => (float[] s) { s = Squeeze(x, ones) },
    else_branch = b () => (float[] i) { i = Identity(x) }>"""
SIZES = "batch = Shape<end = 1>(x) length = Shape<start = 1>(x)"
NUMBERS = {
    "zero": [0],
    "ones": [1],
    "some": [77],
    "thousand": [1000],
    "table": np.arange(100) == 77,
}


def spans(*bounds):
    return {"x": dict(zip(("min", "opt", "max"), map(list, bounds), strict=True))}


@pytest.mark.parametrize(
    ("test", "profiles", "settled"),
    [
        ("test = Equal(length, ones)", [spans((1, 2), (1, 9), (8, 9000))], [False]),
        ("test = Less(length, thousand)", [spans((1, 2), (1, 9), (8, 999))], [True]),
        ("test = Equal(length, ones)", [spans((1, 1), (1, 9), (8, 9000))], []),
        ("test = Equal(length, some)", [spans((1, 2), (1, 9), (8, 9000))], []),
        ("test = Equal(length, batch)", [spans((1, 2), (1, 9), (8, 9))], []),
        (
            "rest = Mod(length, thousand) test = Equal(rest, zero)",
            [spans((1, 2), (1, 9), (8, 1500))],
            [],
        ),
        (
            "test = Less(length, some)",
            [spans((1, 2), (1, 9), (8, 9)), spans((1, 99), (1, 99), (8, 999))],
            [],
        ),
        (
            "gap = Sub(length, some) far = Abs(gap) m = Min(far, ones) test = Equal(m, zero)",
            [spans((1, 2), (1, 9), (8, 9000))],
            [],
        ),
        ("test = Gather(table, length)", [spans((1, 2), (1, 9), (8, 99))], []),
        ("top = ReduceMax(x) test = Cast<to = 9>(top)", [spans((1, 2), (1, 9), (8, 9))], []),
    ],
    ids=[
        *("never", "always", "at min", "inside", "two axes", "a remainder", "two profiles"),
        *("a hidden turn", "a table", "data"),
    ],
)
def test_a_condition_is_settled_only_if_no_size_changes_it(test, profiles, settled):
    branches = SQUEEZE.replace("Squeeze(x, ones)", "Relu(x)")
    body = f"{SIZES} {test} y = {branches}"
    model = ir.from_proto(graph("(float[b, n] x) => (float[] y)", body, **NUMBERS))
    assert list(settled_conditions(model, profiles).values()) == settled


@pytest.mark.parametrize(
    ("inner", "settled"),
    [("Less(length, upper)", []), ("Equal(length, upper)", []), ("Less(length, zero)", [False])],
)
def test_a_branch_for_a_few_sizes_inside_another_is_kept(inner, settled):
    branches = SQUEEZE.replace("Squeeze(x, ones)", "Relu(x)")
    body = f"""{SIZES} is_short = Less(length, lower)
        y = If(is_short) <then_branch = c () => (float[] k) {{ k = Neg(x) }},
            else_branch = d () => (float[] m) {{ test = {inner} m = {branches} }}>"""
    made = graph("(float[b, n] x) => (float[] y)", body, lower=[300], upper=[350], zero=[0])
    found = settled_conditions(ir.from_proto(made), [spans((1, 1), (1, 128), (8, 4096))])
    assert list(found.values()) == settled


def test_a_dead_branch_of_another_rank_is_left_out_even_inside_a_live_if(site):
    body = f"""{SIZES} test = Equal(length, ones) top = ReduceMax<keepdims = 0>(x)
        is_set = Cast<to = 9>(top)
        y = If(is_set) <then_branch = c () => (float[] k) {{ k = {SQUEEZE} }},
            else_branch = d () => (float[] m) {{ m = Neg(x) }}>"""
    for name, least in (("dead", 2), ("live", 1)):
        site.drop(f"{name}.onnx", graph("(float[b, n] x) => (float[b, n] y)", body, ones=[1]))
        site.drop(f"{name}.toml", f"[profiles.default]\nbatch = 2\ndims.n = [{least}, 9, 99]")
    site.once(expect=1)
    assert "branches" in [each["name"] for each in site.manifest("dead")["repairs"]]
    assert site.row("live")["state"] == "failed"


def test_an_elif_on_sizes_builds_and_takes_each_branch(tmp_path):
    def choice(name, limit, then, otherwise):
        return f"""is_{name} = LessOrEqual(length, {limit}) {name} = If(is_{name}) <
            then_branch = t () => (float[b, 4] {name}_t) {{ {name}_t = {then} }},
            else_branch = e () => (float[b, 4] {name}_e) {{ {otherwise} }}>"""

    last = choice("w_e", "third", "Tanh(m)", "w_e_e = Sigmoid(m)")
    inner = choice("w", "second", "Neg(m)", last) + " y_e = Identity(w)"
    body = f"""sizes = Shape(x) length = Gather(sizes, one)
        m = ReduceMean<axes = [1], keepdims = 0>(x) {choice("y", "first", "Abs(m)", inner)}"""
    model = graph(
        "(float[b, n, 4] x) => (float[b, 4] y)", body, one=1, first=300, second=350, third=380
    )
    outcome = build_all(tmp_path, {"a": model})["a"]
    assert outcome.state == "repaired", outcome.error
    for length in (300, 301, 350, 351, 380, 381):
        feed = {"x": rand(2, length, 4)}
        assert_close(run(outcome.graph, feed), run(model, feed))


def test_an_elif_whose_branch_runs_only_at_its_own_sizes_is_cured_by_profiles(tmp_path):
    body = """sizes = Shape(x) length = Gather(sizes, one) is_short = Less(length, few)
        y = If(is_short) <then_branch = a () => (float[b, 4] p) { p = Gather<axis = 1>(x, zero) },
        else_branch = b () => (float[b, 4] q) { is_middling = Less(length, many)
            q = If(is_middling) <
            then_branch = c () => (float[b, 4] r) { r = Gather<axis = 1>(x, one) },
            else_branch = d () => (float[b, 4] s) { s = Gather<axis = 1>(x, few) }> }>"""
    model = graph("(float[b, n, 4] x) => (float[b, 4] y)", body, zero=0, one=1, few=9, many=20)
    spans = {"whole": [1, 16, 64], "own": [20, 32, 64]}
    sidecars = {n: f"[profiles.default]\nbatch = [1, 1, 8]\ndims.n = {s}" for n, s in spans.items()}
    outcomes = build_all(tmp_path, dict.fromkeys(spans, model), sidecars)
    assert "a profile for the sizes of each branch" in outcomes["whole"].error
    assert not outcomes["own"].error


def test_a_chosen_range_leaves_out_the_size_at_which_an_if_changes_the_rank(analyse):
    body = f"{SIZES} test = Equal(length, ones) y = {SQUEEZE}"
    length = analyse(graph("(float[b, n] x) => (float[] y)", body, ones=[1]))["n"]
    assert (length["span"][0], "gives 1 axes, and not 2" in length["reason"]) == (2, True)
