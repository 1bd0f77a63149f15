"""Where a model is cut, and what each piece holds."""

import numpy as np
import pytest

from tests.partition.cutter import BATCHES, span
from tests.partition.graphs import COUNT, PICK, nonzero_input, nonzero_model, sandwich
from tests.precision.graphs import normal, text_model

AROUND = [True, False, True]
UNTRACED = {"x": np.abs(normal(3, 64)) / 2}
MEASURE = "size = Shape<end = 1>(h)"


def test_a_model_with_nothing_to_cut_is_one_engine_with_the_profiles_ranges(cutter):
    cut = cutter.cut(sandwich("m = Relu(h)"))
    (piece,) = cut.pieces
    assert (piece["engine"], piece["inputs"], piece["outputs"]) == (True, ["x"], ["y"])
    assert (piece["shapes"], piece["weight_bytes"]) == (BATCHES, 2 * 64 * 64 * 4)


@pytest.mark.parametrize("count", [0, 1, 64])
def test_the_pieces_around_nonzero_give_the_whole_models_answer(cutter, count):
    cut = cutter.cut(nonzero_model(), samples=[nonzero_input(8)])
    assert cut.engines == AROUND
    assert cut.pieces[1]["why"] == "NonZero: output shape depends on data"
    cut.assert_matches_whole(nonzero_input(count))


SIZED = {
    "Slice": "m = Slice(h, zero, size, zero)",
    "Tile": "times = Concat<axis = 0>(size, one) m = Tile(h, times)",
    "Pad": "pads = Concat<axis = 0>(size, zero, zero, zero) m = Pad(h, pads)",
    "Expand": "to = Concat<axis = 0>(size, one) top = ReduceMax<axes = [0]>(h) m = Expand(top, to)",
    "TopK": "k = Min(size, one) m, order = TopK<axis = 0>(h, k)",
    "Range": """from = Squeeze(zero) to = Squeeze(size) by = Squeeze(one)
        steps = Range(from, to, by) firsts = Mul(steps, from) m = Gather(h, firsts)""",
}


@pytest.mark.parametrize("operator", SIZED)
def test_an_operator_is_cut_out_when_sized_by_data_but_not_when_by_a_shape(cutter, operator):
    assert cutter.cut(sandwich(f"{MEASURE} {SIZED[operator]}")).engines == [True]
    cut = cutter.cut(sandwich(f"{COUNT} size = Identity(count) {SIZED[operator]}"))
    assert cut.engines == AROUND
    assert operator in cut.operators(1)
    cut.assert_matches_whole(UNTRACED)


COUNTED = {
    "Compress": "keep = Gather<axis = 1>(above, at) m = Compress<axis = 0>(h, keep)",
    "Unique": "m = Unique<axis = 0>(h)",
    "NonMaxSuppression": """boxes = Reshape(h, as_boxes) best = ReduceMax<axes = [2]>(boxes)
        scores = Transpose<perm = [0, 2, 1]>(best)
        kept = NonMaxSuppression(boxes, scores, most, half)
        images = Gather<axis = 1>(kept, at) m = Gather(h, images)""",
}


@pytest.mark.parametrize("operator", COUNTED)
def test_an_operator_that_counts_is_always_cut_out(cutter, operator):
    cut = cutter.cut(sandwich(COUNT + COUNTED[operator], at=0, as_boxes=[0, 16, 4], most=[9]))
    assert cut.engines == AROUND
    assert cut.pieces[1]["why"] == f"{operator}: output shape depends on data"
    cut.assert_matches_whole(UNTRACED)


@pytest.mark.parametrize("pattern", ["bend", "Sin", "be*", "m"])
def test_cpu_nodes_match_a_name_an_operator_a_glob_or_an_output(cutter, pattern):
    cut = cutter.cut(sandwich("[bend] m = Sin(h)"), cpu_nodes=[pattern])
    assert [cut.operators(index) for index in range(3)] == [["MatMul"], ["Sin"], ["MatMul"]]
    assert (cut.engines, cut.pieces[1]["why"]) == (AROUND, "Sin: named in cpu_nodes")


def test_nodes_that_share_a_name_can_be_refused_one_at_a_time(cutter):
    model = sandwich("[twin] a = Sin(h) [twin] m = Cos(a)")
    (name,) = (node.name for node in cutter.cut(model).graph(0).node if node.op_type == "Cos")
    assert cutter.cut(model, unparsable=[name]).operators(1) == ["Cos"]


