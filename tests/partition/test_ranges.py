"""What an engine piece declares of its inputs, and the shapes that it is built for."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.partition.cutter import BATCHES, span
from tests.partition.graphs import COUNT, PICK, nonzero_input, nonzero_model, sandwich
from tests.precision.graphs import normal

ONE_ROW = {"x": span([1, 64], [1, 64], [1, 64])}


def rows(cut, name):
    return [shape[0] for shape in cut.pieces[-1]["shapes"][name].values()]


@pytest.mark.parametrize(
    ("counts", "expected"), [([8], [4, 8, 16]), ([6, 0, 10, 20], [3, 10, 40]), ([0], [1, 1, 2])]
)
def test_an_axis_that_follows_data_runs_from_half_to_twice_the_samples(cutter, counts, expected):
    cut = cutter.cut(nonzero_model(), samples=[nonzero_input(count) for count in counts])
    assert (cut.pieces[0]["shapes"], rows(cut, "picked")) == (BATCHES, expected)


def test_a_count_that_never_changed_is_still_dynamic_with_headroom(cutter):
    cut = cutter.cut(
        sandwich(PICK.replace("half", "low") + "m = Relu(picked)", low=np.float32(-1)),
        shapes=ONE_ROW,
    )
    assert (cut.axes(2), rows(cut, "m")) == ({"m": [None, 64]}, [32, 64, 128])


def test_an_axis_that_follows_the_inputs_shape_spans_the_profile(cutter):
    cut = cutter.cut(sandwich("twice = Concat<axis = 0>(h, h) m = Sin(twice)"), cpu_nodes=["Sin"])
    assert rows(cut, "m") == [2, 2, 16]


def test_an_axis_that_inference_loses_is_dynamic_but_gets_no_headroom(cutter):
    middle = f"{COUNT} wide = Tile(h, times) m = Slice(wide, zero, count, zero)"
    cut = cutter.cut(sandwich(middle, times=[64, 1]), samples=[nonzero_input(8)])
    assert cut.axes(2) == {"m": [None, None]}
    assert cut.pieces[2]["shapes"] == {"m": span([4, 64], [8, 64], [16, 64])}


def test_shapes_recorded_by_the_exporter_are_not_believed(cutter):
    model = nonzero_model()
    model.graph.value_info.append(
        helper.make_tensor_value_info("picked", TensorProto.FLOAT, [8, 16])
    )
    assert cutter.cut(model, samples=[nonzero_input(8)]).axes(2) == {"picked": [None, 16]}


def test_weights_keep_their_shapes_when_the_exporter_records_them_too(cutter):
    model = sandwich("m = Sin(h)")  # as PyTorch's default exporter does
    model.graph.value_info.append(helper.make_tensor_value_info("w1", TensorProto.FLOAT, [64, 64]))
    assert cutter.cut(model, cpu_nodes=["Sin"]).axes(2) == {"m": ["batch", 64]}


def test_shapes_recorded_of_a_sequence_are_not_believed(cutter):
    model = sandwich("items = SequenceConstruct(h) m = SequenceAt(items, at)", at=0)
    recorded = helper.make_tensor_sequence_value_info("items", TensorProto.FLOAT, [1, 64])
    model.graph.value_info.append(recorded)
    assert cutter.cut(model).axes(2) == {"m": ["batch", 64]}


def test_shapes_recorded_of_a_loops_carried_values_are_not_believed(cutter):
    middle = """trips = Squeeze(one)
        end, stacked = Loop(trips, "", h) <body = step (int64 i, bool go, float[1, 64] old)
            => (bool again, float[1, 64] new, float[1, 64] row) {
            again = Identity(go) new = Relu(old) row = Neg(old)
        }>
        bent = Sin(stacked) m = Squeeze(bent, zero)"""
    cutter.cut(sandwich(middle), cpu_nodes=["Sin"]).assert_matches_whole({"x": normal(3, 64)})


def test_a_question_mark_does_not_make_two_axes_equal(cutter):
    model = sandwich("m = Sin(h)")
    declared = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["?", "?", 64])
    model.graph.input[0].CopyFrom(declared)
    cut = cutter.cut(model, cpu_nodes=["Sin"], shapes={"x": span(*[[1, 5, 64]] * 2, [2, 9, 64])})
    assert (cut.axes(0), cut.axes(2)) == ({"x": [None, None, 64]}, {"m": [None, None, 64]})


def test_axes_share_a_name_only_if_they_must_be_equal(cutter):
    middle = f"""{PICK} bent = Sin(picked)
        nonzero = NonZero(above) again = Gather(nonzero, first_axis) other = Gather(h, again)
        a = MatMul(picked, w3) b = MatMul(bent, w3) c = MatMul(other, w3)
        m = Concat<axis = 0>(a, b, c)"""
    axes = cutter.cut(sandwich(middle, w3=normal(64, 64))).axes(2)
    assert axes["picked"][0] == axes["bent"][0] is not None
    assert axes["other"][0] is None


def test_axes_that_broadcast_are_not_taken_to_be_equal(cutter):
    middle = f"""{PICK} bent = Sin(h) wide = Add(bent, picked)
        a = MatMul(bent, w3) b = MatMul(wide, w3) m = Concat<axis = 0>(a, b)"""
    cut = cutter.cut(sandwich(middle, w3=normal(64, 64)), cpu_nodes=["Sin"], shapes=ONE_ROW)
    assert (cut.axes(2)["bent"], cut.axes(2)["wide"]) == (["batch", 64], [None, 64])


def test_an_axis_that_the_model_leaves_unnamed_is_still_known_to_be_shared(cutter):
    model = sandwich("a = Sin(h) b = MatMul(a, w3) m = Add(b, x)", w3=normal(64, 64))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    cut = cutter.cut(model, cpu_nodes=["Sin"])
    assert cut.axes(0) == {"x": [None, 64]}
    assert cut.axes(2)["a"][0] == cut.axes(2)["x"][0] is not None
    assert cut.pieces[2]["shapes"] == {"a": BATCHES["x"], "x": BATCHES["x"]}


def test_related_axes_get_ranges_that_tensorrt_accepts_together(cutter):
    middle = f"""{PICK} longer = Concat<axis = 0>(picked, picked, h)
        a = MatMul(picked, w3) b = MatMul(h, w2) c = MatMul(longer, w3)
        joined = Concat<axis = 0>(a, a, b) m = Add(joined, c)"""
    cut = cutter.cut(
        sandwich(middle, w3=normal(64, 64)), samples=[nonzero_input(8)], shapes=ONE_ROW
    )
    assert (rows(cut, "picked"), rows(cut, "longer")) == ([4, 8, 16], [9, 17, 33])
    assert cut.builds(2)


def test_an_axis_that_adds_the_batch_to_a_count_follows_both(cutter):
    middle = f"""{PICK} longer = Concat<axis = 0>(picked, h)
        a = MatMul(picked, w3) b = MatMul(longer, w3) m = Concat<axis = 0>(a, b)"""
    cut = cutter.cut(sandwich(middle, w3=normal(64, 64)), samples=[nonzero_input(8)])
    assert (rows(cut, "picked"), rows(cut, "longer")) == ([4, 8, 16], [5, 9, 24])


def test_headroom_stops_where_the_piece_could_not_run(cutter):
    middle = f"""{PICK} turned = Transpose(picked) image = Unsqueeze(turned, zero)
        filtered = Conv(image, kernel) flat = Squeeze(filtered, zero) m = Transpose(flat)"""
    cut = cutter.cut(sandwich(middle, kernel=normal(64, 64, 7)), samples=[nonzero_input(8)])
    assert cut.pieces[2]["shapes"] == {"image": span([1, 64, 8], [1, 64, 8], [1, 64, 16])}


def test_random_numbers_do_not_move_the_ranges(cutter):
    model = sandwich(
        f"noise = RandomUniformLike(x) {PICK.replace('(x,', '(noise,')} m = Relu(picked)"
    )
    first, *others = (cutter.cut(model).pieces for _ in range(4))
    assert others == [first] * 3


@pytest.mark.parametrize(("pads", "shared"), [([1, 1], True), ([1, 0], False)])
def test_a_length_keeps_its_name_through_computed_pads_and_a_padded_conv(cutter, pads, shared):
    # TensorRT-RTX builds some masked convolutions only if it is told that the lengths are equal.
    middle = f"""{PICK} turned = Transpose(picked) image = Unsqueeze(turned, zero)
        pads = Concat<axis = 0>(zero, one, zero, zero, zero, zero) padded = Pad(image, pads)
        [filter] filtered = Conv<pads = {pads}>(padded, kernel) gated = Mul(filtered, filtered)
        a = Conv(gated, mixer) b = Conv(image, mixer) both = Concat<axis = 2>(a, b)
        flat = Squeeze(both, zero) m = Transpose(flat)"""
    model = sandwich(middle, kernel=normal(64, 65, 3), mixer=normal(64, 64, 1))
    axes = cutter.cut(model, cpu_nodes=["filter"]).axes(2)
    assert (axes["gated"][2] == axes["image"][2] is not None) == shared
