"""ONNX Runtime's Attention and MultiHeadAttention, as MatMul and Softmax, which TensorRT fuses."""

from trtd.compiler.repair.replacement import (
    FLOAT,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Unrepairable,
    Value,
    lowest,
    rank_of,
    static_size,
)


def attention(op: Replacement) -> Outputs:
    x, weights, bias, mask, past, score_bias = op.inputs(6)
    projected = op.plus(op.MatMul(x, weights), bias)
    return packed_attention(op, projected, static_size(weights, 1), mask, past, score_bias)


def packed_attention(
    op: Replacement,
    projected: Value,
    width: int,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None = None,
) -> Outputs:
    """`projected` holds the query, the key and the value side by side."""
    op.refuse_attributes("do_rotary", "past_present_share_buffer")
    widths = op.attribute("qkv_hidden_sizes") or [width // 3] * 3
    parts = op.emit("Split", 3, projected, widths, axis=2)
    query, key, value = (split_heads(op, part, op.attribute("num_heads")) for part in parts)
    if past is not None:
        key = op.Concat(op.Gather(past, 0), key, axis=2)
        value = op.Concat(op.Gather(past, 1), value, axis=2)
    y, _ = _attend(op, query, key, value, mask, score_bias)
    return y, op.Concat(op.Unsqueeze(key, [0]), op.Unsqueeze(value, [0]), axis=0)


def multi_head(op: Replacement) -> Outputs:
    query, key, value, bias, mask, score_bias, past_key, past_value, shared = op.inputs(9)
    if shared is not None:
        raise Unrepairable("it updates its cache in place")
    is_projected = key is not None and rank_of(key) == 4
    if key is None:
        query, key, value = (_unpack(op, query, index) for index in range(3))
    elif value is None:
        key, value = (_unpack(op, key, index) for index in range(2))

    if bias is not None:
        width = op.size(query, 2)
        twice = op.Add(width, width)
        query = op.Add(query, op.slice(bias, 0, 0, width))
        if not is_projected:
            key = op.Add(key, op.slice(bias, 0, width, twice))
            value = op.Add(value, op.slice(bias, 0, twice))
    heads = op.attribute("num_heads")
    query = split_heads(op, query, heads)
    if not is_projected:
        key, value = split_heads(op, key, heads), split_heads(op, value, heads)
    if past_key is not None:
        key, value = op.Concat(past_key, key, axis=2), op.Concat(past_value, value, axis=2)
    y, scores = _attend(op, query, key, value, mask, score_bias)
    return y, key, value, scores


def split_heads(op: Replacement, x: Value, heads: int) -> Value:
    return op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def merge_heads(op: Replacement, x: Value) -> Value:
    return op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def scaled_scores(op: Replacement, query: Value, key: Value) -> Value:
    scale = op.attribute("scale") or op.cast(
        op.Reciprocal(op.Sqrt(op.cast(op.size(query, 3), FLOAT)))
    )
    return op.MatMul(op.Mul(query, scale), op.Transpose(key, perm=[0, 1, 3, 2]))


def _unpack(op: Replacement, packed: Value, index: int) -> Value:
    return op.Reshape(op.Gather(packed, index, axis=3), [0, 0, -1])


def _attend(
    op: Replacement, query: Value, key: Value, value: Value, mask: Value | None, bias: Value | None
) -> tuple[Value, Value]:
    scores = op.plus(scaled_scores(op, query, key), bias)
    total, floor = op.size(key, 2), lowest(op.float_type)
    places = op.arange(total)
    if mask is not None:
        penalty = max(op.attribute("mask_filter_value", -10000.0), float(floor))
        scores = op.Add(scores, op.Where(_visible(op, mask, places, query), 0.0, penalty))
    if op.attribute("unidirectional"):
        length = op.size(query, 2)
        own = op.Unsqueeze(op.Add(op.arange(length), op.Sub(total, length)), [1])
        scores = op.Where(op.LessOrEqual(places, own), scores, floor)
    return merge_heads(op, op.MatMul(op.Softmax(scores, axis=-1), value)), scores


def _visible(op: Replacement, mask: Value, places: Value, query: Value) -> Value:
    rank, mask = rank_of(mask), op.cast(mask, INT64)
    if rank in (2, 3):
        return op.Unsqueeze(op.Greater(mask, 0), [1, 2] if rank == 2 else [1])
    if rank != 1:
        raise Unrepairable(f"its mask has {rank} axes")
    # Each sample's end, and then, if there are twice as many numbers, each sample's start.
    batch = op.size(query, 0)
    bounds = op.Concat(mask, op.Mul(mask, 0), axis=0)
    ends = op.reshape(op.slice(bounds, 0, 0, batch), -1, 1, 1, 1)
    starts = op.reshape(op.slice(bounds, 0, batch, op.Add(batch, batch)), -1, 1, 1, 1)
    return op.And(op.Less(places, ends), op.GreaterOrEqual(places, starts))


RULES: dict[str, Rule] = {
    "com.microsoft.Attention": attention,
    "com.microsoft.MultiHeadAttention": multi_head,
}
