"""What converting, cutting and the accuracy gate need to know of ONNX's operators."""

# The size of the output is a count of something in the input.
COUNTING = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})

# Near ties decide the order of the output.
RANKING = frozenset({"NonMaxSuppression", "TopK"})

INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
# These read only their input's shape.
MEASURING = frozenset({"Shape", "Size"})

# These give all of their first input's values, and no others.
RESHAPING = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})

# These give some of their inputs' values, in other places.
MOVING = RESHAPING | {"Concat", "Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split"}

COMPARING = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
BROADCASTING = COMPARING | frozenset(
    {"Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow", "Sub", "Sum", "Where"}
    | {"And", "Or", "Xor"}
)

RANDOM = frozenset(
    {"Bernoulli", "Multinomial"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

# The work that engines are for. Q/DQ nodes speed up only the engine that they are in.
HEAVY = frozenset(
    {"Attention", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN"}
    | {"Conv", "ConvTranspose", "DeformConv", "GridSample", "RoiAlign"}
    | {"DequantizeLinear", "QuantizeLinear"}
)

_SIZING_POSITIONS = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "DFT": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "STFT": (1, 3),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}


def sizing_positions(operator: str, inputs: int, outputs: int) -> tuple[int, ...]:
    """Of the inputs whose values, and not only whose shapes, decide the shape of an output."""
    if operator == "Loop":  # Outputs beyond the carried values have a row for each iteration.
        return (0, 1) if outputs > max(inputs - 2, 0) else ()
    return (1,) if operator.startswith("Reduce") else _SIZING_POSITIONS.get(operator, ())
