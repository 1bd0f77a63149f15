"""`manifest.json`. Consumers read it, so fields may be added but never changed."""

import time
from typing import Literal

from msgspec import Struct, structs

from trtd.base.text import timestamp
from trtd.config.profiles import Range
from trtd.recipes.passes import CORRECTED_IN
from trtd.recipes.recipe import Recipe

NAME = "manifest.json"
SCHEMA = 1
PARTITIONED = "partitioned"

Verified = Literal["header", "loaded", "outputs"]


class StoredFile(Struct, frozen=True):
    size: int
    sha256: str


class Binding(Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int, ...]  # -1 for a dynamic axis.
    is_shape_tensor: bool = False
    range: Range | None = None
    values: Range | None = None


class Piece(Struct, frozen=True):
    """One part of a partitioned model. Tensors keep their names from piece to piece."""

    files: tuple[str, ...]  # Its graph, then any external data.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    runs_on: Literal["engine", "onnxruntime"]
    why: str
    weight_bytes: int
    weight_share: float
    shapes: dict[str, Range] = {}  # As traced.
    values: dict[str, Range] = {}


class Repair(Struct, frozen=True):
    """One kind of change that was made to the graph before it was built."""

    name: str
    revision: int
    summary: str
    operators: tuple[str, ...]
    nodes: tuple[str, ...]  # The first few, as the model names them.
    count: int
    exact: bool
    cosine: float | None  # Of the graph with all its repairs, against the original.


class Memory(Struct, frozen=True):
    """In bytes, as the builder logged them. None where it logged none."""

    weights: int | None = None
    activations: int | None = None  # Of the profile that needs most.


class Latency(Struct, frozen=True):
    """The median time of one run at the opt shape, with the copies to and from the device."""

    milliseconds: float
    device: str

    def __str__(self) -> str:
        return f"{self.milliseconds:.{3 if self.milliseconds < 1 else 2}f} ms"


class PlanProfile(Struct, frozen=True):
    """One of the optimisation profiles of a combined plan."""

    name: str
    index: int
    shapes: dict[str, Range]
    values: dict[str, Range]
    activations: int | None = None
    latency: Latency | None = None


class BuiltWith(Struct, frozen=True):
    driver: str | None = None
    gpu: str | None = None


class Manifest(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    key: str
    kind: str
    main: str
    files: dict[str, StoredFile] = {}
    header: str = ""  # The first bytes of `main`, in hexadecimal.
    inputs: tuple[Binding, ...] = ()
    outputs: tuple[Binding, ...] = ()
    profiles: tuple[PlanProfile, ...] = ()  # If it has several. `inputs` describes the first.
    memory: Memory = Memory()
    latency: Latency | None = None  # Of the first profile.
    kernels: int | None = None  # Likewise. None if the plan does not list them.
    fused_attention: bool | None = None  # In every block. None if it has none, or lists no kernels.
    batchable: bool | None = None  # Every output's first axis is the batch. None if not settled.
    metadata: dict[str, str] = {}
    built_at: str
    build_seconds: float
    built_with: BuiltWith = BuiltWith()
    verified: Verified = "header"
    notes: tuple[str, ...] = ()
    do_not_share: str | None = None  # Why other hosts should not get this engine.
    pieces: tuple[Piece, ...] = ()  # In the order that they run.
    repairs: tuple[Repair, ...] = ()
    refused_operators: tuple[str, ...] = ()  # With the recipe, these decide the repaired graph.
    kept_fp32: tuple[str, ...] = ()  # The nodes that trtd added to `keep_fp32` by itself.
    kept_in_fallback: tuple[str, ...] = ()  # The layers that it chose not to quantise.
    rest_in_fp32: bool = False  # All that is not quantised, since the fallback precision failed.
    search_seconds: float | None = None  # If a search chose any of those.
    recipe: Recipe

    def inputs_for(self, profile: str) -> tuple[Binding, ...]:
        own = self.recipe.for_profile(profile)
        return tuple(
            structs.replace(each, range=own.shapes.get(each.name), values=own.values.get(each.name))
            if self.profiles
            else each
            for each in self.inputs
        )

    @property
    def has_outdated_repairs(self) -> bool:
        return any(
            repair.revision < CORRECTED_IN.get(name, 1)
            for repair in self.repairs
            for name in (repair.name, *repair.operators)
        )


def draft_of(recipe: Recipe, kind: str, main: str, began: float) -> Manifest:
    """`began` is on the monotonic clock."""
    return Manifest(
        key=recipe.key,
        recipe=recipe,
        kind=kind,
        main=main,
        built_at=timestamp(),
        build_seconds=round(time.monotonic() - began, 3),
    )
