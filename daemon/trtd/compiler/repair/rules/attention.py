"""ONNX Runtime's forms of attention, as MatMul and Softmax, which TensorRT fuses."""

from trtd.compiler.graph.structure import inputs_behind, share_size
from trtd.compiler.repair.replacement import (
    FLOAT,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Size,
    Unrepairable,
    Value,
    lowest,
    rank_of,
    static_size,
)
from trtd.compiler.repair.simplification import declared_shape

_GROWING = (
    "the attention cache grows with each call. For one of a fixed size, export the model with "
    "the same length for its past and its present"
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
    cached = 0 if past is None else op.size(past, 3)
    if past is not None:
        key = op.Concat(op.Gather(past, 0), key, axis=2)
        value = op.Concat(op.Gather(past, 1), value, axis=2)
    y, _ = _attend(op, query, key, value, mask, score_bias, cached)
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
    cached = 0 if past_key is None else op.size(past_key, 2)
    y, scores = _attend(op, query, key, value, mask, score_bias, cached)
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
    op: Replacement,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    cached: Size,
) -> tuple[Value, Value]:
    """The first `cached` keys are those of the past."""
    scores = op.plus(scaled_scores(op, query, key), bias)
    total, floor = op.size(key, 2), lowest(op.float_type)
    places = op.arange(total)
    if mask is not None:
        penalty = max(op.attribute("mask_filter_value", -10000.0), float(floor))
        scores = op.Add(scores, op.Where(_visible(op, mask, places, query), 0.0, penalty))
    if op.attribute("unidirectional"):
        steps = op.Unsqueeze(op.arange(length := op.size(query, 2)), [1])
        # In ONNX Runtime the queries follow the past, and the last one sees every key.
        own = op.Where(op.Equal(steps, op.Sub(length, 1)), total, op.Add(steps, cached))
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


def rotary_embedding(op: Replacement) -> Outputs:
    op.refuse_attributes("is_packed_batching")
    x, positions, cos, sin = op.inputs(4)
    has_heads = rank_of(x) == 4
    if not has_heads:
        heads = op.attribute("num_heads") or static_size(x, 2) // (2 * static_size(cos, 1))
        x = split_heads(op, x, heads)
    if rank_of(positions) < 2:  # Only the first is given.
        positions = op.Add(op.reshape(positions, 1, 1), op.arange(op.size(x, 2)))
    half = op.attribute("rotary_embedding_dim", 0) // 2 or static_size(cos, 1)
    y = _rotate(op, x, positions, (cos, sin), half, op.attribute("interleaved"))
    return y if has_heads else merge_heads(op, y)


