"""What every form of samples provides."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from trtd.runtime.arrays import Array
from trtd.runtime.protocol import Range

Case = dict[str, Array]  # a value for each input: what one run of the model takes
Shapes = dict[str, tuple[int, ...]]  # by input


class Fitting(NamedTuple):
    """What cases should be like, as far as the form of the samples leaves a choice."""

    batches: Mapping[str, int]
    ranges: Mapping[str, Range]


class Source(Protocol):
    def __len__(self) -> int: ...

    def cases(self, fitting: Fitting) -> Iterator[Case]: ...

    def shapes(self) -> Iterator[Shapes]:
        """Of the inputs that the samples themselves decide. Equal ones may be left out."""
