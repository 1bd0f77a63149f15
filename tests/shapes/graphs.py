"""Small graphs, each with one kind of evidence about its shapes."""

import numpy as np
import onnx
from onnx import numpy_helper


def graph(signature, body, **weights):
    """In ONNX's text syntax. A tuple is the shape of a random weight, and the rest are values."""
    header = '<ir_version: 9, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }}")
    random = np.random.default_rng(0)
    for name, value in weights.items():
        array = random.random(value, np.float32) if isinstance(value, tuple) else np.array(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def renamed(model, **names):
    for tensor in (*model.graph.input, *model.graph.output):
        for axis in tensor.type.tensor_type.shape.dim:
            if axis.dim_param in names:
                axis.dim_param = names[axis.dim_param]
    return model


def encoder(rows=64, offset=0):
    """Positions are counted from `offset`, and looked up."""
    return graph(
        "(int64[batch, sequence] ids) => (float[batch, sequence, 8] y)",
        """shape = Shape(ids) length = Gather(shape, one) end = Add(length, first)
        positions = Range(first, end, one) where = Gather(table, positions)
        what = Gather(words, ids) y = Add(what, where)""",
        one=1,
        first=offset,
        table=(rows, 8),
        words=(100, 8),
    )


def sliced_encoder(rows):
    return graph(
        "(int64[batch, sequence] ids) => (float[batch, sequence, 8] y)",
        """length = Shape<start = 1>(ids) where = Slice(table, zero, length, zero)
        what = Gather(words, ids) y = Add(what, where)""",
        zero=[0],
        table=(rows, 8),
        words=(100, 8),
    )


def counting_encoder(rows):
    """Positions count the tokens that are not padding, from 2."""
    return graph(
        "(int64[batch, sequence] ids) => (float[batch, sequence, 8] y)",
        """padding = Equal(ids, one) real = Not(padding) ones = Cast<to = 7>(real)
        counted = CumSum(ones, one) positions = Add(counted, one)
        where = Gather(table, positions) what = Gather(words, ids) y = Add(what, where)""",
        one=1,
        table=(rows, 8),
        words=(100, 8),
    )


def tableless_encoder():
    return graph(
        "(int64[batch, sequence] ids) => (float[batch, sequence, 8] y)",
        "y = Gather(words, ids)",
        words=(100, 8),
    )


def attention(heads=64):
    """Its memory grows with the square of the length."""
    return graph(
        "(int64[batch, sequence] ids) => (float[batch, H, sequence, 8] y)",
        """x = Gather(words, ids) x4 = Unsqueeze(x, one) q = Mul(x4, per_head)
        k = Transpose<perm = [0, 1, 3, 2]>(q) scores = MatMul(q, k) y = MatMul(scores, q)""",
        one=[1],
        words=(100, 8),
        per_head=(heads, 1, 8),
    )


def audio(kernel=400):
    return graph(
        "(float[batch, length] input_values) => (float[batch, 2, frames] y)",
        "x = Unsqueeze(input_values, one) y = Conv<strides = [160]>(x, w)",
        one=[1],
        w=(2, 1, kernel),
    )


def convolution():
    return graph(
        "(float[batch, channels, height, width] x) => (float[batch, 2, height, width] y)",
        "y = Conv<pads = [1, 1, 1, 1]>(x, w)",
        w=(2, 3, 3, 3),
    )


def skip_connection(stride):
    return graph(
        "(float[batch, 3, height, width] x) => (float[batch, 3, height, width] y)",
        f"""down = MaxPool<kernel_shape = [{stride}, {stride}], strides = [{stride}, {stride}]>(x)
        up = ConvTranspose<strides = [{stride}, {stride}]>(down, w) y = Add(x, up)""",
        w=(3, 3, stride, stride),
    )


def patches(side, patch=16):
    """One learned position for each patch."""
    return graph(
        "(float[batch, 3, height, width] x) => (float[batch, 4, count] y)",
        f"cut = Conv<strides = [{patch}, {patch}]>(x, w) flat = Reshape(cut, to) y = Add(flat, at)",
        w=(4, 3, patch, patch),
        to=[0, 4, -1],
        at=(1, 4, (side // patch) ** 2),
    )


def masked_encoder(rows=64):
    """The mask's axes have names of their own."""
    return graph(
        "(int64[s1, s53] ids, int64[s2, s9] mask) => (float[s1, s53, 8] y)",
        """length = Shape<start = 1>(ids) where = Slice(table, zero, length, zero)
        what = Gather(words, ids) sum = Add(what, where) flat = Cast<to = 1>(mask)
        kept = Unsqueeze(flat, two) y = Mul(sum, kept)""",
        zero=[0],
        two=[2],
        table=(rows, 8),
        words=(100, 8),
    )


def unrolled_batch():
    """Items 0 and 1 are each taken out, so a third would be dropped in silence."""
    return graph(
        "(float[batch, 4] x) => (float[8] y)",
        "a = Gather(x, zero) b = Gather(x, one) y = Concat<axis = 0>(a, b)",
        zero=0,
        one=1,
    )


def cross_attention():
    return graph(
        "(float[batch, 1, 8] query, float[batch, source, 8] encoder_hidden_states)"
        " => (float[batch, 1, source] y)",
        "k = Transpose<perm = [0, 2, 1]>(encoder_hidden_states) y = MatMul(query, k)",
    )


def two_branches():
    """The branches give different shapes, which TensorRT refuses."""
    return graph(
        "(float[batch, 4] x, bool[1] use_cache_branch) => (float[] y)",
        """y = If(use_cache_branch) <
            then_branch = a () => (float[batch, 4] kept) { kept = Relu(x) },
            else_branch = b () => (float[batch, 1, 4] deep) { deep = Unsqueeze(x, one) }>""",
        one=[1],
    )


def rate_switch(is_alike=False, scale=2.0):
    """As Silero's: each rate takes its own length, unless they are alike."""
    return graph(
        "(float[batch, length] x, int64 sr) => (float[batch, 2] y)",
        """wide = Equal(sr, rate) y = If(wide) <
            then_branch = a () => (float[batch, 2] p) { p = MatMul(x, v) },
            else_branch = b () => (float[batch, 2] q) { q = MatMul(x, w) }>""",
        rate=16000,
        v=np.full((6, 2), scale, np.float32),
        w=(6 if is_alike else 3, 2),
    )


def merged_decoder():
    """Each branch reads its own inputs, and one gives an empty output of another rank."""
    return graph(
        """(float[batch, sequence, 4] x, float[batch, length, 4] encoded,
            float[batch, length, 4] past, bool[1] use_cache_branch)
        => (float[batch, sequence, 4] y, float[] present)""",
        """y, present = If(use_cache_branch) <
            then_branch = a () => (float[?, ?, 4] p, float[?, 4] none) {
                m = ReduceMax<axes = [1]>(past) p = Sub(x, m) none = Identity(empty) },
            else_branch = b () => (float[?, ?, 4] q, float[?, ?, 4] made) {
                n = ReduceMax<axes = [1]>(encoded) q = Add(x, n) made = Relu(encoded) }>""",
        empty=(0, 4),
    )


def relative_positions(most):
    """The table is indexed by a square of distances, which soon is too large to follow."""
    return graph(
        "(int64[batch, sequence] ids) => (float[batch, sequence, 2] y)",
        """shape = Shape(ids) length = Gather(shape, one) row = Range(zero, length, one)
        column = Unsqueeze(row, last) distance = Sub(column, row) index = Add(distance, middle)
        bias = Gather(table, index) x = Gather(words, ids) y = MatMul(bias, x)""",
        zero=0,
        one=1,
        last=[1],
        middle=most - 1,
        table=(2 * most - 1,),
        words=(100, 2),
    )


def one_step(rows):
    """Past the table the slice is empty, and that broadcasts with one token."""
    return graph(
        "(int64[batch, 1] ids, float[batch, 2, past, 4] past_key)"
        " => (float[batch, 1, 8] y, float[batch, 2, total, 4] key)",
        """start = Shape<start = 2, end = 3>(past_key) end = Add(start, one)
        where = Slice(table, start, end, zero) x = Gather(words, ids) y = Add(x, where)
        heads = Reshape(x, to) key = Concat<axis = 2>(past_key, heads)""",
        zero=[0],
        one=[1],
        to=[-1, 2, 1, 4],
        table=(rows, 8),
        words=(100, 8),
    )


def counted_mask(rows):
    """Nothing in its name says that `b` is a mask."""
    return graph(
        "(int64[batch, sequence] a, int64[batch, sequence] b) => (float[batch, sequence, 8] y)",
        "count = CumSum(b, one) at = Gather(table, count) x = Gather(words, a) y = Add(x, at)",
        one=1,
        table=(rows, 8),
        words=(100, 8),
    )


def with_lengths():
    """The mask is as long as the longest item, and time is not the second axis."""
    return graph(
        "(float[batch, 80, time] mel, int64[batch] lengths) => (float[batch, 80, time] y)",
        """longest = ReduceMax<keepdims = 0>(lengths) places = Range(zero, longest, one)
        ends = Unsqueeze(lengths, axes) kept = Less(places, ends) mask = Cast<to = 1>(kept)
        y = Mul(mel, mask)""",
        zero=0,
        one=1,
        axes=[1, 2],
    )


def two_texts(rows):
    return graph(
        "(int64[batch, one] query, int64[batch, other] text) => (float[batch, both, 8] y)",
        """ids = Concat<axis = 1>(query, text) length = Shape<start = 1>(ids)
        where = Slice(table, zero, length, zero) what = Gather(words, ids) y = Add(what, where)""",
        zero=[0],
        table=(rows, 8),
        words=(100, 8),
    )
