"""Whether a detector still finds its confident boxes, and no others. Needs only NumPy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtd.compiler.verify.cosine import Pair
from trtd.compiler.verify.measures import Measure, Outputs, Purpose
from trtd.runtime.arrays import Array

_CONFIDENT = 0.3
# A list that is cut at a threshold may gain or lose a box that only just passes it.
_HIGHEST_CUT, _NEAR_THE_CUT = 0.55, 0.05
# A box that is off by this much is lost. Unseen photographs lose twice what calibration images do.
_LOST_OVERLAP, _LOST_SCORE = 0.2, 0.35
_FADED, _USUAL_CUT = 0.7, 0.25  # A score that falls to this share, and under this, loses its box.
_MOST_BOXES = 1000
_FEWEST_TELLING = 20
_LEAST_SIDE = 8  # Coordinates in pixels reach this, and scores beside them do not.


class _Found(NamedTuple):
    """In one image."""

    boxes: Array
    scores: Array
    labels: Array

    def best(self) -> "_Found":
        order = np.argsort(-self.scores)[:_MOST_BOXES]
        return _Found(*(each[order] for each in self))


class Detector(NamedTuple):
    """Where the outputs hold the boxes, their scores and their labels, and in what form."""

    boxes: str
    is_transposed: bool = False  # The boxes lie along the last axis.
    score_columns: int = 0  # That follow the coordinates, in the same output.
    has_label_column: bool = False
    scores: str = ""
    labels: str = ""
    are_corners: bool = False  # Or else a centre and a size.
    are_logits: bool = False
    background: int | None = None  # The class that means no object.

    @property
    def outputs(self) -> list[str]:
        return list(filter(None, (self.boxes, self.scores, self.labels)))

    def read(self, outputs: Outputs) -> list[_Found]:
        rows = _rows(outputs[self.boxes], self.is_transposed)
        if not rows.size:
            return [_Found(np.zeros((0, 4)), np.zeros(0), np.zeros(0))] * len(rows)
        scores = np.ones((*rows.shape[:2], 1))
        if self.score_columns:
            scores = rows[..., 4 : 4 + self.score_columns]
        elif self.scores:
            scores = self._probabilities(outputs[self.scores].reshape(*rows.shape[:2], -1))
        labels = rows[..., 5] if self.has_label_column else scores.argmax(axis=-1)
        if self.labels:
            labels = outputs[self.labels].reshape(rows.shape[:2])
        found = zip(self.corners(outputs[self.boxes]), scores.max(axis=-1), labels, strict=True)
        return [_Found(*each).best() for each in found]

    def corners(self, values: Array) -> Array:
        boxes = _rows(values, self.is_transposed)[..., :4]
        if self.are_corners:
            return boxes
        return np.concatenate([boxes[..., :2] + s * boxes[..., 2:] for s in (-0.5, 0.5)], -1)

    def columns(self, pairs: Mapping[int, Pair]) -> dict[int, Pair]:
        """As channels, of an output that holds the scores too, and maybe points or masks.

        Only the confident rows count, if there are any, and without their scores. Those of absent
        classes are tiny, and vary by little but noise.
        """
        tables = {n: [_rows(x, self.is_transposed) for x in pair] for n, pair in pairs.items()}
        scores = np.s_[4 : 4 + self.score_columns]
        sure = {n: x[..., scores].max(-1, initial=0) >= _CONFIDENT for n, (x, _) in tables.items()}
        confident = {
            n: [np.delete(each[sure[n]], scores, -1)[None] for each in pair]
            for n, pair in tables.items()
            if sure[n].any()
        }
        return {n: (x[:, None], y[:, None]) for n, (x, y) in (confident or tables).items()}

    def _probabilities(self, scores: Array) -> Array:
        scores = scores.astype(np.float64)
        if self.are_logits and self.background is None:
            return np.asarray(0.5 + 0.5 * np.tanh(scores / 2))
        if self.are_logits:
            scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
            scores /= scores.sum(axis=-1, keepdims=True)
        return scores if self.background is None else np.delete(scores, self.background, axis=-1)


def find_detector(cases: Sequence[Outputs], purposes: Mapping[str, Purpose]) -> Detector | None:
    """The graph says which outputs may be boxes, and the original's values say in what form."""
    for name in (name for name, purpose in purposes.items() if purpose.may_be_boxes):
        filled = [case for case in cases if case[name].size] or cases
        if not 2 <= (first := filled[0][name]).ndim <= 3:
            continue
        for is_transposed in (False, True)[: first.ndim - 1]:
            rows = [_rows(case[name], is_transposed) for case in filled]
            if len({each.shape[-1] for each in rows}) == 1 and rows[0].shape[-1] >= 4:
                table = np.concatenate([each.reshape(-1, each.shape[-1]) for each in rows])
                if detector := _with_boxes(Detector(name, is_transposed), table):
                    return detector if detector.score_columns else _with_scores(detector, filled)
    return None


