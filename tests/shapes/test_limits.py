"""Limits that no failing node shows, and axes that are not where they usually are."""

import pytest

from tests.shapes import graphs
from tests.shapes.graphs import graph

BATCH, SMALL_BATCH, ROWS = [1, 1, 8], [1, 1, 1024], [1, 1, 16_384]
SIDE, LARGE_SIDE, LENGTH = [32, 224, 2048], [32, 224, 4096], [1, 128, 16_384]
# Each, and the longest that its table allows.
TABLES = {
    "relative": (graphs.relative_positions(600), "sequence", 600),
    "sliced for one token": (graphs.one_step(128), "past", 127),
    "counted from a mask": (graphs.counted_mask(129), "sequence", 128),
}


@pytest.mark.parametrize(("model", "axis", "most"), TABLES.values(), ids=TABLES)
def test_no_position_passes_its_table(analyse, model, axis, most):
    assert analyse(model, {"config.json": {"n_positions": 1024}})[axis]["span"][2] == most

    result = analyse(model, written={"batch": (1, 1, 4), axis: (1, 8, 1024)})
    assert f"may be at most {most}," in result["error"]
    assert (result["batch"]["span"], result[axis]["span"]) == ([1, 1, 4], [1, 8, most])
    assert analyse(model, written={"batch": (1, 1, 4), axis: (1, 8, most)})["error"] is None


def test_a_large_batch_does_not_hide_the_table(analyse):
    written = {"batch": (1, 8, 512), "sequence": (1, 128, 1024)}
    assert "may be at most 512" in analyse(graphs.counting_encoder(514), written=written)["error"]


def test_a_table_that_two_texts_share_leaves_the_batch_alone(analyse):
    result = analyse(graphs.two_texts(512))
    assert result["batch"]["span"] == SMALL_BATCH
    assert 480 < result["one"]["span"][2] + result["other"]["span"][2] <= 512


def test_an_input_of_lengths_follows_the_dynamic_axis(analyse):
    assert analyse(graphs.with_lengths())["time"]["span"] == [1, 500, 3000]
    written = {"batch": (1, 1, 4), "time": (10, 200, 1000)}
    assert analyse(graphs.with_lengths(), written=written)["error"] is None


LAYOUTS = {
    "one sound": (
        "float[n] waveform",
        "x = Unsqueeze(waveform, front) y = Conv<strides = [160]>(x, kernel)",
        [[400, 80_000, 1 << 24]],
    ),
    "one image": ("float[unk__1, unk__2, 3] image", "y = Relu(image)", [LARGE_SIDE] * 2),
    "two channels last": ("float[s0, s1, s2, 2] flow", "y = Relu(flow)", [BATCH, SIDE, SIDE]),
    "an encoder's image": (
        "float[batch, 3, height, width] encoder_input",
        "y = Relu(encoder_input)",
        [BATCH, SIDE, SIDE],
    ),
    "time first, by its layer": (
        "float[s0, s1, 8] x",
        "h = Relu(x) y = LSTM<hidden_size = 4>(h, w, r)",
        [[1, 128, 2048], SMALL_BATCH],
    ),
    "time first, by its names": ("float[T, N, 8] x", "y = Relu(x)", [[1, 128, 8192], SMALL_BATCH]),
    "two images": (
        "float[1, 3, s0, s1] image, float[1, 3, s2, s3] latent",
        """p = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(image)
        y = Concat<axis = 1>(p, latent)""",
        [LARGE_SIDE, LARGE_SIDE, [4, 28, 512], [4, 28, 512]],
    ),
    "stereo": ("float[1, 2, n] audio", "y = Relu(audio)", [[1, 80_000, 1 << 24]]),
    "video": ("float[1, frames, 3, 8, 8] x", "y = Relu(x)", [[1, 16, 1024]]),
    "a cloud": ("float[1, num_points, 3] x", "y = Relu(x)", [[1, 1024, 1 << 19]]),
    "boxes": (
        "float[1, n] x, float[num_boxes, 4] boxes",
        "y = Relu(boxes)",
        [LENGTH, LENGTH],
    ),
    "fixed by an Einsum": (
        "float[batch, n, 2] x",
        'y = Einsum<equation = "...sd,ats->...td">(x, w)',
        [SMALL_BATCH, [8, 8, 8]],
    ),
    "longer than the guess": (
        "float[batch, n] x",
        "y, i = TopK(x, thousand)",
        [SMALL_BATCH, [1000, 4000, 16_384]],
    ),
    "only a first axis, which builds as a batch": (
        "float[n] waveform",
        "y = Relu(waveform)",
        [ROWS],
    ),
}


