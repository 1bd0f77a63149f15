"""What the accuracy gate asks of a graph or an engine, and what it found."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from trtd.base.precisions import PRECISIONS, Precision
from trtd.base.text import plural

DEFAULT_MAX_SAMPLES = 10_000
_GENERATED_SHARE = 0.6  # Of the loss that a quantised graph may have. Real inputs may lose more.


class Limits(NamedTuple):
    """What outputs must reach, against the original's."""

    cosine: float
    agreement: float | None = None  # None asks as much of it as `cosine` does of one channel.


class Criteria(Struct, frozen=True):
    precision: Precision  # Decides the default limits.
    min_cosine: float | None = None
    min_agreement: float | None = None
    max_samples: int = DEFAULT_MAX_SAMPLES
    classes: tuple[int, ...] = ()  # The numbers of labels and of tokens in the model's files.
    is_fitted: bool = False  # The weights were rounded to suit all but the first of the samples.

    def limits(self, are_generated: bool) -> Limits:
        usual = PRECISIONS[self.precision]
        agreement = usual.min_agreement
        if self.accepts_anything:
            agreement = 0
        elif are_generated and usual.is_quantised:
            agreement = round(1 - _GENERATED_SHARE * (1 - agreement), 6)
        return Limits(
            usual.min_cosine if self.min_cosine is None else self.min_cosine,
            agreement if self.min_agreement is None else self.min_agreement,
        )

    @property
    def accepts_anything(self) -> bool:
        """Even a conversion that cannot be compared."""
        return self.min_agreement == 0 or (self.min_agreement is None and self.min_cosine == -1)


class Accuracy(Struct, frozen=True):
    """`--json` prints these, so fields may be added but never changed."""

    inputs: Literal["samples", "generated"]
    count: int
    cosine: float | None  # The lowest of any output. Labels have none.
    agreement: float
    summary: str

    def __str__(self) -> str:
        noun = "sample" if self.inputs == "samples" else "generated input"
        count = plural(self.count, noun)
        return f"{self.summary}; agreement {self.agreement:.4f} on {count}"


def lowest(found: Iterable[Accuracy | None]) -> Accuracy | None:
    """Of the checks of one engine. Those on the user's samples say the most."""
    known = list(filter(None, found))
    if not (known := [each for each in known if each.inputs == "samples"] or known):
        return None
    return structs.replace(
        min(known, key=lambda each: each.agreement),
        count=max(each.count for each in known),
        cosine=min((each.cosine for each in known if each.cosine is not None), default=None),
    )
