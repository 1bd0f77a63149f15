import numpy as np
import pytest

from tests.precision.graphs import normal
from trtd.base.accuracy import Limits
from trtd.base.precisions import PRECISIONS
from trtd.compiler.verify.comparison import Answers, compare
from trtd.compiler.verify.measures import Purpose

VALUES = normal(1, 16, 50)
LABELS = np.arange(100)
at_every_default = pytest.mark.parametrize(
    "min_cosine", [p.min_cosine for p in PRECISIONS.values()]
)


def judge(expected, actual, min_cosine=0.99, **purpose):
    kind = "values" if expected.dtype.kind == "f" else "labels"
    answers = Answers({"y": expected}, {"y": actual})
    return compare([answers], Limits(min_cosine), {"y": Purpose(kind, **purpose)})


def edited(values, where, value):
    result = values.copy()
    result[where] = value
    return result


def detections(classes, score=0.01):
    random = np.random.default_rng(0)
    boxes, scores = random.uniform(0, 640, (1, 4, 500)), random.uniform(0, score, (1, classes, 500))
    return np.concatenate([boxes, scores], axis=1).astype(np.float32)


@at_every_default
@pytest.mark.parametrize("classes", [1, 80])
@pytest.mark.parametrize("score", [0.001, 1])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_zeroed_class_scores_fail_though_the_whole_looks_perfect(min_cosine, classes, score, axes):
    expected = detections(classes, score)
    actual = edited(expected, np.s_[:, 4:], 0)
    verdict = judge(expected.transpose(axes), actual.transpose(axes), min_cosine)
    assert verdict.cosine > 0.9999
    assert f"of axis {axes.index(1)} scores" in verdict.fault


def test_lowering_min_cosine_lets_a_channel_through():
    expected = detections(80)
    actual = edited(expected, np.s_[:, 7], 0)
    verdict = judge(expected, actual)
    assert "channel 7 of axis 1" in verdict.fault
    assert judge(expected, actual, verdict.passes_at.cosine).fault is None


@at_every_default
@pytest.mark.parametrize("level", [0, 1e-7, 1e-3, 0.5, -40])
def test_a_nearly_constant_channel_is_not_judged_by_its_noise(min_cosine, level):
    expected = edited(VALUES, np.s_[:, 3], level * (1 + 1e-4 * normal(50)))
    assert judge(expected, expected + 0.01 * normal(1, 16, 50, seed=1), min_cosine).fault is None


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (np.zeros((4, 4)), np.zeros((4, 4))),
        (np.zeros((4, 4)), np.full((4, 4), 1e-7)),
        (np.zeros((0, 4)), np.zeros((0, 4))),
        (np.array(3.0), np.array(3.001)),
        (VALUES * 1e30, VALUES * 1e30),
        (np.float16(VALUES * 1000), np.float16(VALUES * 1000)),
        (edited(VALUES, (0, 0, 0), np.nan), edited(VALUES, (0, 0, 0), np.nan)),
        (edited(VALUES, (0, 0), -np.inf), edited(VALUES, (0, 0), -np.inf)),
        (edited(VALUES, (0, 0), -3e38), edited(VALUES, (0, 0), -32768)),
        (LABELS, LABELS.astype(np.int32)),
        (LABELS > 50, LABELS > 52),
    ],
)
def test_outputs_that_agree_pass(expected, actual):
    assert judge(expected, actual).fault is None


@pytest.mark.parametrize(
    ("expected", "actual", "fault"),
    [
        (VALUES, -VALUES, "cosine -1.000000, below 0.99"),
        (VALUES, 0 * VALUES, "cosine 0.000000"),
        (0 * VALUES, VALUES, "cosine 0.000000"),
        (VALUES, 2 * VALUES, "cosine 1.000000 as a whole, but channel"),
        (VALUES, VALUES[:, :8], "has shape [1, 8, 50], not [1, 16, 50]"),
        (VALUES, edited(VALUES, (0, 0, 0), np.inf), "infinities or NaN"),
        (edited(VALUES, (0, 0), -3e38), edited(-VALUES, (0, 0), -3e38), "cosine -1.000000"),
        (LABELS, LABELS + 1, "the same label for 0 of 100 values"),
        (LABELS > 50, LABELS > 70, "0.8000, below 0.94: the same label for 80 of 100"),
    ],
)
def test_outputs_that_differ_fail_with_the_figures(expected, actual, fault):
    assert fault in judge(expected, actual).fault


@pytest.mark.parametrize(
    ("kind", "expected", "near", "far"),
    [
        ("is_ranked", VALUES, VALUES[:, ::-1], 2 - VALUES),
        ("is_ranked", LABELS, LABELS[::-1], LABELS // 2),
        ("is_counted", VALUES, VALUES[:, :15], VALUES[:, :8]),
    ],
)
def test_only_a_difference_that_a_near_tie_explains_passes(kind, expected, near, far):
    assert judge(expected, near, **{kind: True}).fault is None
    assert judge(expected, far, **{kind: True}).fault
    assert judge(expected, near).fault


def test_ranked_detections_still_need_their_scores():
    expected = detections(2).transpose(0, 2, 1)
    assert judge(expected, edited(expected, np.s_[..., 4:], 0), is_ranked=True).fault


def test_a_missing_output_fails():
    verdict = compare([Answers({"y": VALUES}, {})], Limits(0.99), {"y": Purpose()})
    assert verdict.fault == 'output "y" is missing'
