"""Writes `config.pbtxt` from a manifest, and tells ours from one that a user wrote or edited."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence

from trtd.base.errors import TrtdError
from trtd.config import text_format
from trtd.config.text_format import Message, Value, messages, text
from trtd.store.manifest import Binding

PLAN = "model.plan"
PLATFORM = "tensorrt_plan"
_MATCHED_BY = {"input": "name", "output": "name", "parameters": "key"}
# All that Triton's TensorRT backend takes.
TYPES = {
    "bool": "TYPE_BOOL",
    "uint8": "TYPE_UINT8",
    "int8": "TYPE_INT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "float32": "TYPE_FP32",
}
_OWN_MEMORY = (
    '  key: "execution_context_allocation_strategy"',
    '  value { string_value: "ON_PROFILE_CHANGE" }',
)


def render(
    name: str,
    inputs: Sequence[Binding],
    outputs: Sequence[Binding],
    *,
    may_batch: bool = True,
    gpus: Sequence[int] = (),
    profiles: int = 0,
) -> bytes:
    most = max_batch_size(inputs, outputs) if may_batch else 0
    lines = [f"name: {_quoted(name)}", f'platform: "{PLATFORM}"', f"max_batch_size: {most}"]
    for role, bindings in (("input", inputs), ("output", outputs)):
        for binding in bindings:
            fields = _fields(role, binding, batched=most > 0)
            lines += [f"{role} {{", *(f"  {field}" for field in fields), "}"]
    # Without these, Triton loads the plan on every GPU, and uses only profile 0.
    group = [f"  gpus: {list(gpus)}"] if gpus else []
    if profiles:
        group.append(f"  profile: {json.dumps([str(index) for index in range(profiles)])}")
    if group:
        lines += ["instance_group {", "  kind: KIND_GPU", *group, "}"]
    if profiles:  # Or each profile's context gets the memory of the largest profile.
        lines += ["parameters {", *_OWN_MEMORY, "}"]
    return _of_lines(lines)


def parsed(content: bytes) -> Message:
    """Raises ValueError."""
    return text_format.parse(content.decode(errors="replace"))


def extended(generated: bytes, extra: Message) -> bytes:
    return _of_lines(text_format.lines(merged(parsed(generated), extra))) if extra else generated


def serving_only(generated: bytes, version: int) -> bytes:
    policy = text_format.parse(f"version_policy {{ specific {{ versions: {version} }} }}")
    return extended(generated, policy)


def named_versions(config: Message) -> list[int]:
    """Those of a `specific` version policy."""
    policies = text_format.messages(config, "version_policy")
    lists = (each for policy in policies for each in text_format.messages(policy, "specific"))
    return [number for each in lists for number in text_format.numbers(each, "versions")]


def is_generated(content: bytes) -> bool:
    return content == _signed(content.partition(b"\n\n")[2])


def max_batch_size(inputs: Sequence[Binding], outputs: Sequence[Binding]) -> int:
    """0 unless every tensor's first axis, going by its shape alone, could be the batch."""
    # With batching, Triton overwrites a shape tensor's first value, whatever that stands for.
    if any(b.shape[:1] != (-1,) or b.is_shape_tensor for b in (*inputs, *outputs)):
        return 0
    bounds = {(b.range.min[0], b.range.max[0]) if b.range else (0, 0) for b in inputs}
    if len(bounds) != 1:
        return 0
    least, most = bounds.pop()
    return most if least <= 1 else 0  # A request may well come alone.


def _fields(role: str, binding: Binding, batched: bool) -> Iterator[str]:
    dims = _dims(binding)[batched:]
    if role == "output":  # Triton refuses a 0 in `dims`, and lets -1 stand for any size.
        dims = [size or -1 for size in dims]
    if fault := _fault(binding, dims, batched):
        raise TrtdError(
            f'{role} "{binding.name}" {fault}, which Triton cannot serve. '
            "Change that in the model, or put a config.pbtxt of your own in the repository."
        )
    yield f"name: {_quoted(binding.name)}"
    yield f"data_type: {TYPES[binding.dtype]}"
    yield f"dims: {dims or [1]}"
    if not dims:  # Triton wants at least one axis besides the batch.
        yield "reshape { shape: [] }"
    if binding.is_shape_tensor:
        yield "is_shape_tensor: true"


def _fault(binding: Binding, dims: list[int], batched: bool) -> str | None:
    if binding.dtype not in TYPES:
        return f"is {binding.dtype}"
    if not dims and not batched:
        return "is a scalar"
    return "has an empty axis" if 0 in dims else None


def _dims(binding: Binding) -> list[int]:
    """An axis that the profile fixes is given as fixed."""
    if not binding.range:
        return list(binding.shape)
    pairs = zip(binding.shape, binding.range.spans(), strict=True)
    return [span.max if 0 < span.min == span.max else axis for axis, span in pairs]


def _quoted(text: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(plain)}"'


def _of_lines(lines: Iterable[str]) -> bytes:
    return _signed("".join(f"{line}\n" for line in lines).encode())


def _signed(body: bytes) -> bytes:
    """The file vouches for itself, so no crash or lost record can confuse whose it is."""
    heading = "# Written by trtd. Once you edit this file, trtd leaves it alone."
    return f"{heading}\n# {hashlib.sha256(body).hexdigest()}\n\n".encode() + body


def merged(base: Message, extra: Message) -> Message:
    """A field replaces the one of its name, but for tensors, parameters and instance groups."""
    result = base | extra
    for field, key in _MATCHED_BY.items():
        by_key: dict[str, Message] = {}
        for each in (*messages(base, field), *messages(extra, field)):
            by_key[text(each, key)] = by_key.get(text(each, key), {}) | each
        if by_key:
            result[field] = [*by_key.values()]
    # Every group needs the plan's GPUs and profiles.
    inherited = next(iter(messages(base, "instance_group")), {})
    groups: list[Value] = [inherited | each for each in messages(extra, "instance_group")]
    return result | {"instance_group": groups} if groups else result
