"""The analysis by itself. test_dropping.py has it behind the real command."""

import numpy as np
import pytest

from tests.harness import models
from tests.shapes import graphs

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"


@pytest.mark.parametrize(
    ("model", "rows", "most"),
    [
        (graphs.encoder(64), 64, 64),
        (graphs.encoder(1026, offset=2), 1026, 1024),
        (graphs.sliced_encoder(77), 77, 77),
        (graphs.counting_encoder(514), 514, 512),
    ],
    ids=["looked up", "with an offset", "sliced", "counted"],
)
@pytest.mark.parametrize("stated", [None, 40, 4096])
def test_a_position_table_sets_the_limit_whatever_a_file_says(analyse, model, rows, most, stated):
    facts = {CONFIG: {"max_position_embeddings": stated}} if stated else {}
    sequence = analyse(model, facts)["sequence"]
    assert (sequence["span"][::2], sequence["reason"]) == (
        [1, most],
        f"the position table has {rows} rows",
    )


@pytest.mark.parametrize(
    ("facts", "most", "reason"),
    [
        ({}, 8192, "a guess"),
        ({CONFIG: {"n_positions": 300}}, 300, "config.json has n_positions = 300"),
        ({CONFIG: {"text_config.max_position_embeddings": 77}}, 77, "text_config"),
        (
            {CONFIG: {"n_positions": 300}, "tokenizer_config.json": {"model_max_length": 200}},
            200,
            "tokenizer_config.json",
        ),
    ],
)
def test_with_no_table_the_files_decide_and_else_a_guess(analyse, facts, most, reason):
    sequence = analyse(graphs.tableless_encoder(), facts)["sequence"]
    assert (sequence["span"][2], reason in sequence["reason"]) == (most, True)


def test_samples_give_the_opt_and_widen_what_a_file_says(analyse):
    samples = {"ids": np.ones((4, 700), np.int64)}
    result = analyse(graphs.tableless_encoder(), {CONFIG: {"n_positions": 300}}, samples=samples)
    assert result["sequence"]["span"] == [1, 700, 700]


def test_a_kernel_gives_the_least_audio_and_the_rate_the_usual(analyse):
    length = analyse(graphs.audio(400), {PREPROCESSOR: {"sampling_rate": 8000}})["length"]
    assert length["span"] == [400, 40_000, 1 << 21]
    assert "a kernel of 400" in length["reason"]


@pytest.mark.parametrize(
    ("facts", "side"),
    [
        ({}, [32, 224, 2048]),
        ({PREPROCESSOR: {"size.height": 384, "size.width": 384}}, [384] * 3),
        ({PREPROCESSOR: {"size.shortest_edge": 256, "crop_size": 224}}, [224] * 3),
        ({PREPROCESSOR: {"size.shortest_edge": 800, "size.longest_edge": 1333}}, [32, 800, 1333]),
        ({"the model's metadata": {"imgsz.0": 640}}, [32, 640, 1280]),
    ],
)
def test_weights_fix_the_channels_and_the_preprocessor_gives_the_sides(analyse, facts, side):
    result = analyse(graphs.convolution(), facts)
    assert [result[name]["span"] for name in ("channels", "height", "width")] == [
        [3] * 3,
        side,
        side,
    ]


@pytest.mark.parametrize("stride", [8, 14, 64])
def test_every_bound_is_a_multiple_of_the_stride(analyse, stride):
    height = analyse(graphs.skip_connection(stride))["height"]
    assert [size % stride for size in height["span"]] == [0, 0, 0]
    assert (height["span"][0] <= 64, height["span"][2] > 1280) == (True, True)
    assert f"only sizes {stride} apart run" in height["reason"]


@pytest.mark.parametrize(("side", "patch"), [(224, 16), (384, 16), (518, 14)])
def test_learned_patch_positions_fix_an_image_with_no_file_to_say_so(analyse, side, patch):
    result = analyse(graphs.patches(side, patch))
    assert (result["height"]["span"], result["width"]["span"]) == ([side] * 3, [side] * 3)


def test_axes_with_no_useful_name_that_must_be_equal_get_one_range(analyse):
    spans = {
        tuple(place): axis["span"]
        for axis in analyse(graphs.masked_encoder(300))["axes"]
        for place in axis["places"]
    }
    assert spans["ids", 0] == spans["mask", 0] == [1, 1, 1024]
    assert spans["ids", 1] == spans["mask", 1] == [1, 128, 300]


def test_a_decoders_mask_spans_the_past_and_the_new_tokens(analyse):
    result = analyse(models.decoder_model(), {CONFIG: {"n_positions": 1024}})
    names = ("past_sequence_length", "sequence_length", "past_sequence_length + 1")
    assert [result[name]["span"] for name in names] == [[0, 128, 768], [1, 1, 256], [1, 129, 1024]]


def test_a_decoder_takes_what_its_encoder_gives(analyse):
    source = analyse(graphs.cross_attention(), encoder=graphs.encoder(700))["source"]
    assert (source["span"][::2], "the encoder beside it" in source["reason"]) == ([1, 700], True)


def test_too_much_memory_shrinks_the_batch_first_and_says_so(analyse):
    result = analyse(graphs.attention(), {CONFIG: {"n_positions": 1024}})
    assert (result["batch"]["span"], result["sequence"]["span"][2]) == ([1, 1, 2], 1024)
    assert "over 2 GiB" in result["batch"]["reason"]


def test_a_batch_that_was_unrolled_is_not_widened(analyse):
    assert analyse(graphs.unrolled_batch())["batch"]["span"] == [2, 2, 2]


@pytest.mark.parametrize(
    ("model", "written", "error"),
    [
        (graphs.encoder(66, offset=2), {"sequence": (1, 8, 65)}, "may be at most 64"),
        (graphs.audio(400), {"length": (1, 800, 800)}, "must be at least 400"),
        (graphs.patches(224), {"height": (448,) * 3, "width": (448,) * 3}, "must be 224"),
        (
            graphs.skip_connection(32),
            {"height": (32, 100, 640), "width": (64,) * 3},
            "runs only at sizes 32 apart, such as 96",
        ),
    ],
    ids=["table", "kernel", "patches", "stride"],
)
def test_a_written_range_that_is_false_fails_with_the_true_limit(analyse, model, written, error):
    result = analyse(model, written=written | {"batch": (1, 1, 4)})
    assert (error in result["error"], result["batch"]["span"]) == (True, [1, 1, 4])


def test_a_written_range_that_is_true_is_kept_as_written(analyse):
    result = analyse(graphs.encoder(64), written={"sequence": (3, 5, 7)})
    assert (result["error"], result["sequence"]["span"]) == (None, [3, 5, 7])


def test_a_batch_is_still_one_where_a_cache_has_it_second(analyse):
    model = graphs.graph(
        "(float[N, 2, 1, 4] x, float[2, N, 2, P, 4] past) => (float[N, 2, T, 4] y)",
        "keys = Gather(past, zero) y = Concat<axis = 2>(keys, x)",
        zero=0,
    )
    result = analyse(model)
    assert (result["N"]["span"], result["P"]["span"][0]) == ([1, 1, 1024], 0)
