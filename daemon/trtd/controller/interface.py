"""How a new engine's inputs, outputs and ranges differ from those that consumers use. Pure."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from trtd.base.errors import quoted
from trtd.models.info import ModelInfo, Tensor
from trtd.recipes.recipe import Recipe
from trtd.shapes.axes import DynamicAxis
from trtd.store.manifest import Binding, Manifest


def changes(old: Manifest, new: Manifest, ignored: Collection[str] = ()) -> tuple[str, ...]:
    """The order counts, since many consumers bind tensors by position. Ranges do not."""
    before, after = ([b for b in side.inputs if b.name not in ignored] for side in (old, new))
    return (
        *_differences("input", before, after),
        *_differences("output", old.outputs, new.outputs),
    )


def declared_changes(old: Manifest, inputs: Iterable[Tensor]) -> tuple[str, ...]:
    """For a new version that has no engine. A builder may narrow types, so they do not count."""
    dtypes = {binding.name: binding.dtype for binding in old.inputs}
    free = (tensor for tensor in inputs if tensor.name not in old.recipe.settings.fixed)
    return tuple(_differences("input", old.inputs, _declared(free, dtypes)))


def graph_changes(old: ModelInfo, new: ModelInfo) -> tuple[str, ...]:
    """For two versions of which neither has an engine."""
    return (
        *_differences("input", _declared(old.inputs, {}), _declared(new.inputs, {})),
        *_differences("output", _declared(old.outputs, {}), _declared(new.outputs, {})),
    )


def narrowed(old: Recipe, new: Recipe, axes: Iterable[DynamicAxis]) -> tuple[str, ...]:
    """Of these axes, those on which `new` refuses a size that `old` takes. Each name once."""
    found: dict[object, str] = {}
    for axis in axes:
        before, after = old.shapes.get(axis.input), new.shapes.get(axis.input)
        if not before or not after or len(before.min) != len(after.min):
            continue  # That is a change of the input itself.
        was, now = before.spans()[axis.position], after.spans()[axis.position]
        if now.min > was.min or now.max < was.max:
            said = f"{axis} now takes {_sizes(now.min, now.max)}, not {_sizes(was.min, was.max)}"
            found.setdefault(axis.name or axis, said)
    return tuple(found.values())


def _declared(tensors: Iterable[Tensor], dtypes: Mapping[str, str]) -> list[Binding]:
    return [
        Binding(
            tensor.name,
            dtypes.get(tensor.name, tensor.dtype),
            tuple(axis if isinstance(axis, int) else -1 for axis in tensor.shape or ()),
        )
        for tensor in tensors
    ]


def _differences(kind: str, old: Sequence[Binding], new: Sequence[Binding]) -> Iterator[str]:
    before, after = ({binding.name: binding for binding in side} for side in (old, new))
    gone = [binding for binding in old if binding.name not in after]
    added = [binding for binding in new if binding.name not in before]
    pairs = [(binding, after[binding.name]) for binding in old if binding.name in after]
    order_was, order = [was.name for was, _ in pairs], [name for name in after if name in before]
    if order != order_was:
        yield f"its {kind}s are now in the order {quoted(order)}, not {quoted(order_was)}"
    if len(gone) == len(added) == 1:  # With more, nothing says which became which.
        yield f'{kind} "{gone[0].name}" is now called "{added[0].name}"'
        pairs.append((gone.pop(), added.pop()))
    yield from (f'{kind} "{binding.name}" is gone' for binding in gone)
    yield from (f'{kind} "{binding.name}" is new' for binding in added)
    for was, now in pairs:
        if was.dtype != now.dtype:
            yield f'{kind} "{now.name}" is now {now.dtype}, not {was.dtype}'
        if was.shape != now.shape:
            yield f'{kind} "{now.name}" now has shape {_shape(now)}, not {_shape(was)}'


def _shape(binding: Binding) -> str:
    return f"[{', '.join('?' if size < 0 else str(size) for size in binding.shape)}]"


def _sizes(least: int, most: int) -> str:
    return f"only {least}" if least == most else f"{least} to {most}"
