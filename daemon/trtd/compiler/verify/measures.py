"""How far one output's answers are from the original's, by what the output is for.

Each measure gives a loss from 0, for the same answers, to 1. All grow with the square of a small
error, so that one limit suits them all. Needs only NumPy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from msgspec import Struct

from trtd.compiler.verify.cosine import FEWEST_VALUES, NOISE, Pair
from trtd.runtime.arrays import Array

Outputs = Mapping[str, Array]
Kind = Literal["values", "scores", "labels", "embedding"]

MANY_CLASSES = 10  # A narrower last layer is as likely a regression.
_CLEAR = np.log(2)  # A decision is clear if it is twice as likely as what replaces it.
_CHANGE_COST = 3  # Of a decision: a limit of 0.9 lets one clear decision in thirty change.
_LEAST_PROBABILITY = 1e-6  # fp16 has few digits below it, and no decision turns on it.
_CERTAIN = 0.7
_TIE = 0.1  # Of the spread of the scores: a label that scored this much less is simply wrong.
_AT_ONCE = 1 << 22  # Scores, while those of changed labels are looked up.
_CONSTANT = 1e-5  # Of a channel's size: it varies only by fp32's rounding.
_USUAL_SHARE, _OUTLIER = 0.8, 4  # Of the samples, and times their variance.
_MANY_CHANNELS = 16  # They are features of one kind. Fewer may each have a unit of their own.
_CHANNEL_FACTOR = 12  # One channel's loss may be this many times the limit.
_NEIGHBOUR_TIE = 2.0  # Of the spread of an item's similarities.
_FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS = 4, 2048


class Purpose(Struct, frozen=True, omit_defaults=True):
    """What an output is for."""

    kind: Kind = "values"
    axis: int = -1  # Of the classes, in scores or in what chose the labels.
    noun: str = "class"
    chosen_by: str = ""  # Of labels: the tensor of scores that they were chosen from.
    prefers_low: bool = False
    threshold: float | None = None  # Of labels that say which side of it a score is.
    table: tuple[int, ...] = ()  # Of labels that are not indices: the label of each index.
    may_be_scores: bool = False  # Of values, whose rows may each have an offset.
    may_be_boxes: bool = False
    has_neighbours: bool = True  # Of embeddings. Made-up inputs are all about equally far apart.
    is_ranked: bool = False  # Near ties decide its order.
    is_counted: bool = False  # Values decide its shape.
    is_random: bool = False


@dataclass
class Measure:
    """Of one output on some cases. Those of further cases are added to it."""

    wording: str  # A format, of the figures in `phrase`.
    # Of each case.
    losses: list[float] = field(default_factory=list)
    worst: list[float] = field(default_factory=list)  # The loss of its worst sample.
    changed: list[float] = field(default_factory=list)  # The share of its clear decisions.
    # For the phrase: how many answers there were, how many are the same, and a sum over them.
    count: int = 0
    same: int = 0
    total: float = 0.0
    if_none: str = ""  # The phrase for a count of 0.
    is_telling: bool = True  # The inputs drew answers that would show a fault.

    def add(self, other: "Measure") -> None:
        self.losses += other.losses
        self.worst += other.worst
        self.changed += other.changed
        self.count += other.count
        self.same += other.same
        self.total += other.total
        self.is_telling |= other.is_telling

    def record(self, losses: Array, changed: float = 0) -> None:
        """Of one case, with a row for each sample."""
        self.changed.append(float(changed))
        samples = losses.reshape(len(losses) if losses.ndim else 1, -1).mean(axis=1)
        self.losses.append(float(samples.mean()))
        self.worst.append(float(samples.max()))

    @property
    def loss(self) -> float:
        changed = _CHANGE_COST * np.mean(self.changed)
        return float(min(max(np.mean(self.losses), changed), 1))

    @property
    def phrase(self) -> str:
        if not self.count:
            return self.if_none
        mean = self.total / self.count
        return self.wording.format(same=self.same, count=self.count, mean=mean, root=mean**0.5)


def of_reals(pairs: Sequence[Pair], purpose: Purpose, least_variation: float) -> list[Measure]:
    """The first says the most of what the output is for."""
    if purpose.kind == "scores":
        return _of_scores(pairs, purpose, least_variation)
    if purpose.kind == "embedding" and pairs[0][0].ndim > 1:
        return _of_embeddings(pairs, purpose, least_variation)
    values = _of_values(pairs, least_variation)
    return [values, _of_differences(pairs, least_variation)] if purpose.may_be_scores else [values]


def _of_values(pairs: Sequence[Pair], least_variation: float) -> Measure:
    """The squared error over the variance of each channel, which a shared offset does not raise.

    Nothing says which axis holds the channels, so the worse of the second and the last counts.
    """
    found = [_by_channel(pairs, axis, least_variation) for axis in (1, -1)[: pairs[0][0].ndim - 1]]
    return max(found or [_by_channel(pairs, -1, least_variation)], key=lambda each: each.loss)


def _by_channel(pairs: Sequence[Pair], axis: int, least_variation: float) -> Measure:
    def rows(values: Array) -> Array:
        values = np.moveaxis(values, axis, -1) if values.ndim > 1 else values.reshape(1, -1)
        return values.reshape(len(values), -1, values.shape[-1])

    shaped = [(rows(expected), rows(actual)) for expected, actual in pairs]
    enough = sum(each[..., 0].size for each, _ in shaped) >= FEWEST_VALUES
    # An axis whose size changes holds no channels, and nor does a batch of single values.
    is_batch = pairs[0][0].ndim < 2 and shaped[0][0].size <= _MANY_CHANNELS
    if not enough or is_batch or len({each.shape[-1] for each, _ in shaped}) > 1:
        shaped = [(e.reshape(len(e), -1, 1), a.reshape(len(a), -1, 1)) for e, a in shaped]
    scales = _variances([expected for expected, _ in shaped], least_variation)
    measure = Measure("an error of {root:.2%} of its variation")
    errors = [_mean_squares(a - e) / scale for (e, a), scale in zip(shaped, scales, strict=True)]
    worst_channel = np.concatenate(errors).mean(axis=0).max() / _CHANNEL_FACTOR
    for each in errors:
        measure.record(each)
    measure.count, measure.total = len(errors), sum(measure.losses)
    measure.losses = [max(each, float(worst_channel)) for each in measure.losses]
    return measure


def _variances(cases: Sequence[Array], least_variation: float) -> list[Array]:
    """For each sample and channel of `[samples, values, channels]`, what its error is held against.

    A few huge samples must not hide the errors of the rest, nor be held to their scale.
    """
    centres = np.median(np.concatenate([x.mean(axis=1, dtype=np.float64) for x in cases]), axis=0)
    spreads = [_mean_squares(each - centres.astype(each.dtype)) for each in cases]
    every = np.concatenate(spreads)
    usual = np.minimum(every, np.quantile(every, _USUAL_SHARE, axis=0)).mean(axis=0)
    variances = np.minimum(every.mean(axis=0), np.where(usual > 0, _OUTLIER * usual, np.inf))
    sizes = centres**2 + variances
    is_constant = variances <= _CONSTANT**2 * sizes
    is_constant |= sum(each[..., 0].size for each in cases) < FEWEST_VALUES
    variances = np.where(is_constant, sizes, np.maximum(variances, least_variation**2 * sizes))
    # A channel that a ReLU mostly shuts holds the tips of values as large as any other's.
    is_shut = np.concatenate([(each == 0).mean(axis=1) for each in cases]).mean(axis=0) > 0.5
    typical = np.median(variances) / 4 * (len(centres) >= _MANY_CHANNELS)
    variances += np.where(is_shut, variances.mean(), typical) + NOISE**2
    return [np.maximum(variances, each / _OUTLIER) for each in spreads]


def _mean_squares(values: Array) -> Array:
    return np.asarray(np.einsum("ijk,ijk->ik", values, values, dtype=np.float64) / values.shape[1])


def _of_scores(pairs: Sequence[Pair], purpose: Purpose, least_variation: float) -> list[Measure]:
    """The distributions and their decisions, and the scores for whoever reads them as they are."""
    rows = [tuple(np.moveaxis(np.atleast_2d(x), purpose.axis, -1) for x in pair) for pair in pairs]
    if all(0 <= expected.min() <= expected.max() <= 1 for expected, _ in rows):
        if all(np.allclose(expected.sum(axis=-1), 1, atol=0.01) for expected, _ in rows):
            rows = [tuple(map(_log, pair)) for pair in rows]
        else:  # Each has a probability of its own.
            sides = [tuple(_log(np.stack([x, 1 - x], -1)) for x in pair) for pair in rows]
            return [_of_decisions(sides, "decision"), _of_values(pairs, least_variation)]
    if (classes := min(expected.shape[-1] for expected, _ in rows)) < 2:
        return [_of_values(pairs, least_variation)]
    found = [_of_decisions(rows, purpose.noun), _of_differences(rows, least_variation)]
    # A few scores may each be read alone, whatever they are called.
    return [*found, _of_values(pairs, least_variation)] if classes < MANY_CLASSES else found


def _log(probabilities: Array) -> Array:
    return np.asarray(np.log(np.maximum(probabilities, _LEAST_PROBABILITY)))


def _of_decisions(rows: Sequence[tuple[Array, ...]], noun: str) -> Measure:
    """The loss is 1 - exp(-KL). For a language model, exp(KL) is the rise in perplexity."""
    unit = "samples" if rows[0][0][0].size == rows[0][0].shape[-1] else "places"
    measure = Measure(
        f"the same {noun} for {{same}} of {{count}} {unit} (KL divergence {{mean:.2g}})",
        is_telling=False,
    )
    choices = set()
    for pair in rows:
        expected, actual = (x - x.max(axis=-1, keepdims=True) for x in pair)
        odds = np.exp(expected)
        total = odds.sum(axis=-1)
        divergence = np.einsum("...i,...i->...", odds, expected - actual) / total
        divergence = np.maximum(divergence + np.log(np.exp(actual).sum(axis=-1) / total), 0)
        regret = -np.take_along_axis(expected, actual.argmax(axis=-1)[..., None], -1)
        losses = -np.expm1(-divergence.reshape(len(divergence), -1).mean(axis=1))
        measure.record(losses, changed=np.mean(regret >= _CLEAR))
        measure.count += regret.size
        measure.same += int(np.count_nonzero(regret == 0))
        measure.total += float(divergence.sum())
        choices.update(np.unique(expected.argmax(axis=-1)).tolist())
        # One certain answer for every input would outlast nearly any error.
        measure.is_telling |= len(choices) > 1 or bool((1 / total < _CERTAIN).any())
    return measure


def _of_differences(rows: Sequence[tuple[Array, ...]], least_variation: float) -> Measure:
    """Logits of a small scale make every decision a near tie, so this has no scale."""
    spread = np.mean([e.var(axis=-1).mean() + (least_variation * e.mean()) ** 2 for e, _ in rows])
    measure = Measure("an error of {root:.2%} of the spread of its scores")
    for expected, actual in rows:
        measure.record((actual - expected).var(axis=-1) / (spread + NOISE**2))
    measure.count, measure.total = len(rows), sum(measure.losses)
    return measure


def of_labels(pairs: Sequence[Pair], purpose: Purpose, scores: Sequence[Array]) -> Measure:
    """A label may change as far as the original's `scores`, if there are any, were tied."""
    measure = Measure("the same label for {same} of {count} values")
    spread = np.sqrt(np.mean([_spread(each, purpose) for each in scores] or [1]))
    for index, (expected, actual) in enumerate(pairs):
        differs = np.atleast_1d(expected != actual)
        regret = _regret(expected, actual, scores[index], purpose) if scores else None
        if regret is not None:
            regret = np.where(differs, regret.reshape(differs.shape) / (spread or 1), 0)
            measure.record(np.minimum(regret, 1) ** 2, np.mean(np.minimum(regret / _TIE, 1) ** 2))
        else:
            share = _share_replaced(expected, actual) if purpose.is_ranked else differs.mean()
            measure.record(np.array(share))
            measure.worst[-1] *= differs.size > 1  # One label may have been a tie.
        measure.count += differs.size
        measure.same += int(np.count_nonzero(~differs))
    return measure


