"""Whether Triton could serve a plan with a configuration, by its TensorRT backend's rules."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from trtd.config.text_format import Message, messages, numbers, text, texts
from trtd.exports.triton import pbtxt, profiles
from trtd.store.manifest import Binding, Manifest, PlanProfile

# Where a configuration may name a tensor that it does not list as an input or an output.
_OTHER_TENSORS = ("batch_input", "batch_output", "sequence_batching")


class Interface(Struct, frozen=True):
    """All of a plan that its configuration must agree with."""

    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    profiles: tuple[PlanProfile, ...]

    @classmethod
    def of(cls, manifest: Manifest) -> "Interface":
        return cls(manifest.inputs, manifest.outputs, manifest.profiles)


def misfit(config: Message, name: str, plan: Interface) -> str | None:
    """A field that is left out fits, since Triton fills it in from the plan."""
    try:
        return next(_misfits(config, name, plan), None)
    except ValueError as error:
        return str(error)


def _misfits(config: Message, name: str, plan: Interface) -> Iterator[str]:
    fixed = {"name": name, "platform": pbtxt.PLATFORM, "backend": "tensorrt"}
    for field, needed in (fixed | {"default_model_filename": pbtxt.PLAN}).items():
        if (given := text(config, field)) not in ("", needed):
            yield f'its {field} is "{given}", and must be "{needed}"'

    groups, count = messages(config, "instance_group"), len(plan.profiles) or 1
    used = {index for group in groups for index in numbers(group, "profile")} or {0}
    if absent := [index for index in used if not 0 <= index < count]:
        yield f"it names the profile {min(absent)}, and the plan's last is {count - 1}"
    inputs = profiles.spanning(plan.inputs, [p for p in plan.profiles if p.index in used])

    batch = max(numbers(config, "max_batch_size"), default=0)
    elsewhere = {each for field in _OTHER_TENSORS for each in _all_texts(config, field)}
    for role, bindings in (("input", inputs), ("output", plan.outputs)):
        listed = {text(each, "name"): each for each in messages(config, role)}
        by_name = {binding.name: binding for binding in bindings}
        for tensor, given_as in listed.items():
            if tensor not in by_name:
                yield f'it has the {role} "{tensor}", and the plan has none'
            elif why := _tensor_misfit(given_as, by_name[tensor], batch):
                yield f'its {role} "{tensor}" {why}'
        if listed and (lacking := by_name.keys() - listed.keys() - elsewhere):
            yield f'it lacks the plan\'s {role} "{min(lacking)}"'

    ragged = {text(each, "name") for each in messages(config, "input") if _is_ragged(each)}
    batched = [b for b in inputs if not b.is_shape_tensor and b.name not in ragged | elsewhere]
    if batch > (most := min(map(_largest_batch, batched), default=batch)):
        yield f"its max_batch_size is {batch}, and the plan takes at most {most}"
    # Triton fills in a max_batch_size, unless the dims that are given leave it no axis.
    ranks = {(b.name, len(b.shape)) for b in batched}
    stated = {
        (text(each, "name"), len(numbers(each, "dims"))) for each in messages(config, "input")
    }
    for batcher in messages(config, "dynamic_batching") if batch or ranks & stated else ():
        if batch < (preferred := max(numbers(batcher, "preferred_batch_size"), default=0)):
            yield f"its preferred_batch_size of {preferred} is above its max_batch_size, {batch}"


def _tensor_misfit(given: Message, binding: Binding, batch: int) -> str | None:
    dtype, needed = text(given, "data_type"), pbtxt.TYPES.get(binding.dtype)
    if needed and dtype.startswith("TYPE_") and dtype not in (needed, "TYPE_INVALID"):
        return f"is {dtype}, and the plan's is {needed}"
    if binding.is_shape_tensor or _is_ragged(given) or not (dims := numbers(given, "dims")):
        return None
    for reshape in messages(given, "reshape"):
        dims = numbers(reshape, "shape")
    # With no max_batch_size, Triton takes a missing first axis to mean that it should batch.
    has_batch = batch > 0 or (binding.shape[:1] == (-1,) and len(dims) < len(binding.shape))
    full = [-1] * has_batch + dims
    if _allows(binding, full):
        return None
    return f"has the shape {full}, and the plan's is {binding.range or list(binding.shape)}"


def _allows(binding: Binding, dims: Sequence[int]) -> bool:
    if len(dims) != len(binding.shape):
        return False
    if binding.range:
        spans = zip(dims, binding.range.spans(), strict=True)
        return all(size == -1 or span.min <= size <= span.max for size, span in spans)
    return all(-1 in pair or pair[0] == pair[1] for pair in zip(dims, binding.shape, strict=True))


def _largest_batch(binding: Binding) -> int:
    return next(iter(binding.range.max if binding.range else binding.shape), 0)


def _is_ragged(tensor: Message) -> bool:
    return text(tensor, "allow_ragged_batch") in ("true", "True", "t", "1")


def _all_texts(message: Message, field: str) -> Iterator[str]:
    yield from texts(message, field)
    for inner in messages(message, field):
        for name in inner:
            yield from _all_texts(inner, name)
