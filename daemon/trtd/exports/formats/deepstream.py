"""DeepStream's nvinfer: a plain plan, a labels file, and a configuration that names both."""

import ast
import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trtd.exports.formats.base import (
    ADD_BELOW,
    ExportFile,
    Format,
    Loader,
    plan_beside,
    usual_shape,
    versioned_name,
)
from trtd.models.image_steps import from_ultralytics
from trtd.recipes.recipe import Recipe
from trtd.store.manifest import Manifest

MOST_CLASSES = 100_000
_LARGEST_BATCH = 1024  # nvinfer's own limit.
_PLAN_SUFFIXES = (".engine", ".plan", ".trt")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class _Task(NamedTuple):
    properties: dict[str, object]
    to_add: tuple[str, ...]


_LETTERBOX = {"maintain-aspect-ratio": 1, "symmetric-padding": 1}
_STRETCH = {"maintain-aspect-ratio": 0, "symmetric-padding": 0}
_BOX = 4
_SELECTED = _BOX + 2  # A box, its score and its class.
_RAW: dict[str, object] = {"network-type": 100, "output-tensor-meta": 1}
_LIBRARY = "  custom-lib-path=/path/to/libparser.so"
_READ_TENSORS = (
    "nvinfer has no parser for this task, so it attaches the raw outputs as tensor metadata.",
    "You must add a probe that reads them, or another network-type and its parser.",
)
_TASKS = {
    "detect": _Task(
        {"network-type": 0, **_LETTERBOX},
        (
            "You must add a box parser for this model's outputs:",
            _LIBRARY,
            "  parse-bbox-func-name=YourFunction",
            "and cluster-mode=2 for NMS, or cluster-mode=4 if the model needs none.",
        ),
    ),
    "segment": _Task(
        {"network-type": 3, "output-instance-mask": 1, "cluster-mode": 4, **_LETTERBOX},
        (
            "You must add a box and mask parser for this model's outputs, which also does any NMS:",
            _LIBRARY,
            "  parse-bbox-instance-mask-func-name=YourFunction",
        ),
    ),
    "classify": _Task(
        {"network-type": 1},
        ("It needs no parser. Add classifier-threshold, and process-mode=2 to classify objects.",),
    ),
    "pose": _Task({**_RAW, **_LETTERBOX}, _READ_TENSORS),
    "obb": _Task({**_RAW, **_LETTERBOX}, _READ_TENSORS),
}
_UNKNOWN = _Task(
    _RAW,
    (
        "The model does not give its task, so nvinfer attaches the raw outputs as tensor metadata.",
        "You must add its preprocessing: net-scale-factor, offsets and model-color-format.",
        "For a detector, also add network-type=0, num-detected-classes and a box parser:",
        _LIBRARY,
        "  parse-bbox-func-name=YourFunction",
    ),
)


class DeepStream(Format):
    consumer = "DeepStream"
    suffix = ".txt"

    def files(self, main: str, manifest: Manifest) -> list[ExportFile]:
        return _beside(plan_beside(main, manifest), main, manifest)

    def files_at(
        self, output: Path, stem: str, manifest: Manifest
    ) -> tuple[Path, list[ExportFile]]:
        if output.suffix.lower() == self.suffix:
            return super().files_at(output, stem, manifest)
        if output.suffix.lower() in _PLAN_SUFFIXES:
            plan = ExportFile(output.name, has_plan=True)
            return output.parent, _beside(plan, output.stem + self.suffix, manifest)
        return output, self.files(stem + self.suffix, manifest)

    def loader(self, recipe: Recipe) -> Loader:
        return Loader(plugins="link them into the library in custom-lib-path, or use LD_PRELOAD")

    def warnings(self, manifest: Manifest) -> Iterator[str]:
        yield from super().warnings(manifest)
        if not _image(manifest):
            yield "its first input is not a batch of images, which is what nvinfer feeds it."
        if any(output.dtype in ("float16", "bfloat16") for output in manifest.outputs):
            yield (
                "it has 16-bit outputs, which nvinfer's parsers and most others read as fp32. "
                "Remove io_precision or cast them in the model, unless your parser checks the type."
            )
        if _is_stretched(manifest) is None:
            yield (
                "its outputs could be those of YOLO or of RT-DETR, and its images are letterboxed. "
                "For RT-DETR, add maintain-aspect-ratio=0, or export it with a newer Ultralytics."
            )
        if not (names := _names(manifest)):
            yield "its metadata has no class names, so its labels file is empty."
        elif any(name and name != label for name, label in zip(names, _labels(names), strict=True)):
            yield 'a labels file cannot hold ";" or line breaks, so its names were changed.'


