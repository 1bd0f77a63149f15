"""Which inputs pick a branch, and which of their values one engine may answer for."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.shapes import graphs
from trtd.base.modes import UNREAD, FixedInputs, label_of, mode_name, whole_profile
from trtd.compiler.graph.constants import bind_inputs
from trtd.compiler.graph.session import Session
from trtd.compiler.shapes.modes import modes_of

PICK = """y = If(c) <then_branch = a () => (float[2] p) { p = Relu(x) },
    else_branch = b () => (float[2] q) { q = Neg(x) }>"""


def modes(condition, mode="int64 n"):
    model = graphs.graph(
        f"(float[2] x, {mode}) => (float[2] y)", f"{condition} {PICK}", three=3, five=5, half=0.5
    )
    return modes_of(ir.from_proto(model))


@pytest.mark.parametrize(
    ("condition", "groups"),
    [
        ("c = Equal(n, three)", {"3": [3], "other": [-9, 0, 2, 4, 5, 6, 1 << 40]}),
        ("c = Greater(n, three)", {"to3": [-9, 0, 2, 3], "from4": [4, 5, 6, 1 << 40]}),
        ("c = Greater(three, n)", {"to2": [-9, 0, 2], "from3": [3, 4, 5, 6, 1 << 40]}),
        ("c = Cast<to = 9>(n)", {"0": [0], "other": [-9, 2, 3, 4, 5, 6, 1 << 40]}),
        (
            "f = Cast<to = 11>(n) c = Less(f, half)",
            {"to0": [-9, 0], "from1": [2, 3, 4, 5, 6, 1 << 40]},
        ),
        (
            "k = Cast<to = 7>(half) c = Equal(n, k)",
            {"0": [0], "other": [-9, 2, 3, 4, 5, 6, 1 << 40]},
        ),
        (
            "d = Equal(n, three) e = Equal(five, n) c = Or(d, e)",
            {"3": [3], "5": [5], "other": [-9, 0, 2, 4, 6, 1 << 40]},
        ),
        # What the graph computes with, no other value may stand for.
        ("d = Equal(n, three) m = Mod(n, five) e = Equal(m, three) c = Or(d, e)", {"3": [3]}),
    ],
)
def test_a_mode_answers_for_the_values_that_the_graph_cannot_tell_apart(condition, groups):
    found = {}
    for mode in modes(condition):
        fixed, tried = FixedInputs(mode.fixed, mode.takes), (-9, 0, 2, 3, 4, 5, 6, 1 << 40, 2.5)
        assert fixed.answer_for({"n": [mode.fixed["n"]]})
        label = label_of(mode.takes["n"], mode.fixed["n"])
        found[label] = [number for number in tried if fixed.answer_for({"n": [number]})]
    assert found == groups


def test_only_an_input_of_one_element_that_decides_a_branch_has_modes():
    assert modes("m = ReduceMax<keepdims = 0>(n) c = Equal(m, three)", "int64[batch] n") == []
    assert modes("s = Size(x) c = Equal(s, three) unused = Equal(n, three)") == []


def test_an_input_that_also_picks_a_row_has_a_mode_for_each_row():
    body = f"row = Gather(table, n) c = Equal(n, zero) {PICK} z = Add(y, row)"
    model = graphs.graph("(float[2] x, int64 n) => (float[2] z)", body, zero=0, table=np.eye(3, 2))
    assert [mode.takes["n"] for mode in modes_of(ir.from_proto(model))] == [
        ((row, row),) for row in range(3)
    ]


def test_path_does_not_give_the_only_mode_unless_it_is_asked_for(site):
    body = """c = Equal(n, zero) f = Cast<to = 1>(n) s = Add(x, f)
        y = If(c) <then_branch = a () => (float[2] p) { p = Relu(s) },
            else_branch = b () => (float[1, 2] q) { q = Unsqueeze(s, first) }>"""
    site.drop(
        "a.onnx", graphs.graph("(float[2] x, int64 n) => (float[] y)", body, zero=0, first=[0])
    )
    site.once()
    assert '"n"' in site.trtd("path", "a", expect=1).stderr
    for asked in (["a@n=0"], ["a", "--value", "n=0"]):
        assert "a@n=0" in site.trtd("path", *asked).stdout


def test_a_mode_needs_no_input_that_only_another_reads():
    model = graphs.merged_decoder()
    off, on = modes_of(ir.from_proto(model))
    assert off.fixed == {"use_cache_branch": False, "past": UNREAD}
    assert on.fixed == {"use_cache_branch": True, "encoded": UNREAD}

    bind_inputs((bound := ir.from_proto(model)).graph, off.fixed)
    x = np.ones((1, 2, 4), np.float32)
    assert Session(bound).run({"x": x, "encoded": 2 * x})["y"].tolist() == (3 * x).tolist()


@pytest.mark.parametrize("profile", ["default", "small", "auto-0a1b"])
def test_the_name_of_a_mode_leads_back_to_its_profile(profile):
    name = mode_name(profile, {"auto-/a b+c=:0": "-1", "é": "other"})
    assert (whole_profile(name), "/" in name) == (profile, False)
    assert name.startswith("auto-") == profile.startswith("auto-")
