"""Graphs that are more than a list of tensor operators, and ones that are broken."""

import onnx
import pytest

from tests.partition.cutter import BATCHES
from tests.partition.graphs import COUNT, PICK, nonzero_input, nonzero_model, sandwich
from tests.precision.graphs import normal, text_model
from trtd.compiler.graph import storage
from trtd.runtime.failures import Refused

AROUND = [True, False, True]
ROWS = "float[?, 64]"


def branches(then, otherwise):
    return f"""{COUNT} many = Greater(count, one)
        m = If(many) <
            then_branch = yes () => ({ROWS} a) {{ {then} }},
            else_branch = no () => ({ROWS} b) {{ {otherwise} }}
        >"""


@pytest.mark.parametrize(
    ("then", "otherwise", "engines"),
    [
        ("a = Relu(h)", "b = Neg(h)", [True]),
        ("a = Concat<axis = 0>(h, h)", "b = Neg(h)", AROUND),
        ("a = Slice(h, zero, count, zero)", "b = Slice(h, zero, count, zero)", AROUND),
    ],
)
def test_an_if_is_cut_out_when_data_decides_its_shape(cutter, then, otherwise, engines):
    cut = cutter.cut(sandwich(branches(then, otherwise)))
    assert cut.engines == engines
    cut.assert_matches_whole(nonzero_input(0))
    cut.assert_matches_whole(nonzero_input(9))


def test_a_refused_node_in_a_body_takes_the_whole_if_and_its_outer_weights_along(cutter):
    model = sandwich(branches("[inner] a = MatMul(h, w3)", "b = Neg(h)"), w3=normal(64, 64))
    cut = cutter.cut(model, unparsable=["inner"])
    assert (cut.engines, cut.operators(1)[-1]) == (AROUND, "If")
    cut.assert_matches_whole(nonzero_input(9))


@pytest.mark.parametrize(("trips", "engines"), [("one", [True]), ("count", AROUND)])
def test_a_loop_is_cut_out_when_data_decides_how_many_rows_it_stacks(cutter, trips, engines):
    middle = f"""{COUNT} trips = Squeeze({trips})
        m = Loop(trips, "") <body = step (int64 i, bool go) => (bool again, float[64] row) {{
            again = Identity(go)
            row = ReduceMax<axes = [0], keepdims = 0>(h)
        }}>"""
    cut = cutter.cut(sandwich(middle))
    assert cut.engines == engines
    cut.assert_matches_whole(nonzero_input(5))


def test_a_loop_that_never_runs_gives_the_same_empty_result(cutter):
    middle = f"""{COUNT} trips = Squeeze(count)
        m = Loop(trips, "") <body = step (int64 i, bool go) => (bool again, float[64] row) {{
            again = Identity(go) start = Unsqueeze(i, zero) end = Add(start, one)
            sliced = Slice(level, start, end, zero) row = Squeeze(sliced, zero)
        }}>"""
    cut = cutter.cut(sandwich(middle), samples=[nonzero_input(1)])
    cut.assert_matches_whole(nonzero_input(0))


PICKING = f"""<domain: "local", opset_import: ["" : 17]>
    Pick (x, h, half) => (picked) {{ {PICK} }}"""


@pytest.mark.parametrize(("cpu_nodes", "holds"), [([], "NonZero"), (["call"], "Pick")])
def test_a_function_is_cut_inside_unless_its_call_is_named(cutter, cpu_nodes, holds):
    model = sandwich("[call] m = local.Pick(x, h, half)", functions=PICKING)
    cut = cutter.cut(model, cpu_nodes=cpu_nodes)
    assert cut.engines == AROUND
    assert holds in cut.operators(1)
    assert cut.pieces[2]["shapes"]["m"]["max"][0] > 64
    cut.assert_matches_whole(nonzero_input(5))


def test_a_sequence_passes_an_engine_by(cutter):
    middle = """one_item = SequenceConstruct(h) a = SequenceAt(one_item, at) b = MatMul(a, w3)
        two_items = SequenceInsert(one_item, b) m = ConcatFromSequence<axis = 0>(two_items)"""
    cut = cutter.cut(sandwich(middle, at=0, w3=normal(64, 64)))
    assert cut.engines == [True, False, True, False, True]
    assert "one_item" in cut.pieces[3]["inputs"]
    cut.assert_matches_whole({"x": normal(3, 64)})