def _beside(plan: ExportFile, main: str, manifest: Manifest) -> list[ExportFile]:
    # A classifier has one line for each output, and a detector one for each class.
    separator = ";" if manifest.metadata.get("task") == "classify" else "\n"
    text = separator.join(_labels(_names(manifest))).encode()
    name = versioned_name(main, hashlib.sha256(text).hexdigest(), ".labels")
    labels = ExportFile(name, text and text + b"\n")
    lines = "\n".join(_configuration(plan.name, labels.name, manifest))
    head = b"%b\n%b\n" % (lines.encode(errors="surrogateescape"), ADD_BELOW)
    return [plan, labels, ExportFile(main, head, is_extensible=True)]


def _names(manifest: Manifest) -> tuple[str, ...]:
    return class_names(manifest.metadata.get("names", ""))


def _labels(names: tuple[str, ...]) -> list[str]:
    """nvinfer splits a line at ";", and skips an empty one, which would shift every later class."""
    cleaned = (_CONTROLS.sub(" ", name).replace(";", ",") for name in names)
    return [name if name.strip() else str(index) for index, name in enumerate(cleaned)]


def _configuration(plan: str, labels: str, manifest: Manifest) -> Iterator[str]:
    """None of the model's own text is in it."""
    task = _TASKS.get(manifest.metadata.get("task", ""), _UNKNOWN)
    properties = {"model-engine-file": _escaped(plan), "labelfile-path": labels, "gie-unique-id": 1}
    properties |= _image(manifest) | task.properties
    if _is_stretched(manifest):
        properties |= _STRETCH
    if task is not _UNKNOWN:
        properties["net-scale-factor"] = 1 / 255  # Only Ultralytics writes these tasks.
    if (names := _names(manifest)) and properties["network-type"] != 1:
        properties["num-detected-classes"] = len(names)
    yield "# Written by trtd, for nvinfer's config-file-path. Paths start at this file's folder."
    yield from (f"# {line}" for line in task.to_add)
    yield "[property]"
    yield from (f"{key}={value}" for key, value in properties.items())


def _is_stretched(manifest: Manifest) -> bool | None:
    """Whether a detector expects its images to fill the input. None if nothing tells."""
    metadata = manifest.metadata
    # Which size makes no difference here.
    if (steps := from_ultralytics(metadata | {"imgsz": "1"})) and steps.geometry.stretch:
        return True
    # Earlier versions of Ultralytics do not name the head, so its one output must tell. RT-DETR
    # has a row for each query, of a box and every class's score. YOLO has columns of those.
    if metadata.get("task") != "detect" or "head" in metadata or len(manifest.outputs) != 1:
        return False
    shape, width = manifest.outputs[0].shape, _BOX + len(_names(manifest))
    if len(shape) != 3 or shape[1] == width or shape[2] != width:
        return False
    if width != _SELECTED:
        return True
    # With two classes, a YOLO that selects its own boxes has rows of the same width.
    selects = metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")
    return False if selects else None


def _image(manifest: Manifest) -> dict[str, object]:
    """Within the plan's profile, or nvinfer would try to build another engine."""
    if not manifest.inputs or len(shape := usual_shape(manifest.inputs[0])) != 4:
        return {}
    batch, channels, height, width = shape
    order = {}
    if channels not in (1, 3) and width in (1, 3):
        height, width, channels = shape[1:]
        order = {"network-input-order": 1}
    return {
        "batch-size": min(batch, _LARGEST_BATCH),
        "infer-dims": f"{channels};{height};{width}",
        "model-color-format": 2 if channels == 1 else 0,
        **order,
    }


def _escaped(value: str) -> str:
    """As a value in one of GLib's key files."""
    escapes = {"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
    return re.sub("^ ", r"\\s", value.translate(str.maketrans(escapes)))


@functools.lru_cache(maxsize=16)  # Every rescan asks again.
def class_names(text: str) -> tuple[str, ...]:
    """By index, from a literal dict or list, in Python or JSON. Empty if it is anything else."""
    try:
        names = ast.literal_eval(text.strip())
        if isinstance(names, list | tuple):
            names = dict(enumerate(names))
        by_index = {int(index): _joined(str(name)) for index, name in names.items()}
    except (ValueError, SyntaxError, TypeError, AttributeError, OverflowError):
        return ()
    except (MemoryError, RecursionError):  # The parser's limits on nesting.
        return ()
    if not by_index or min(by_index) < 0 or max(by_index) >= MOST_CLASSES:
        return ()
    return tuple(by_index.get(index, "") for index in range(max(by_index) + 1))


def _joined(name: str) -> str:
    """JSON escapes an emoji as two surrogates, which Python's literals leave apart."""
    return name.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