def test_a_small_layer_between_two_cuts_stays_on_the_cpu_with_them(cutter):
    model = sandwich(
        "a = Sin(h) b = MatMul(a, small) c = Mul(a, b) m = Sin(c)", small=normal(64, 1)
    )
    cut = cutter.cut(model, cpu_nodes=["Sin"])
    assert (cut.engines, cut.operators(1)) == (AROUND, ["Sin", "MatMul", "Mul", "Sin"])


def test_cuts_on_parallel_branches_share_one_piece(cutter):
    model = sandwich("a = Sin(h) g = MatMul(x, w3) b = Sin(g) m = Add(a, b)", w3=normal(64, 64))
    cut = cutter.cut(model, cpu_nodes=["Sin"])
    assert (cut.engines, cut.operators(0)) == (AROUND, ["MatMul", "MatMul"])


def test_a_cut_that_no_output_needs_is_not_made(cutter):
    assert cutter.cut(sandwich("unused = NonZero(h) m = Relu(h)")).engines == [True]


def test_random_numbers_leave_the_engines_only_of_a_model_that_is_cut_anyway(cutter):
    model = sandwich("noise = RandomNormalLike(h) a = Sin(h) m = Add(a, noise)")
    assert cutter.cut(model).engines == [True]
    assert "RandomNormalLike" in cutter.cut(model, cpu_nodes=["Sin"]).operators(1)


def test_no_engine_hands_on_float64_which_tensorrt_would_narrow(cutter):
    model = sandwich("wide = Cast<to = 11>(h) a = Sin(wide) m = Cast<to = 1>(a)")
    assert cutter.cut(model).engines == [True]
    cut = cutter.cut(model, cpu_nodes=["Sin"])
    assert [piece["outputs"] for piece in cut.pieces] == [["h"], ["m"], ["y"]]


def test_what_needs_the_digits_of_float64_is_left_to_onnx_runtime(cutter):
    middle = "wide = Cast<to = 11>(h) s = Mul(wide, wide) a = Sin(s) m = Cast<to = 1>(a)"
    cut = cutter.cut(sandwich(middle))
    assert (cut.engines, "Sin" in cut.operators(1)) == ([True, False, True], True)


def test_an_engine_works_out_shapes_for_itself(cutter):
    middle = "shape = Shape(h) a = Sin(h) b = MatMul(a, w3) m = Reshape(b, shape)"
    cut = cutter.cut(sandwich(middle, w3=normal(64, 64)), cpu_nodes=["Sin"])
    assert (set(cut.pieces[2]["inputs"]), cut.pieces[2]["values"]) == ({"h", "a"}, {})
    cut.assert_matches_whole(UNTRACED)


def test_a_shape_tensor_input_has_values_only_where_it_sizes_something(cutter):
    model = text_model(
        """tiled (float[batch, 64] x, int64[2] times) => (float[rows, 64] y) {
            h = MatMul(x, w)
            tiles = Tile(h, times)
            bent = Sin(tiles)
            y = MatMul(bent, w)
        }""",
        w=normal(64, 64),
    )
    values = {"times": span([1, 1], [2, 1], [4, 1])}
    first, _, last = cutter.cut(model, cpu_nodes=["Sin"], values=values).pieces
    assert (first["values"], last["values"]) == (values, {})
    assert last["shapes"] == {"bent": span([1, 64], [2, 64], [32, 64])}


def test_added_zeros_are_removed_and_still_broadcast(cutter):
    middle = """shape = Shape(h) zeros = ConstantOfShape(shape) same = Add(h, zeros)
        top = ReduceMax<axes = [0]>(same) m = Add(zeros, top)"""
    cut = cutter.cut(sandwich(middle))
    assert "ConstantOfShape" not in cut.operators(0)
    cut.assert_matches_whole(UNTRACED)


def test_new_weights_change_only_the_piece_that_holds_them(cutter):
    old, new = cutter.cut(nonzero_model()), cutter.cut(nonzero_model(before=3))
    same = [old.path(index).read_bytes() == new.path(index).read_bytes() for index in range(3)]
    assert same == [False, True, True]


def test_a_piece_keeps_its_bytes_when_nodes_and_pieces_are_added_before_it(cutter):
    longer = PICK.replace("Gather(h,", "Gather(g,")
    prefix = "a = NonZero(h) b = Sin(h) g = MatMul(b, w3)"
    old = cutter.cut(sandwich(f"{PICK} m = Relu(picked)"))
    new = cutter.cut(
        sandwich(
            f"{prefix} {longer} m = Relu(picked)", outputs=", int64[2, n] a", w3=normal(64, 64)
        ),
        cpu_nodes=["Sin", "Relu"],
    )
    assert (len(old.pieces), len(new.pieces)) == (3, 5)
    assert old.path(-1).read_bytes() == new.path(-1).read_bytes()