def _rows(values: Array, is_transposed: bool) -> Array:
    """`[images, boxes, columns]`."""
    values = (values if values.ndim == 3 else values[None]).astype(np.float32, copy=False)
    return values.swapaxes(1, 2) if is_transposed else values


def _with_boxes(detector: Detector, table: Array) -> Detector | None:
    are_corners = bool((table[:, 2:4] >= table[:, :2]).all())
    if not are_corners and not (table[:, 2:4] >= 0).all():
        return None  # Offsets from anchors, which have no overlap.
    detector = detector._replace(are_corners=are_corners)
    if table.shape[1] == 4:
        return detector
    is_score = np.asarray(((table[:, 4:] >= 0) & (table[:, 4:] <= 1)).all(axis=0))
    if not is_score[0] or (table.any() and table[:, :4].max() < _LEAST_SIDE):
        return None
    if len(is_score) > 1 and (table[:, 5] == np.rint(table[:, 5])).all():
        return detector._replace(score_columns=1, has_label_column=True)
    return detector._replace(score_columns=int(np.cumprod(is_score).sum()))


def _with_scores(detector: Detector, cases: Sequence[Outputs]) -> Detector:
    """The other outputs that have a row for each box."""
    boxes = cases[0][detector.boxes]
    rows = (len(boxes), boxes.shape[2]) if detector.is_transposed else boxes.shape[:-1]
    for name, values in reversed(list(cases[0].items())):
        if name == detector.boxes or values.shape[: len(rows)] != rows:
            continue
        is_single = values.size == np.prod(rows)
        if values.dtype.kind in "iu" and is_single:
            detector = detector._replace(labels=name)
        elif values.dtype.kind == "f" and values.ndim <= len(rows) + 1 and values.size:
            classes = 1 if is_single else values.shape[-1]
            table = np.concatenate([case[name].reshape(-1, classes) for case in cases])
            if table.shape[1] == 1 and table.max() > 1 and (table == np.rint(table)).all():
                detector = detector._replace(labels=name)
                continue
            winners = np.bincount(table.argmax(axis=1), minlength=classes)
            ends = (end for end in (classes - 1, 0) if winners[end] > len(table) / 2)
            detector = detector._replace(
                scores=name,
                are_logits=bool(table.min() < 0 or table.max() > 1),
                # Where each class has a score of its own, no class wins an empty place.
                background=next(ends, None) if _share_one(table) else None,
            )
    return detector


def _share_one(table: Array) -> bool:
    """Whether the classes of a row share one probability, as after a Softmax."""
    if table.shape[1] < 2:
        return False
    return bool(np.allclose(table.sum(axis=1), 1, atol=0.01) or np.median(table.max(axis=1)) > 1)


