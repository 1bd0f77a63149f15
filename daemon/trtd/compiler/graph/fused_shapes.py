"""The shapes that ONNX Runtime's own operators for decoders give. ONNX infers none of them."""

from collections.abc import Callable, Sequence

from trtd.compiler.graph.constraints import Attributes, Known, Violation, out_of_bounds

_Shapes = list[tuple[int, ...]] | Violation


def _same(inputs: Sequence[Known], _: Attributes) -> _Shapes:
    return [inputs[0].shape]


def _skip_norm(inputs: Sequence[Known], _: Attributes) -> _Shapes:
    shape, skip = inputs[0].shape, inputs[1].shape
    if skip not in (shape, shape[1:], (1, *shape[1:])):
        return Violation(f"cannot take {list(shape)} and {list(skip)}")
    return [shape, (*shape[:-1], 1), (*shape[:-1], 1), shape]


def _packed_product(inputs: Sequence[Known], attributes: Attributes) -> _Shapes:
    *rows, width = inputs[0].shape
    if width != attributes["K"]:
        return Violation(f"has weights for {attributes['K']}, and gets {width}")
    return [(*rows, attributes["N"])]


def _rotary(inputs: Sequence[Known], _: Attributes) -> _Shapes:
    shape, positions = inputs[0].shape, inputs[1].data
    if positions is not None and len(inputs[1].shape) < 2:  # It is that of the first token.
        positions = positions + shape[-2] - 1
    return out_of_bounds(positions, inputs[2], 0) or [shape]


def _group_query(inputs: Sequence[Known], attributes: Attributes) -> _Shapes:
    """The cache grows, as it does in the repair."""
    (batch, new, width), past = inputs[0].shape, inputs[3].shape
    heads, groups = attributes["num_heads"], attributes["kv_num_heads"]
    size = width // (heads if inputs[1].shape else heads + 2 * groups)
    if past and (past[0], past[1], past[3]) != (batch, groups, size):
        return Violation(f"cannot take {[batch, new, width]} and a cache of {list(past)}")
    total = new + (past[2] if past else 0)
    if attributes.get("do_rotary") and total > (rows := inputs[7].shape[0]):
        return Violation(f"reads row {total - 1} of {rows}", rows if inputs[7].is_weight else None)
    return [(batch, new, heads * size), *[(batch, groups, total, size)] * 2]


FUSED_SHAPES: dict[str, Callable[[Sequence[Known], Attributes], _Shapes]] = {
    **dict.fromkeys(("FastGelu", "Gelu", "QuickGelu", "SimplifiedLayerNormalization"), _same),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    "GroupQueryAttention": _group_query,
    "MatMulNBits": _packed_product,
    "RotaryEmbedding": _rotary,
}
