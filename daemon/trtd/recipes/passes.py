"""The graph passes, in the order that they run, which is before a precision's.

The code of each, and of each precision, is `compiler/passes/NAME.py`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from trtd.base.precisions import PRECISIONS
from trtd.config.profiles import Range
from trtd.models.info import ModelInfo
from trtd.recipes.recipe import Recipe
from trtd.recipes.settings import Settings

# A precision's pass is not in `Recipe.passes`. Stored keys have its revision under this converter.
_PRECISION_PASS = "trtd"

# Of all in `compiler/repair/`. It is in no key, since only a refusal shows that a model needs it.
# Raising it retries the builds that failed.
REPAIR_REVISION = 2
# The kinds of repair, and the operators, that were wrong before a revision. Their engines are
# built again.
CORRECTED_IN = dict.fromkeys(
    (
        "batch",
        "masks",
        "GroupQueryAttention",
        "MultiHeadAttention",
        "Resize",
        "RoiAlign",
        "ScatterElements",
        "ScatterND",
    ),
    2,
)
# Of `compiler/graph/float64.py`. It is in the keys of the models that have float64.
FLOAT64_REVISION = 1


class Pass(NamedTuple):
    name: str
    revision: int  # Raise it when the graphs that it writes mean something else.
    applies: Callable[[ModelInfo, Settings], object]
    libraries: tuple[str, ...] = ("onnx", "onnx_ir")  # Their versions are in the key.


PASSES = (
    Pass("axis_names", 1, lambda info, _: any(each.placeholders for each in info.inputs)),
    Pass("fixed", 1, lambda _, settings: settings.fixed, ("onnx", "onnx_ir", "onnxscript")),
    Pass("integer_inputs", 1, lambda _, settings: settings.integer_inputs),
)
# onnx-ir only holds the graph for a precision, so its version is not in those keys.
_PRECISION_LIBRARIES, _CALIBRATION_LIBRARIES = ("onnx",), ("onnx", "onnxruntime")
LIBRARIES = {*_CALIBRATION_LIBRARIES, *(name for each in PASSES for name in each.libraries)}


def choose(
    info: ModelInfo, shapes: Mapping[str, Range], settings: Settings, versions: Mapping[str, str]
) -> tuple[tuple[tuple[str, int], ...], dict[str, str]]:
    """A recipe's `passes` and `converters`."""
    chosen = [each for each in PASSES if each.applies(info, settings)]
    if _placeholders_are_equal(info, shapes):
        chosen = [each for each in chosen if each.name != "axis_names"]
    libraries = [name for each in chosen for name in each.libraries]
    converters = {}
    if settings.precision != "fp32" or settings.io_precision or settings.fallback_precision:
        converters[_PRECISION_PASS] = str(_precision_revision(settings))
        is_quantised = PRECISIONS[settings.precision].is_quantised
        libraries += _CALIBRATION_LIBRARIES if is_quantised else _PRECISION_LIBRARIES
    converters |= {name: versions.get(name, "") for name in libraries}
    return tuple((each.name, each.revision) for each in chosen), converters


def _precision_revision(settings: Settings) -> int:
    """For a graph that came quantised, that of its fallback, whose code rewrites it."""
    is_as_it_came = settings.precision == "fp32"
    precision = (is_as_it_came and settings.fallback_precision) or settings.precision
    return PRECISIONS[precision].revision


def _placeholders_are_equal(info: ModelInfo, shapes: Mapping[str, Range]) -> bool:
    """Then it does no harm that TensorRT ties them, and the model needs no pass in its key."""
    places = [(shapes[each.name], axis) for each in info.inputs for axis in each.placeholders]
    spans = {(given.min[axis], given.max[axis], given.opt[axis]) for given, axis in places}
    if len(places) < 2 or len(spans) > 1:
        return len(places) < 2
    least, most, _ = spans.pop()
    return least == most or not any(axis for _, axis in places)


def revisions_in(recipe: Recipe) -> dict[str, int]:
    """Every pass that a recipe runs, in order."""
    last = recipe.converters.get(_PRECISION_PASS)
    return dict(recipe.passes) | ({recipe.settings.precision: int(last)} if last else {})


def mismatch(recipe: Recipe, versions: Mapping[str, str]) -> str | None:
    """Why this host's passes would not give the graph that another host's recipe names."""
    wanted = [(name, versions.get(name), v) for name, v in recipe.converters.items()]
    wanted = [each for each in wanted if each[0] != _PRECISION_PASS]
    own = {each.name: each.revision for each in PASSES}
    own[recipe.settings.precision] = _precision_revision(recipe.settings)
    for name, revision in revisions_in(recipe).items():
        wanted.append((f"trtd's {name} pass", str(own.get(name)), str(revision)))
    return next(
        (f"{name} {here}, not {asked}" for name, here, asked in wanted if here != asked), None
    )
