"""The search for the fewest layers to keep in a higher precision."""

import random

import numpy as np
import pytest

from tests.precision.conversion import batches
from tests.precision.graphs import normal, normalised_rows, outlier_model, text_model
from trtd.compiler.verify.search import Ranking, fewest

X = {"x": batches(32)}


def in_int8(conversion, model, samples, **settings):
    data = conversion.data(x=samples)
    conversion.put(model).convert("int8", calibration=data, **settings)
    return data


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_harmful_parts_are_found_in_few_trials(seed):
    chance = random.Random(seed)
    count = chance.choice([5, 40, 1000])
    harmful, trials = frozenset(chance.sample(range(count), 3)), []

    def harm(kept):
        trials.append(kept)
        return len(harmful - kept)

    assert fewest(Ranking(count, harm).by_harm(), lambda kept: not harm(kept)) == harmful
    assert len(trials) < 100


@pytest.mark.parametrize("fallback", [None, "fp16", "bf16"])
def test_the_sensitive_layers_are_kept_and_the_gate_then_passes(conversion, fallback):
    model, samples = outlier_model((1, 4), 6), normal(32, 32)
    data = in_int8(conversion, model, samples, fallback_precision=fallback)
    assert conversion.check(data, 0.99, **X).is_inaccurate

    found = conversion.search(data, 0.99, **X)
    assert found.cure == ["layer1", "layer4"]
    assert f"2 of 5 layers (40% of the weights) stay in {fallback or 'fp32'}" in found.notes[0]
    assert "with 24 other samples" in found.notes[0]
    assert conversion.search(data, 0.99, **X) == found
    in_int8(conversion, model, samples, fallback_precision=fallback, kept_in_fallback=found.cure)
    assert conversion.check(data, 0.99, **X).error is None


def test_a_run_of_nodes_that_bf16_cannot_hold_is_kept_whole(conversion):
    text = f"""g (float[batch, 32] x) => (float[batch, 32] y) {{
        {normalised_rows()}
        [first] a = MatMul(rows, w)
        [relu] r = Relu(a)
        [Add] b = Add(r, offset)
        [between] c = Relu(b)
        [down] d = Sub(c, offset)
        [second] e = MatMul(d, w)
        [last] y = Add(e, a)
    }}"""
    conversion.put(text_model(text, w=normal(32, 32), offset=np.array(4000, np.float32)))
    conversion.convert("bf16")
    assert conversion.check(**X).is_inaccurate

    found = conversion.search(None, None, **X)
    assert found.cure == ["b", "between", "down"]
    assert "other seeded inputs" in found.notes[0]
    conversion.convert("bf16", keep_fp32=found.cure)
    assert conversion.check(**X).cosine > 0.9999


def test_layers_kept_for_another_profile_are_not_named_again_but_count(conversion):
    data = in_int8(
        conversion, outlier_model((1, 4), 6), normal(32, 32), kept_in_fallback=["layer1"]
    )
    found = conversion.search(data, 0.99, **X)
    assert (found.cure, found.notes[0][:6]) == (["layer4"], "2 of 5")


def test_it_fails_if_most_of_the_weights_would_be_spared(conversion):
    data = in_int8(conversion, outlier_model((0, 1, 3), 5), normal(32, 32))
    found = conversion.search(data, 0.99, **X)
    assert not found.cure
    assert "3 of 4 layers (75% of the weights) would have to stay in fp32" in found.error


def test_a_result_that_holds_only_on_the_searched_samples_is_not_taken(conversion):
    samples = normal(16, 32)
    in_int8(conversion, outlier_model(), samples)
    samples[8:] *= 50  # Far past what was calibrated, which no one layer cures.
    np.savez(other := conversion.folder / "other.npz", x=samples)
    found = conversion.search(other, 0.99, **X)
    assert not found.cure
    assert "3 of 3 layers (100% of the weights) would have to stay" in found.error


def test_with_few_samples_it_says_that_none_was_held_out(conversion):
    data = in_int8(conversion, outlier_model(), normal(8, 32))
    found = conversion.search(data, 0.99, **X)
    assert found.cure == ["layer1"]
    assert "too few samples" in found.notes[0]


def test_time_that_runs_out_gives_no_partial_answer(conversion):
    data = in_int8(conversion, outlier_model(), normal(8, 32))
    found = conversion.search(data, 0.99, seconds=0, **X)
    assert not found.cure
    assert "precision_search_timeout" in found.error
