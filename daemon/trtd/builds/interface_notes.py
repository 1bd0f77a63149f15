"""Says how an engine's inputs and outputs differ from its model's. Pure."""

from collections.abc import Collection, Iterator, Sequence

from trtd.base.errors import quoted
from trtd.builds.spec import BuildSpec
from trtd.models.info import ModelInfo, Tensor
from trtd.store.manifest import Binding, Manifest

# TensorRT's parser puts this before the name of an input that is also an output.
_RENAMED = "__"


def interface_notes(spec: BuildSpec, manifest: Manifest) -> tuple[str, ...]:
    """Worked out from the manifest, so that an entry of any release gets them."""
    if not manifest.recipe.has_model_of(spec.recipe):
        return ()
    info, fixed = spec.model.info, manifest.recipe.fixed_inputs
    unread = fixed.constants.keys() - fixed.read.keys()
    gone = [*fixed.mode, *(tensor.name for tensor in info.inputs if tensor.name in unread)]
    kept = [tensor for tensor in info.inputs if tensor.name not in gone]
    mode = f"it is the engine for {' and '.join(fixed.describe())}, so it has no input"
    return (
        *([f"{mode} {quoted(gone, 4)}"] if gone else ()),
        *_differences("input", kept, manifest.inputs, fixed.constants),
        *_differences("output", info.outputs, manifest.outputs, ()),
        *_lost_axes(info, manifest),
        *(
            f'input "{each.name}" is not a shape tensor, so the plan takes any values of it'
            for each in manifest.inputs
            if manifest.kind == "plan" and each.name in manifest.recipe.values and not each.values
        ),
    )


def _differences(
    kind: str, declared: Sequence[Tensor], built: Sequence[Binding], fixed: Collection[str]
) -> Iterator[str]:
    left = {binding.name: binding for binding in built}
    for tensor in {tensor.name: tensor for tensor in declared}.values():
        subject = f'{kind} "{tensor.name}"'
        binding = left.pop(tensor.name, None) or left.pop(_RENAMED + tensor.name, None)
        if not binding:
            cause = ", since `fixed` gives its value" if tensor.name in fixed else ""
            yield f"the engine has no {subject}{cause}"
            continue
        if binding.name != tensor.name:
            yield f'{subject} is also an output, so the engine calls the input "{binding.name}"'
        if tensor.dtype != binding.dtype and _is_named(tensor.dtype):
            yield f"{subject} is {binding.dtype} in the engine, and {tensor.dtype} in the model"
        if _contradicts(tensor, binding):
            yield (
                f"{subject} has shape {_shape(binding.shape)} in the engine, "
                f"and {_shape(tensor.shape or ())} in the model"
            )
    for name in left:
        yield f'the engine has an {kind} "{name}" that the model lacks'


def _lost_axes(info: ModelInfo, manifest: Manifest) -> Iterator[str]:
    """A Reshape to [1, -1] runs at any batch, and puts all the samples in one row."""
    ranges = manifest.recipe.shapes
    varying = {
        axis
        for tensor in info.inputs
        if (span := ranges.get(tensor.name))
        for axis, least, most in zip(tensor.shape or (), span.min, span.max, strict=False)
        if axis and least != most
    }
    # A branch of a merged graph gives empty tensors for the outputs that it does not make.
    built = {each.name: each.shape for each in manifest.outputs if 0 not in each.shape}
    for tensor in info.outputs:
        for axis, size in zip(tensor.shape or (), built.get(tensor.name, ()), strict=False):
            if axis in varying and size >= 0:
                yield (
                    f'output "{tensor.name}" is declared with axis "{axis}", and the graph always '
                    f"gives {size} there. If that is a traced batch, set dynamic_batch = true"
                )


def _is_named(dtype: str) -> bool:
    return dtype != "undefined" and not dtype.startswith("type ")


def _contradicts(tensor: Tensor, binding: Binding) -> bool:
    """A size that only one side knows is no difference, unless it lets an input vary."""
    if tensor.shape is None:
        return False
    if len(tensor.shape) != len(binding.shape):
        return True
    return any(
        isinstance(declared, int) and declared != size and (size >= 0 or binding.range)
        for declared, size in zip(tensor.shape, binding.shape, strict=True)
    )


def _shape(axes: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if axis in (None, -1) else str(axis) for axis in axes)}]"
