"""What each dynamic axis stands for, from its name, its place and its input's type."""

import re
from enum import Enum

import onnx_ir as ir

from trtd.base.patterns import NOT_A_BATCH, is_mask
from trtd.compiler.graph.structure import readers, walk
from trtd.runtime.protocol import AxisRequest


class Role(Enum):
    """Where axes of two roles share a name, the earlier role here wins."""

    BATCH = "batch"
    ENCODED = "encoder length"
    PAST = "past length"
    CHANNELS = "number of channels"
    HEIGHT = "image height"
    WIDTH = "image width"
    SAMPLES = "number of audio samples"
    FRAMES = "number of audio frames"
    VIDEO = "number of video frames"
    POINTS = "number of points, nodes or edges"
    TOKENS = "number of tokens"
    LENGTH = "length"


# What exporters call an axis that nobody named.
_MADE_UP = re.compile(r"[su]\d+|unk__\d+|.*(dynamic_axes|_dim)_\d+|DynamicDimension\.\d+|.*__d\d+")
_IMAGE, _SOUND = "pixel|image|img", "input_values|audio|wav|speech|signal|sample|pcm"
_SET = "(?<![a-z])(point|node|edge|vert[ei][cx])"
_STATE = r"past|cache|^(h|c|state)_?\d*$"
_SAME_LAYOUT = frozenset({"Add", "Cast", "Dropout", "Gather", "Identity", "MatMul", "Mul", "Relu"})
SIDES = (Role.HEIGHT, Role.WIDTH)
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


def is_meaningful(name: str | None) -> bool:
    return bool(name) and not _MADE_UP.fullmatch(name or "")


def is_cache(name: str) -> bool:
    return bool(re.search("past|cache", name.lower())) and not is_mask(name)


def is_latent(name: str, channels: int) -> bool:
    """Or a map of features. An image with four channels has a mask, or alpha."""
    is_deep = channels in (4, 8) or channels >= 16
    return "latent" in name.lower() or (is_deep and not re.search(_IMAGE, name.lower()))


def _meaning(name: str | None) -> str:
    return name.lower() if name and is_meaningful(name) else ""


def roles_of(axes: list[AxisRequest], graph: ir.Graph, runs_one_item: bool) -> list[Role]:
    """If only first axes are dynamic they are the batch, unless the graph cannot run one item."""
    if runs_one_item and all(axis["position"] == 0 for axis in axes):
        return [Role.BATCH] * len(axes)
    time_first = _time_first(graph)
    declared = {value.name: value for value in graph.inputs}
    appended_to = {
        (node.inputs[0], node.attributes.get_int("axis"))
        for node in walk(graph)
        if node.op_type == "Concat" and node.inputs
    }
    roles = []
    for axis in axes:
        tensor, position = declared[axis["input"]], axis["position"]
        shape = [n if isinstance(n, int) else _meaning(n.value) or 0 for n in tensor.shape or ()]
        places = {(tensor, position), (tensor, position - len(shape))}
        # A cache of keys is [batch, heads, past, size], and new keys are appended to it.
        is_appended = len(shape) > 3 and position == len(shape) - 2 and bool(places & appended_to)
        if _is_batch(axis, shape, axes, tensor in time_first):
            roles.append(Role.BATCH)
        else:
            is_float = tensor.dtype in FLOATS and not _holds_ids(tensor)
            roles.append(_role(axis, shape, is_float, is_appended))
    return roles


def _holds_ids(tensor: ir.Value) -> bool:
    """Keras takes the ids for an embedding as floats."""
    return any(node.op_type == "Gather" and at == 1 for node, at in readers(tensor, ("Cast",)))


def _time_first(graph: ir.Graph) -> set[ir.Value | None]:
    """The tensors that reach a recurrent layer as [time, batch, ...] with no change of layout."""
    found: set[ir.Value | None] = set()
    for node in reversed(list(walk(graph))):
        if node.op_type in ("GRU", "LSTM", "RNN"):
            if not node.attributes.get_int("layout"):
                found.update(node.inputs[:1])
        elif node.op_type in _SAME_LAYOUT and not found.isdisjoint(node.outputs[:1]):
            found.update(node.inputs[1:] if node.op_type == "Gather" else node.inputs)
    return found