def _spread(scores: Array, purpose: Purpose) -> float:
    """Their variance, without what a mask has ruled out."""
    known = np.ma.masked_outside(scores, -1e9, 1e9)
    if purpose.threshold is not None:
        return float(np.ma.filled(((known - purpose.threshold) ** 2).mean(), 0))
    return float(np.ma.filled(known.var(axis=purpose.axis).mean(), 0))


def _regret(expected: Array, actual: Array, scores: Array, purpose: Purpose) -> Array | None:
    """How far the score of each label is from that of the label that the original gave."""
    if purpose.threshold is not None:
        return np.abs(scores - purpose.threshold) if scores.size == expected.size else None
    rows = np.moveaxis(-scores if purpose.prefers_low else scores, purpose.axis, -1)
    if expected.size % (rows.size // rows.shape[-1]):
        return None
    shape = list(scores.shape)
    shape[purpose.axis] = -1
    own, other = (np.moveaxis(x.reshape(shape), purpose.axis, -1) for x in (expected, actual))
    regret, changed = np.zeros(own.shape), np.nonzero(own != other)
    table = np.array(purpose.table or range(rows.shape[-1]))
    for start in range(0, len(changed[0]), step := max(_AT_ONCE // len(table), 1)):
        *row, rank = place = tuple(each[start : start + step] for each in changed)
        given = np.broadcast_to(rows[tuple(row)], (len(rank), len(table)))
        chosen = np.take_along_axis(np.sort(given), -1 - rank[:, None], axis=1)
        with np.errstate(invalid="ignore"):  # Two scores that are both infinite are tied.
            gaps = np.nan_to_num(np.abs(given - chosen))
        regret[place] = gaps.min(axis=1, where=table == other[place][:, None], initial=np.inf)
    return np.moveaxis(regret, -1, purpose.axis)


def _share_replaced(expected: Array, actual: Array) -> float:
    """Of a sample's labels, in whatever order."""
    replaced = 0
    for one, other in zip(np.atleast_2d(expected), np.atleast_2d(actual), strict=True):
        _, places = np.unique(np.concatenate([one.ravel(), other.ravel()]), return_inverse=True)
        surplus = np.bincount(places, np.repeat([1, -1], one.size))
        replaced += int(surplus[surplus > 0].sum())
    return replaced / expected.size


def _of_embeddings(
    pairs: Sequence[Pair], purpose: Purpose, least_variation: float
) -> list[Measure]:
    """Vectors of one model are compared with those of another, so each must stay in place too."""
    values = _of_values(pairs, least_variation)
    # A vector that moves at random keeps the cosine of 1 - loss / 2 with where it was.
    values.losses = [values.total / values.count / 2] * values.count  # No one channel is read.
    values.worst = [each / 2 for each in values.worst]
    if not purpose.has_neighbours:
        return [values]
    pooled = [[x.reshape(len(x), -1, x.shape[-1]).mean(axis=1) for x in pair] for pair in pairs]
    if (
        len({e.shape[-1] for e, _ in pooled}) > 1
        or sum(len(e) for e, _ in pooled) < _FEWEST_NEIGHBOURS
    ):
        return [values]
    sides = (np.concatenate(side)[:_MOST_NEIGHBOURS] for side in zip(*pooled, strict=True))
    expected, actual = map(_similarities, sides)
    regret = np.nanmax(expected, 1) - expected[np.arange(len(actual)), np.nanargmax(actual, 1)]
    tie = _NEIGHBOUR_TIE * np.nanstd(expected, axis=1) + least_variation**2 + NOISE
    neighbours = Measure(
        "the same nearest neighbour for {same} of {count} samples",
        losses=[float(np.mean(np.minimum(regret / tie, 1) ** 2))] * len(pairs),
        worst=[0] * len(pairs),
        changed=[0] * len(pairs),
        count=len(regret),
        same=int(np.count_nonzero(regret == 0)),
    )
    return [neighbours, values]


def _similarities(vectors: Array) -> Array:
    unit = vectors.astype(np.float64)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True) + np.finfo(np.float64).tiny
    found: Array = unit @ unit.T
    np.fill_diagonal(found, np.nan)
    return found