@pytest.mark.parametrize(("inputs", "body", "spans"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_range_covers_ordinary_use_in_any_layout(analyse, inputs, body, spans):
    weights = {"kernel": (2, 1, 400), "w": (1, 16, 8), "r": (1, 16, 4)}
    model = graph(f"({inputs}) => (float[] y)", body, front=[0, 1], thousand=[1000], **weights)
    assert [axis["span"] for axis in analyse(model)["axes"]] == spans


@pytest.mark.parametrize(
    ("inputs", "body", "written"),
    [
        ("float[1, a, 2, 2] x", "y = DepthToSpace<blocksize = 2>(x)", {"a": (4, 4, 6)}),
        (
            "float[1, 9] x, int64[1, a] i, float[1, b] u",
            "y = ScatterElements<axis = 1>(x, i, u)",
            {"a": (1, 2, 3), "b": (1, 2, 4)},
        ),
        (
            "float[9, 2] x, int64[1, a, 1] i, float[1, b, 2] u",
            "y = ScatterND(x, i, u)",
            {"a": (1, 2, 3), "b": (1, 2, 4)},
        ),
        (
            "float[1, a, 9] x, int64[1, b, 1] i",
            "y = GatherElements<axis = 2>(x, i)",
            {"a": (1, 2, 3), "b": (1, 2, 4)},
        ),
    ],
    ids=["DepthToSpace", "ScatterElements", "ScatterND", "GatherElements"],
)
def test_a_demand_that_inference_does_not_check_fails_a_range(analyse, inputs, body, written):
    assert analyse(graph(f"({inputs}) => (float[] y)", body), written=written)["error"]


@pytest.mark.parametrize(
    ("index", "table"),
    [
        ("int64[batch] last_length", "x"),
        ("int64[batch] mask_index", "x"),
        ("int64[batch, 4] positions", "x"),
        ("int64[batch, n] entity_positions", "distances"),
    ],
)
def test_an_index_that_the_caller_picks_fails_no_written_range(analyse, index, table):
    model = graph(
        f"(float[batch, n] x, {index}) => (float[] y)",
        f"y = Gather<axis = 1>({table}, {index.split()[-1]})",
        distances=(2, 100),
    )
    assert analyse(model, written={"batch": (1, 1, 4), "n": (1, 16, 128)})["error"] is None


@pytest.mark.parametrize(
    ("name", "rows", "most"),
    [("position_ids", 20, 20), ("pos", 200, 200), ("src_positions", 200, 200), ("pos", 17, 8192)],
)
def test_positions_that_are_an_input_stay_in_their_table(analyse, name, rows, most):
    signature = f"(int64[batch, n] {name}) => (float[] y)"
    model = graph(signature, f"y = Gather(table, {name})", table=(rows, 8))
    assert analyse(model)["n"]["span"][2] == most


@pytest.mark.parametrize(
    ("axis", "body", "most"),
    [
        ("n", "first = Gather(x, zero) y = Sub(x, first)", 16_384),
        ("sequence", "y = Gather(x, zero)", 16_384),
        ("n", "first = Gather(x, zero) size = Shape(x) y = Expand(first, size)", 1),
    ],
    ids=["every item is used too", "not a batch", "one item fills the batch"],
)
def test_picking_an_item_narrows_only_a_batch_whose_others_are_dropped(analyse, axis, body, most):
    model = graph(f"(float[{axis}, 8] x) => (float[] y)", body, zero=0)
    assert analyse(model)[axis]["span"] == [1, 1, most]