def group_query(op: Replacement) -> Outputs:
    op.refuse_attributes("qk_output", "kv_cache_bit_width", "sliding_window_cache")
    query, key, value, past_key, past_value, last = op.inputs(6)
    cos, sin, positions, bias, sink = op.inputs(12)[7:]
    if any(extra is not None for extra in op.node.inputs[12:]):
        raise Unrepairable("it quantises its cache, or normalises its queries")
    heads, groups = op.attribute("num_heads"), op.attribute("kv_num_heads")
    if key is None:
        packed = split_heads(op, query, heads + 2 * groups)
        query, key, value = op.emit("Split", 3, packed, [heads, groups, groups], axis=1)
    else:
        query = split_heads(op, query, heads)
        key, value = split_heads(op, key, groups), split_heads(op, value, groups)
    length = op.size(query, 2)
    ends = op.Add(op.reshape(op.cast(last, INT64), -1, 1), 1)
    starts = op.Max(op.Sub(ends, length), 0)  # A padded prompt is longer than its tokens.
    own = op.Add(starts, op.arange(length))
    if op.attribute("do_rotary"):
        at, half = own if positions is None else positions, static_size(cos, 1)
        query, key = (
            _rotate(op, x, at, (cos, sin), half, op.attribute("rotary_interleaved"))
            for x in (query, key)
        )
    if past_key is not None:
        room = _cache_size(op, length)
        key = _append(op, past_key, key, starts, room)
        value = _append(op, past_value, value, starts, room)

    shared = [head // (heads // groups) for head in range(heads)]
    scores = scaled_scores(op, query, op.Gather(key, shared, axis=1))
    if cap := op.attribute("softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    places, own = op.arange(op.size(key, 2)), op.Unsqueeze(own, [1, 3])
    visible = op.Less(places, op.Unsqueeze(ends, [1, 3]))
    if op.attribute("causal", 1):
        visible = op.And(visible, op.LessOrEqual(places, own))
    if (window := op.attribute("local_window_size", -1)) >= 0:
        visible = op.And(visible, op.Greater(places, op.Sub(own, window)))
    scores = op.Where(visible, op.plus(scores, bias), lowest(op.float_type))
    weights = _softmax(op, scores, sink)
    return merge_heads(op, op.MatMul(weights, op.Gather(value, shared, axis=1))), key, value


def _softmax(op: Replacement, scores: Value, sink: Value | None) -> Value:
    if sink is None and op.attribute("smooth_softmax", 0) != 1:
        return op.Softmax(scores, axis=-1)
    extra = op.reshape(op.constant(0.0) if sink is None else sink, -1, 1, 1)
    extra = op.Expand(extra, op.sizes(op.Shape(scores, end=3), 1))
    return op.slice(op.Softmax(op.Concat(scores, extra, axis=3), axis=-1), 3, 0, -1)


def _cache_size(op: Replacement, length: Value) -> Value:
    """That of the past, or the total length if that is more. No plan can size it by a value."""
    past, _, _, total = op.inputs(7)[3:]
    if not inputs_behind([total]):
        return op.Max(op.size(past, 2), op.reshape(op.cast(total, INT64), 1))
    if any(share_size(past.shape, declared_shape(each), 2) for each in op.node.outputs[1:3]):
        return op.size(past, 2)
    op.notes.append(_GROWING)
    return op.Add(op.size(past, 2), length)


def _append(op: Replacement, past: Value, new: Value, starts: Value, room: Value) -> Value:
    """Each sample's new rows follow its own past ones, and zeros fill the rest of the room."""
    both = op.Concat(past, new, axis=2)
    places, total = op.arange(room), op.size(both, 2)
    source = op.Where(
        op.Less(places, starts), places, op.Add(op.Sub(places, starts), op.size(past, 2))
    )
    source = op.Unsqueeze(source, [1, 3])
    shape = op.sizes(op.Shape(both, end=2), room, op.size(both, 3))
    index = op.Expand(op.Min(source, op.Sub(total, 1)), shape)
    return op.Where(op.Less(source, total), op.GatherElements(both, index, axis=2), 0.0)


def _rotate(
    op: Replacement,
    x: Value,
    positions: Value,
    tables: tuple[Value, Value],
    half: int,
    interleaved: int | None,
) -> Value:
    cos, sin = (op.Unsqueeze(op.slice(op.Gather(t, positions), 2, 0, half), [1]) for t in tables)
    if interleaved:
        first, second = (op.slice(x, 3, start, 2 * half, 2) for start in (0, 1))
    else:
        first, second = (op.slice(x, 3, start, start + half) for start in (0, half))
    parts = [
        op.Sub(op.Mul(first, cos), op.Mul(second, sin)),
        op.Add(op.Mul(second, cos), op.Mul(first, sin)),
    ]
    if interleaved:
        pairs = op.Concat(*(op.Unsqueeze(part, [4]) for part in parts), axis=4)
        parts = [op.Reshape(pairs, [0, 0, 0, -1])]
    return op.Concat(*parts, op.slice(x, 3, 2 * half), axis=3)


RULES: dict[str, Rule] = {
    "com.microsoft.Attention": attention,
    "com.microsoft.GroupQueryAttention": group_query,
    "com.microsoft.MultiHeadAttention": multi_head,
    "com.microsoft.RotaryEmbedding": rotary_embedding,
}
