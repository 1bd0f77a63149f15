import re

import numpy as np
import pytest

from tests.precision.conversion import batches, run, span
from tests.precision.graphs import dense_model, normal, text_model
from trtd.base.accuracy import Criteria
from trtd.compiler.verify.verdicts import GateResult, check_outputs
from trtd.runtime.arrays import load_arrays, save_arrays
from trtd.runtime.failures import Refused


def written(conversion, kind):
    count = len(list(conversion.samples.glob(f"*.{kind}.npz")))
    return [load_arrays(conversion.samples / f"{index}.{kind}.npz") for index in range(count)]


def engine_gives(conversion, change, min_cosine=None, min_agreement=None):
    for index, expected in enumerate(written(conversion, "expected")):
        actual = {name: change(values) for name, values in expected.items()}
        save_arrays(conversion.samples / f"{index}.actual.npz", actual)
    return check_outputs(conversion.samples, Criteria("fp32", min_cosine, min_agreement))


def test_arrays_may_have_any_name(tmp_path):
    names = ["file", "names", "allow_pickle", "/a/../b:0", "arr_0", "é\0"]
    save_arrays(tmp_path / "a.npz", {name: np.array(index) for index, name in enumerate(names)})
    assert load_arrays(tmp_path / "a.npz") == {name: index for index, name in enumerate(names)}


def test_every_sample_is_batched_up_to_the_profile(conversion):
    samples = normal(100, 32)
    profile = span([4, 32], [8, 32], [8, 32])
    finding = conversion.put(dense_model()).check(conversion.data(x=samples), x=profile)
    assert finding == GateResult(None, [], None)
    inputs = [case["x"] for case in written(conversion, "inputs")]
    np.testing.assert_array_equal(inputs, samples.reshape(25, 4, 32))
    expected = written(conversion, "expected")[3]["y"]
    np.testing.assert_allclose(expected, run(conversion.original, x=inputs[3])[0], atol=1e-4)


def test_data_outside_the_profile_gives_the_engine_seeded_cases(conversion):
    conversion.put(text_model("g (float[b, n] x) => (float[b, n] y) { y = Relu(x) }"))
    finding = conversion.check(conversion.data(x=normal(3, 99)), x=span([1, 1], [2, 10], [4, 20]))
    assert "fits no shape of this profile" in finding.notes[0]
    assert {case["x"].shape for case in written(conversion, "inputs")} == {(2, 10)}


def test_seeded_tokens_are_in_their_table_and_masks_hide_only_a_tail(conversion):
    text = """g (int64[b, n] ids, int64[b, n] attention_mask) => (float[b, n, 4] y) {
        copy = Identity(ids) y = Gather(table, copy) }"""
    profile = span([1, 1], [1, 1], [4, 64])
    finding = conversion.put(text_model(text, table=normal(50, 4))).check(
        ids=profile, attention_mask=profile
    )
    assert "seeded inputs only" in finding.notes[0]
    cases = written(conversion, "inputs")
    ids = np.concatenate([case["ids"] for case in cases])
    assert (ids.shape, ids.min() >= 0, 25 < ids.max() < 50) == ((64, 8), True, True)
    assert {tuple(case["attention_mask"][0]) for case in cases} == {(1,) * 8, (1,) * 6 + (0, 0)}


def test_a_shape_tensor_takes_its_opt_values(conversion):
    text = "g (float[1] x, int64[2] size) => (float[h, w] y) { y = Expand(x, size) }"
    conversion.put(text_model(text)).check(values={"size": span([1, 1], [3, 5], [9, 9])})
    assert {case["y"].shape for case in written(conversion, "expected")} == {(3, 5)}


def test_a_conversion_with_no_reference_fails_unless_it_is_accepted_unchecked(conversion):
    conversion.put(text_model("g (float[4] x) => (float[4] y) { y = local.Mystery(x) }")).convert(
        "fp16"
    )
    assert re.search("cannot be checked.*Mystery.*min_agreement = 0", conversion.check().error)
    finding = conversion.check(criteria={"min_agreement": 0})
    assert (finding.error, finding.accuracy, written(conversion, "inputs")) == (None, None, [])
    assert re.search("accuracy was not checked.*Mystery", finding.notes[0])


def test_data_that_the_model_rejects_is_a_note(conversion):
    text = "g (int64[1] ids) => (float[1, 4] y) { y = Gather(table, ids) }"
    finding = conversion.put(text_model(text, table=normal(5, 4))).check(
        conversion.data(ids=np.array([9]))
    )
    assert "does not run on the sample data, so seeded inputs were used" in finding.notes[0]
    assert len(written(conversion, "inputs")) == 64


def test_malformed_verify_data_is_refused(conversion):
    with pytest.raises(Refused, match='the sample data has no array for input "x"'):
        conversion.put(dense_model()).check(conversion.data(z=normal(2, 32)), x=batches(32))


def test_a_bad_calibration_fails_with_figures_and_cures(conversion):
    conversion.put(dense_model()).convert("int8", calibration=conversion.data(x=normal(8, 32) / 6))
    data = conversion.data(x=normal(8, 32))
    error = conversion.check(data, x=batches(32)).error
    assert re.search(r'int8 graph .* "y" has agreement 0\.\d+, below 0\.9: .*\. Calibrate', error)
    lowered = {"min_agreement": float(re.search(r"min_agreement = ([\d.]+)\.$", error)[1])}
    assert conversion.check(data, criteria=lowered, x=batches(32)).error is None
    error = conversion.check(data, 0.999, criteria=lowered, x=batches(32)).error
    lower = float(re.search(r"below 0\.999\. .* set verify.min_cosine = ([\d.]+)\.$", error)[1])
    assert conversion.check(data, lower, criteria=lowered, x=batches(32)).error is None


def test_an_fp32_engine_may_round_as_tf32_does(conversion):
    conversion.put(dense_model()).check(x=batches(32))
    finding = engine_gives(conversion, lambda values: values.astype(np.float16).astype(np.float32))
    assert (finding.error, finding.cosine > 0.99999) == (None, True)


def test_a_wrong_engine_fails_unless_the_limits_allow_it(conversion):
    conversion.put(dense_model()).check(x=batches(32))
    assert engine_gives(conversion, np.abs).error.startswith(
        "the fp32 engine differs from the original"
    )
    assert engine_gives(conversion, np.abs, min_cosine=-1, min_agreement=0).error is None


def test_an_engine_that_ran_no_case_is_a_note(conversion):
    conversion.put(dense_model()).check(x=batches(32))
    finding = check_outputs(conversion.samples, Criteria("fp32"))
    assert finding == GateResult(
        None, ["the engine's outputs were not compared: it ran no case"], None
    )


def test_only_the_outputs_that_randomness_reaches_are_excused(conversion):
    text = """g (float[8] x) => (float[8] noisy, float[8] plain) {
        noise = RandomNormalLike(x) noisy = Add(x, noise) plain = Relu(x) }"""
    conversion.put(text_model(text)).convert("fp16")
    assert conversion.check().error is None
    finding = engine_gives(conversion, np.negative)
    assert 'output "plain"' in finding.error
    assert finding.notes == [
        'the engine draws its own random numbers, so its output "noisy" was not compared'
    ]