def of_boxes(
    detector: Detector, expected: Sequence[Outputs], actual: Sequence[Outputs], is_cut: bool
) -> Measure:
    """Each confident box of either side is paired with the one most like it on the other."""
    measure = Measure("{same} of {count} confident boxes kept, with a mean IoU of {mean:.3f}")
    measure.if_none = "no confident box"
    for one, other in zip(expected, actual, strict=True):
        losses = []
        for own, given in zip(detector.read(one), detector.read(other), strict=True):
            lost, overlaps = _matched(own, given, is_cut)
            both = np.concatenate([lost, _matched(given, own, is_cut)[0]])
            losses.append(both.mean() if both.size else 0)
            measure.count += len(lost)
            measure.same += int(np.count_nonzero(lost < 1))
            measure.total += float(overlaps.sum())
        measure.record(np.array(losses or [0]))
    # An image with nothing in it must not make up for one whose boxes are lost.
    if (share := np.mean([loss > 0 for loss in measure.losses])) > 0:
        measure.losses = [float(loss / share) for loss in measure.losses]
    measure.is_telling = measure.count >= _FEWEST_TELLING
    return measure


def of_every_box(detector: Detector, pairs: Iterable[Pair]) -> Measure:
    """For images with too few confident boxes. The median, since a few others move at a touch."""
    measure = Measure("a median IoU of {mean:.3f} over all its boxes")
    for pair in pairs:
        with np.errstate(invalid="ignore"):  # Two boxes with no area.
            overlaps = np.nan_to_num(_overlaps(*map(detector.corners, pair)), nan=1)
        medians = np.median(overlaps, axis=1)
        measure.record(np.minimum((1 - medians) / _LOST_OVERLAP, 1) ** 2)
        measure.count += len(medians)
        measure.total += float(medians.sum())
    return measure


def of_faded(detector: Detector, pairs: Iterable[Pair]) -> Measure:
    """Of an output with a row for each anchor. A neighbour's box would hide that scores fall."""
    measure = Measure("{same} of {count} confident scores kept")
    columns = np.s_[..., 4 : 4 + detector.score_columns]
    for pair in pairs:
        own, other = (_rows(each, detector.is_transposed)[columns].max(axis=-1) for each in pair)
        faded = (other < np.minimum(own * _FADED, _USUAL_CUT))[own >= _CONFIDENT]
        measure.record(np.zeros(1))
        measure.count += faded.size
        measure.same += int(np.count_nonzero(~faded))
    measure.changed = [1 - measure.same / measure.count if measure.count else 0] * len(
        measure.worst
    )
    return measure


def _matched(own: _Found, other: _Found, is_cut: bool) -> tuple[Array, Array]:
    """The loss and the IoU of each of the confident boxes in `own`."""
    sides = own.boxes[:, 2:] - own.boxes[:, :2]
    boxes, scores, labels = (x[(own.scores >= _CONFIDENT) & (sides > 0).all(axis=1)] for x in own)
    losses, overlaps = np.ones(len(boxes)), np.zeros(len(boxes))
    if len(boxes) and len(other.boxes):
        every = _overlaps(boxes[:, None], other.boxes)
        costs = ((1 - every) / _LOST_OVERLAP) ** 2
        costs += ((scores[:, None] - other.scores) / _LOST_SCORE) ** 2
        # A score of a half or less may have been tied with another class's.
        costs += (labels[:, None] != other.labels) * np.clip(4 * scores[:, None] - 2, 0, 1)
        nearest = np.arange(len(boxes)), costs.argmin(axis=1)
        losses, overlaps = np.minimum(costs[nearest], 1), every[nearest]
    cut = own.scores[own.scores > 0].min(initial=1) + _NEAR_THE_CUT
    counts = ~(is_cut & (losses == 1) & (scores < min(cut, _HIGHEST_CUT)))
    return losses[counts], overlaps[counts]


def _overlaps(one: Array, other: Array) -> Array:
    def area(low: Array, high: Array) -> Array:
        return np.asarray(np.maximum(high - low, 0).prod(axis=-1, dtype=np.float64))

    low, high = np.maximum(one[..., :2], other[..., :2]), np.minimum(one[..., 2:], other[..., 2:])
    both = area(one[..., :2], one[..., 2:]) + area(other[..., :2], other[..., 2:])
    return np.asarray(area(low, high) / (both - area(low, high)))