def _is_batch(
    axis: AxisRequest, shape: list[str | int], axes: list[AxisRequest], is_time_first: bool
) -> bool:
    name, tensor = _meaning(axis["name"]), axis["input"].lower()
    if "batch" in name or any("batch" in str(other) for other in shape):
        return "batch" in name
    if is_time_first or (shape[0] in ("s", "t", "l") and shape[1:2] in (["n"], ["b"])):
        return axis["position"] == 1
    is_one_image = len(shape) == 3 and shape[-1] in (1, 3, 4) and re.search(_IMAGE, tensor)
    if axis["position"] or name == "h" or (is_one_image and not _is_static(shape[1])):
        return False
    if len(axes) == len(shape) == 1 and re.search(_SOUND, tensor):
        return False
    # A cache or a recurrent state may have its layers first, and then the batch.
    others = (each for each in axes if not re.search(_STATE, each["input"].lower()))
    label = axis["name"]
    elsewhere = any(label and each["name"] == label and each["position"] for each in others)
    if not name and len(shape) == 2 and _is_static(shape[1]) and re.search(_SET, tensor):
        return False
    return not (NOT_A_BATCH.search(name) or re.search("box|roi|atom|vert", name) or elsewhere)


def _is_static(axis: str | int) -> bool:
    return isinstance(axis, int) and axis > 0


def _role(axis: AxisRequest, shape: list[str | int], is_float: bool, is_appended: bool) -> Role:
    name, tensor, rank = _meaning(axis["name"]), axis["input"].lower(), len(shape)
    words = f"{tensor} {name}"
    if name in ("height", "width"):
        return Role.HEIGHT if name == "height" else Role.WIDTH
    if "encoder" in tensor or "cross" in tensor:
        return Role.ENCODED
    if is_appended or (is_float and (is_cache(tensor) or is_cache(name)) and not is_mask(tensor)):
        return Role.PAST
    if "channel" in name:
        return Role.CHANNELS
    if name in ("h", "w") or name.endswith(("_height", "_width")):
        return Role.HEIGHT if "h" in name.rpartition("_")[2][0] else Role.WIDTH
    if rank == 5 and re.search("frame|time|^t$", name):
        return Role.VIDEO
    counted = name or (tensor if rank <= 3 and re.search(_SET, tensor) else "")
    is_cloud = rank <= 3 and any(_is_static(n) and n not in (1, 2) for n in shape[1:])
    if (is_cloud and "point" in counted) or re.search("node|edge|vert", counted):
        return Role.POINTS
    is_image = rank >= 4 or (rank == 3 and re.search(_IMAGE, tensor))
    if is_image and not re.search("seq|time|token|frame|head", name):
        return _image_role(axis["position"], shape, tensor)
    if not is_float or is_mask(tensor):
        return Role.TOKENS
    is_flat = rank <= 2 or shape[1] in (1, 2) or shape[2:] in ([1], [2])
    is_flat &= not any(isinstance(n, int) and n > 2 for n in shape[2:])  # Those are frequencies.
    if is_flat and re.search(_SOUND, words):
        return Role.SAMPLES
    if re.search("mel|fbank|input_features|audio|speech|frame", words):
        return Role.FRAMES
    return Role.LENGTH


def _image_role(position: int, shape: list[str | int], tensor: str) -> Role:
    channels_last = shape[-1] in (1, 3, 4) or "channel" in str(shape[-1]) or shape[-1] == "c"
    if _is_static(shape[-1]) and not any(map(_is_static, shape[-3:-1])):
        channels_last |= not str(shape[-3]).startswith("c")
    last = [Role.HEIGHT, Role.WIDTH]
    if not is_mask(tensor) or len(shape) > 3:
        last = [*last, Role.CHANNELS] if channels_last else [Role.CHANNELS, *last]
    from_end = len(shape) - position
    if len(shape) == 5 and from_end == 3 and isinstance(shape[1], int):  # Depth, after channels.
        return Role.LENGTH
    return last[-from_end] if from_end <= len(last) else Role.LENGTH
