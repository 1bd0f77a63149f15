"""Each kind of output is judged by what it is for, where a cosine sees nothing."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.precision.graphs import normal, text_model
from trtd.base.accuracy import Limits
from trtd.compiler.graph.normalisation import normalise
from trtd.compiler.verify import comparison
from trtd.compiler.verify.comparison import Answers, compare
from trtd.compiler.verify.measures import Purpose
from trtd.compiler.verify.purposes import purposes_of

SCORES, BOXES = Purpose("scores"), Purpose(may_be_boxes=True)


def judge(expected, actual, purpose=None, scores=None):
    """Each sample is a case of its own."""
    known = ({} if scores is None else {"s": scores[n : n + 1]} for n in range(len(expected)))
    cases = (
        Answers({"y": one[None]}, {"y": other[None]}, each)
        for one, other, each in zip(expected, actual, known, strict=True)
    )
    return compare(cases, Limits(0.9, 0.9), {"y": purpose or Purpose()}, least_variation=0)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.mark.parametrize("form", [lambda x: x - 74 + 20 * normal(len(x), 1), softmax])
def test_scores_are_judged_by_their_distribution(form):
    logits, noise = 3 * normal(200, 50), normal(200, 50, seed=1)
    near, far = (judge(form(logits), form(logits + size * noise), SCORES) for size in (0.05, 0.7))
    assert near.fault is None
    assert 190 < int(near.summary.removeprefix("the same class for ")[:3]) < 200
    assert "has agreement" in far.fault
    assert far.cosine > 0.9


def test_agreement_is_one_over_the_rise_in_perplexity():
    one, other = np.log([[0.5, 0.3, 0.2]] * 4, dtype="f"), np.log([[0.6, 0.2, 0.2]] * 4, dtype="f")
    wide = [np.pad(each, ((0, 0), (0, 20)), constant_values=-30) for each in (one, other)]
    divergence = 0.5 * np.log(0.5 / 0.6) + 0.3 * np.log(0.3 / 0.2)
    assert judge(*wide, SCORES).agreement == pytest.approx(np.exp(-divergence), abs=1e-5)


def test_one_ruined_sample_fails_though_the_mean_is_good(monkeypatch):
    monkeypatch.setattr(comparison, "_GROUP_BYTES", 20_000)
    logits = 5 * normal(200, 50)
    actual = logits.copy()
    actual[101] = actual[101, ::-1]
    found = judge(logits, actual, SCORES)
    assert "because of case 102: the same class for 199 of 200 samples" in found.fault
    assert found.worst_cases[0] == 101


@pytest.mark.parametrize(
    "table", [(), tuple(range(1000, 500, -1)), tuple(n // 2 for n in range(500))]
)
def test_a_label_may_change_only_in_a_near_tie(table):
    scores = normal(40, 500)
    first, second = np.argsort(-scores, axis=1)[:, :2].T[..., None]
    purpose = Purpose("labels", chosen_by="s", table=table)
    labels = [np.array(table)[each] if table else each for each in (first, second)]
    assert "the same label for 0 of 40" in judge(*labels, purpose, scores).fault
    np.put_along_axis(scores, second, scores.max(axis=1, keepdims=True) - 1e-3, axis=1)
    assert judge(*labels, purpose, scores).fault is None
    assert judge(labels[0], labels[0] + 5000, purpose, scores).fault


def test_a_flag_may_change_only_near_its_threshold():
    scores, purpose = normal(8, 100), Purpose("labels", chosen_by="s", threshold=0.0)
    assert judge(scores > 0, scores > 0.03, purpose, scores).fault is None
    assert judge(scores > 0, scores > 0.3, purpose, scores).fault


def test_values_are_judged_by_how_much_they_vary():
    places = np.float32([40.75, -73.97] + 0.04 * normal(32, 2))
    assert judge(places, places + 1e-3).fault is None
    found = judge(places, np.float32(np.float16(places)))
    assert (found.cosine > 0.999999, "of its variation" in found.fault) == (True, True)


def test_one_huge_sample_hides_no_error_and_is_held_to_its_own_scale():
    values = normal(50, 4)
    values[7] *= 1e4
    assert judge(values, values * 1.001).fault is None
    assert judge(values, values + 0.8 * normal(50, 4, seed=1)).fault


def test_embeddings_must_keep_their_neighbours():
    vectors, purpose = (
        np.repeat(normal(20, 64), 2, 0) + normal(40, 64, seed=1) / 5,
        Purpose("embedding"),
    )
    found = judge(vectors, vectors + normal(40, 64, seed=2) / 5, purpose)
    assert (found.fault, found.summary) == (None, "the same nearest neighbour for 40 of 40 samples")
    assert judge(30 + vectors, 30 + np.roll(vectors, 1, 0), purpose).fault


def detections(count=30):
    """Centres and sizes, and logits whose last class is no object. The first ten are confident."""
    boxes = np.random.default_rng(0).uniform(
        (0.1, 0.1, 0.02, 0.02), (0.9, 0.9, 0.04, 0.04), (4, count, 4)
    )
    logits = normal(4, count, 6) / 4
    logits[:, 10:, -1] = logits[:, :10, 2] = 8
    return np.float32(boxes), logits


def corners(boxes):
    return 640 * np.concatenate([boxes[..., :2] + s * boxes[..., 2:] for s in (-0.5, 0.5)], -1)


def listed(boxes, logits):
    scores = softmax(logits)[..., :-1]
    rows = [corners(boxes), scores.max(-1, keepdims=True), scores.argmax(-1, keepdims=True)]
    return {"y": np.float32(np.concatenate(rows, -1))}


LAYOUTS = {
    "apart": lambda boxes, logits: {"y": boxes, "logits": logits},
    "joined": lambda boxes, logits: {
        "y": np.concatenate([640 * boxes, softmax(logits)[..., :-1]], -1).swapaxes(1, 2)
    },
    "listed": listed,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_confident_boxes_must_overlap(layout):
    boxes, logits = detections()

    def moved(rows, by):
        other = boxes.copy()
        other[:, rows, :2] += by
        sides = [LAYOUTS[layout](each, logits) for each in (boxes, other)]
        purposes = {"y": Purpose(may_be_boxes=True, is_ranked=layout == "listed"), "logits": SCORES}
        return compare([Answers(*sides)], Limits(0.9, 0.9), {n: purposes[n] for n in sides[0]})

    assert moved(np.s_[10:], 0.01).fault is None
    assert "40 of 40 confident boxes kept, with a mean IoU of 0.98" in moved(np.s_[:], 1e-4).summary
    found = moved(np.s_[:10], 0.01)
    assert (found.cosine > 0.999, "with a mean IoU of 0.2" in found.fault) == (True, True)


def test_a_box_that_stays_in_place_must_keep_its_score():
    expected = listed(*detections(10))
    weaker = {"y": expected["y"] * np.float32([1, 1, 1, 1, 0.8, 1])}
    purposes = {"y": Purpose(may_be_boxes=True, is_ranked=True)}
    assert "has agreement" in compare([Answers(expected, weaker)], Limits(0, 0.9), purposes).fault


def test_an_anchor_may_not_fade_behind_a_neighbour_with_the_same_box():
    expected = np.tile(np.float32([100, 100, 20, 20, 0.4]), (1, 30, 1)).swapaxes(1, 2)
    actual = expected.copy()
    actual[0, 4, :6] = 0.2
    found = compare([Answers({"y": expected}, {"y": actual})], Limits(0, 0.9), {"y": BOXES})
    assert "24 of 30 confident scores kept" in found.fault


def test_a_list_of_detections_may_change_its_order_but_not_its_labels_or_length():
    expected = listed(*detections(10))
    purposes = {"y": Purpose(may_be_boxes=True, is_ranked=True, is_counted=True)}

    def fault(actual):
        return compare([Answers(expected, {"y": actual})], Limits(0.9, 0.9), purposes).fault

    assert fault(expected["y"][:, ::-1]) is None
    assert "20 of 40 confident boxes kept" in fault(expected["y"][:, :5])
    assert "0 of 40 confident boxes kept" in fault(expected["y"] + np.float32([0, 0, 0, 0, 0, 1]))


@pytest.mark.parametrize(
    ("output", "body", "wanted"),
    [
        ("float[b, 40] y", "y = Softmax<axis = 1>(h)", Purpose("scores", 1)),
        ("float[b, 40] logits", "logits = Identity(h)", SCORES),
        ("float[b, 40] y", "y = Identity(h)", Purpose(may_be_scores=True)),
        ("float[b, 3] y", "y = MatMul(h, three)", SCORES),
        ("float[b, 2] y", "y = MatMul(h, two)", Purpose()),
        ("float[b, 40] y", "y = LpNormalization(h)", Purpose("embedding")),
        ("float[b, 10, 4] y", "y = Reshape(h, tall)", BOXES),
        (
            "int64[b, 1] y",
            "p = Softmax(h) y = ArgMax<axis = 1>(p)",
            Purpose("labels", 1, chosen_by="h"),
        ),
        ("int64[b, 2] y", "v, y = TopK(h, k)", Purpose("labels", chosen_by="h", is_ranked=True)),
        (
            "float[b, 1] y",
            "h3 = MatMul(h, three) i = ArgMin<axis = 1>(h3) j = Mod(i, k) y = Gather(ids, j)",
            Purpose("labels", 1, chosen_by="h3", prefers_low=True, table=(2051, 301, 2051)),
        ),
        ("bool[b, 40] y", "y = Greater(h, half)", Purpose("labels", chosen_by="h", threshold=0.5)),
        ("uint8[b, 40] y", "y = Cast<to = 2>(h)", Purpose()),
    ],
)
def test_the_graph_and_the_number_of_labels_tell_what_an_output_is_for(output, body, wanted):
    weights = {"w": normal(8, 40), "three": normal(40, 3), "two": normal(40, 2)}
    weights |= {"tall": np.array([-1, 10, 4]), "k": np.array([2]), "half": np.array(0.5, "f")}
    weights["ids"] = np.float32([2051, 301])
    text = f"g (float[b, 8] x) => ({output}) {{ h = MatMul(x, w) {body} }}"
    normalise(model := ir.from_proto(text_model(text, **weights)), ())
    assert list(purposes_of(model.graph, classes=[3]).values()) == [wanted]


@pytest.mark.parametrize("shape", [(1, 300, 6), (1, 0, 6), (0, 5, 6)])
def test_a_list_with_no_detection_is_not_taken_for_a_comparison(shape):
    nothing = {"y": np.zeros(shape, np.float32)}
    purposes = {"y": Purpose(may_be_boxes=True, is_ranked=True, is_counted=True)}
    found = compare([Answers(nothing, nothing)], Limits(0.9, 0.9), purposes)
    assert (found.fault, found.uncompared) == (None, ("y",))


def test_with_no_confident_box_most_boxes_must_still_overlap():
    boxes, logits = (each[:, 10:] for each in detections())

    def fault(rows):
        other = boxes.copy()
        other[:, rows, :2] += 0.01
        sides = ({"y": each, "logits": logits} for each in (boxes, other))
        return compare([Answers(*sides)], Limits(0.99, 0.998), {"y": BOXES, "logits": SCORES}).fault

    assert fault(np.s_[:3]) is None
    assert "a median IoU of 0.2" in fault(np.s_[:])
