"""What was seen when the model ran."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from onnx import TypeProto

Corner = Literal["min", "opt", "max"]
CORNERS: tuple[Corner, ...] = ("min", "opt", "max")


@dataclass(frozen=True)
class Run:
    given: Hashable  # all that a profile bounds: the inputs' shapes, and shape tensors' values
    types: dict[str, TypeProto]  # with the shape that each tensor had


@dataclass(frozen=True, order=True)
class Sizes:
    """One axis, in every run."""

    samples: tuple[int, ...]
    corners: tuple[int, ...]

    @property
    def runs(self) -> tuple[int, ...]:
        return self.samples + self.corners

    @property
    def varies(self) -> bool:
        return len(set(self.runs)) > 1

    def at(self, corner: Corner) -> int:
        return self.corners[CORNERS.index(corner)]


@dataclass(frozen=True)
class Traces:
    samples: list[Run]  # on the user's data, or else on seeded inputs at the profile's opt
    corners: list[Run]  # at its min, opt and max

    def sizes(self, name: str) -> list[Sizes] | None:
        """One for each axis of the tensor, or None if its rank changed."""
        shapes = [run.types[name].tensor_type.shape.dim for run in (*self.samples, *self.corners)]
        if len(set(map(len, shapes))) > 1:
            return None
        axes = (tuple(dim.dim_value for dim in axis) for axis in zip(*shapes, strict=True))
        return [Sizes(axis[: len(self.samples)], axis[len(self.samples) :]) for axis in axes]

    def follows_shapes(self, axis: Sizes) -> bool:
        """Whether inputs of the same shapes always gave it the same size."""
        given = [run.given for run in (*self.samples, *self.corners)]
        return len(set(zip(given, axis.runs, strict=True))) == len(set(given))