def test_outputs_may_be_inputs_constants_shapes_or_read_again(cutter):
    outputs = ", float[batch, 64] x, float half, int64[2] shape, float[batch, 64] h"
    cut = cutter.cut(sandwich(f"{PICK} m = Relu(picked) shape = Shape(m)", outputs=outputs))
    assert cut.engines == AROUND
    cut.assert_matches_whole(nonzero_input(5))
    assert cut.builds(2)


def test_a_model_that_only_returns_its_input_needs_no_engine(cutter):
    cut = cutter.cut(text_model("same (float[batch, 64] x) => (float[batch, 64] x) {}"))
    assert cut.engines == [False]
    cut.assert_matches_whole(nonzero_input(5))


def test_the_type_after_an_operator_unknown_to_onnx_comes_from_a_run(cutter):
    model = sandwich("[gelu] m = com.microsoft.Gelu(h)")
    model.opset_import.add(domain="com.microsoft", version=1)
    cut = cutter.cut(model, unparsable=["gelu"])
    assert cut.axes(2) == {"m": [None, None]}
    assert cut.pieces[2]["shapes"]["m"] == {"min": [1, 64], "opt": [1, 64], "max": [8, 64]}
    cut.assert_matches_whole({"x": normal(3, 64)})


def test_each_large_piece_gets_a_weights_file_of_its_own(cutter, monkeypatch):
    monkeypatch.setattr(storage, "ONE_FILE_BYTES", 10_000)
    path = cutter.folder / "external.onnx"
    onnx.save(nonzero_model(), path, save_as_external_data=True, location="weights")
    cut = cutter.cut(path)
    assert len(list(cut.out.glob("*.data"))) == 2
    cut.assert_matches_whole(nonzero_input(5))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no outputs"),
        (b"not a model", "not a whole ONNX model"),
        (sandwich("m = Relu(lost)").SerializeToString(), 'makes tensor "lost"'),
        (sandwich("m = Add(h)").SerializeToString(), "types do not agree.*Add"),
        (sandwich(f"{PICK} m = Unheard(picked)").SerializeToString(), "cannot load the model"),
        (
            sandwich("m = Relu(h) z = Unheard(y)", outputs=", float z").SerializeToString(),
            "left to it.*Unheard",
        ),
    ],
    ids=["empty", "text", "dangling", "one addend", "unknown operator", "unknown last operator"],
)
def test_a_bad_model_is_refused_with_its_cause(cutter, content, message):
    path = cutter.folder / "bad.onnx"
    path.write_bytes(content)
    with pytest.raises(Refused, match=message) as refusal:
        cutter.cut(path, cpu_nodes=["Unheard"])
    assert str(cutter.folder) not in str(refusal.value)


def test_a_model_that_takes_text_cannot_be_traced(cutter):
    text = "g (string[n, 64] s) => (float[n, 64] y) { x = Cast<to = 1>(s) y = MatMul(x, w) }"
    with pytest.raises(Refused, match=r'input "s" is not of a numeric type.*numeric inputs'):
        cutter.cut(text_model(text, w=normal(64, 64)), shapes={"s": BATCHES["x"]})


def test_data_for_another_model_is_refused(cutter):
    with pytest.raises(Refused, match='no array for input "x"'):
        cutter.cut(nonzero_model(), samples=[{"pixels": normal(1, 64)}])


def test_a_model_that_fails_on_made_up_inputs_asks_for_data(cutter):
    model = sandwich(f"{COUNT} m, order = TopK<axis = 0>(h, count)")
    with pytest.raises(Refused, match=r"made-up inputs.*Set `verify\.data`"):
        cutter.cut(model)
    assert cutter.cut(model, samples=[nonzero_input(1)]).pieces[2]["shapes"]["m"]["opt"] == [1, 64]


@pytest.mark.parametrize("declared", ["float[]", "float[1, 64]"])
def test_an_input_keeps_its_axes_when_it_is_an_output_too(cutter, declared):
    cut = cutter.cut(sandwich(f"{PICK} m = Relu(picked)", outputs=f", {declared} x"))
    assert cut.axes(0)["x"] == ["batch", 64]
