"""Ultralytics' `.engine`: the length of some JSON in four bytes, the JSON, then the plan."""

import json
from collections.abc import Iterator

from trtd.exports.formats.base import ExportFile, Format, usual_shape
from trtd.store.manifest import Binding, Manifest

_INPUT = "images"
_STRIDE = 32  # Unless rect=False, Ultralytics may make an image's shorter side as small as this.


class Ultralytics(Format):
    consumer = "Ultralytics"
    suffix = ".engine"
    goes_by_suffix = True

    def files(self, main: str, manifest: Manifest) -> list[ExportFile]:
        header = json.dumps(manifest.metadata | _as_built(manifest)).encode()
        return [ExportFile(main, len(header).to_bytes(4, "little") + header, has_plan=True)]

    def warnings(self, manifest: Manifest) -> Iterator[str]:
        yield from super().warnings(manifest)
        if not (images := _images(manifest)):
            yield f'Ultralytics cannot run it: it wants one 4-D input, called "{_INPUT}".'
        elif images.range and images.range.min != images.range.max:
            rect = ", rect=False" * (_has_one_size(images) or max(images.range.min[2:]) > _STRIDE)
            yield (
                "Ultralytics ignores the imgsz of a dynamic engine, so call it with "
                f"imgsz={images.range.opt[2:]}{rect}."
            )
        if lacking := [key for key in ("task", "names") if not manifest.metadata.get(key)]:
            yield (
                f"its metadata has no {' or '.join(lacking)}, so Ultralytics will guess. "
                "Export the model with Ultralytics, and keep its metadata."
            )


def _images(manifest: Manifest) -> Binding | None:
    is_usual = [(each.name, len(each.shape)) for each in manifest.inputs] == [(_INPUT, 4)]
    return manifest.inputs[0] if is_usual else None


def _has_one_size(images: Binding) -> bool:
    return not images.range or images.range.min[2:] == images.range.max[2:]


def _has_one_batch(images: Binding) -> bool:
    return not images.range or images.range.min[0] == images.range.max[0]


def _as_built(manifest: Manifest) -> dict[str, str]:
    """A profile may have fixed a dynamic export at other sizes than its metadata gives."""
    if not (images := _images(manifest)):
        return {}
    shape, fixed = usual_shape(images), {}
    if _has_one_size(images):
        fixed["imgsz"] = str(list(shape[2:]))
    if _has_one_batch(images):
        fixed["batch"] = str(shape[0])
    return {key: value for key, value in fixed.items() if key in manifest.metadata}
