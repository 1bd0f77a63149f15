"""What the daemon and a worker say to each other, as JSON files in the job folder.

Standard output cannot carry it: native code and container banners write there too. Paths are
relative to the job folder unless they name something of the operator's.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

REQUEST = "request.json"
PROGRESS = "progress.json"
RESULT = "result.json"
COPYING = "copying"  # Exists until the files that the request names are whole and checked.
PARSING = "parsing"  # Exists while the parser runs, whose crash is the graph's fault.

OUT = "out"
SAMPLES = "samples"
TIMINGS_IN = "timings.in"
TIMINGS_MORE = "timings.more"
TIMINGS_OUT = "timings.out"
RUNTIME_CACHE = "runtime.cache"

# What a TensorRT-RTX recipe may have in place of a list of compute capabilities.
DEFAULT_CAPABILITIES, CURRENT_CAPABILITY = "default", "current"

BATCH_AXIS = "batch"  # The name of a batch that the export had fixed.

UNSUPPORTED = "TensorRT does not support the operator"
SEE_LOGS = "See `trtd logs` for the rest."  # The cure in a refusal, where none is known.

# What may cure a failure: a repair of the graph, `verify.data`, or `verify.min_cosine`.
Cure = Literal["repair", "samples", "min_cosine"]

# Of a target's interpreter. Those of trtd's own are in `compiler/steps.py`.
Task = Literal[
    "read_library",
    "read_gpus",
    "parse",
    "try_parser",
    "build",
    "merge_timings",
    "run_session",
    "run_engine",
]


class Range(TypedDict):
    min: list[int]
    opt: list[int]
    max: list[int]


class ProfileRanges(TypedDict):
    name: str
    shapes: dict[str, Range]
    values: dict[str, Range]


class Recipe(TypedDict):
    """The recipe with its defaults spelt out. A worker has no other source of settings."""

    backend: str
    library: str
    shapes: dict[str, Range]
    values: dict[str, Range]
    profiles: list[ProfileRanges]
    settings: dict[str, Any]
    converters: dict[str, str]
    host: dict[str, Any]
    partition: dict[str, Any] | None


class Plugin(TypedDict):
    path: str
    sha256: str


class LibraryRequest(TypedDict):
    backends: list[str]  # The first one installed is read.


class GpuMemory(TypedDict):
    workspace: int | None  # A limit for a recipe that has none, since others hold the rest.
    most: int  # What the GPU could give if it were idle.


class SessionRequest(TypedDict):
    engines: str
    model: str


class BuildRequest(TypedDict):
    recipe: Recipe
    model: str
    gpu_memory: GpuMemory | None
    plugins: list[Plugin]


class RunRequest(TypedDict):
    recipe: Recipe
    library: str  # As the daemon last read it; a compatible plan's recipe may name an older one.
    engine: str
    plugins: list[Plugin]
    run: Literal["nothing", "bounds", "samples"]
    runtime_cache: str | None  # To begin with, if the file is there.


class AxisRequest(TypedDict):
    input: str
    position: int
    name: str | None
    span: list[int] | None  # Its min, opt and max, if they are written.
    sum: str | None  # What the profile says that it is the sum of.


class Encoder(TypedDict):
    model: str
    axes: list[AxisRequest]


class ShapesRequest(TypedDict):
    model: str
    axes: list[AxisRequest]  # Every dynamic one.
    values: dict[str, Range]
    fixed: dict[str, Any]
    facts: dict[str, dict[str, int]]  # By file, then by dotted key.
    data: str | None
    encoder: Encoder | None
    served: dict[str, list[int]]  # The max of each input in the engine that is in service.


class ChosenAxis(TypedDict):
    name: str
    places: list[tuple[str, int]]  # Each an input and a position.
    span: list[int]
    reason: str  # Empty if the range is written.


class _Dependence(TypedDict, total=False):
    weights_read: list[str] | None  # The only float initializers whose values count, if known.


class ShapesResult(_Dependence):
    axes: list[ChosenAxis]  # With an error, a range that does run.
    notes: list[str]
    error: str | None  # Why the written range is false.
    switches: list[str]  # Inputs that choose a branch, and that `fixed` could name.


class Fault(TypedDict):
    node: str
    operator: str
    why: str


class Repair(TypedDict):
    name: str
    summary: str
    operators: list[str]
    nodes: list[str]
    count: int
    exact: bool


class Piece(TypedDict):
    """One graph of a chain. A tensor has the same name in every piece, and in the model.

    An output of the model that is also one of its inputs comes from no piece.
    """

    file: str
    inputs: list[str]
    outputs: list[str]
    engine: bool
    why: str
    weight_bytes: int
    shapes: dict[str, Range]  # For each dynamic input of an engine piece.
    values: dict[str, Range]  # For each of its shape tensors.


class ParseRequest(TypedDict):
    recipe: Recipe
    models: list[str]
    plugins: list[Plugin]


class MergeRequest(TypedDict):
    library: str
    hardware_compatibility: str


class Binding(TypedDict):
    name: str
    dtype: str
    shape: list[int]  # -1 for a dynamic axis.
    is_shape_tensor: bool


class BuildResult(TypedDict):
    inputs: list[Binding]
    outputs: list[Binding]
    starved: bool  # Tactics were skipped for lack of memory.
    timings_refused: bool
    weights: int | None  # In bytes, as logged.
    activations: list[int]  # Likewise, for each profile.
    kernels: int | None  # Of the first profile. None if the plan does not list them.
    fused_attention: bool | None  # Likewise, and None if it has no attention.
    batchable: bool | None  # None if the builder cannot tell.
    false_range: str | None  # Why the engine will fail at some shape of its profile.


class MergeResult(TypedDict):
    refused: list[str]  # Which of the two timing caches the library would not take.


class RunResult(TypedDict):
    verified: Literal["loaded", "outputs"]
    notes: list[str]
    milliseconds: list[float]  # At each profile's opt shape, if the bounds were run.
    had_cache: bool  # The runtime cache that it was given was good for this GPU and driver.


class ProgressReport(TypedDict):
    phase: str
    fraction: float | None


class GraphRefusal(TypedDict):
    cause: str
    hint: str  # What to try if no repair helps, and nothing better is known.
    faults: list[Fault]


class Result(TypedDict):
    outcome: Literal["done", "refused", "graph_refused", "unavailable"]
    value: Any  # The task's answer, a `GraphRefusal`, a message with its cure, or a message.


def profiles_of(recipe: Recipe) -> list[ProfileRanges]:
    """In the order of their indexes."""
    alone = ProfileRanges(name="", shapes=recipe["shapes"], values=recipe["values"])
    return recipe.get("profiles") or [alone]


def index_in_use(recipe: Recipe) -> int:
    """Of the profile whose ranges are the recipe's own."""
    ranges = [(each["shapes"], each["values"]) for each in profiles_of(recipe)]
    return ranges.index((recipe["shapes"], recipe["values"]))
