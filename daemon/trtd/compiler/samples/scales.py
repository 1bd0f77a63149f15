"""How large an input's values may be, as far as its shape and its first layers tell."""

import math
import re
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtd.base.patterns import is_mask
from trtd.compiler.graph.flow import LAYERS, MOVING, SCALING, reached
from trtd.compiler.graph.norms import find_norms
from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import Constants, element_type, name_of
from trtd.runtime.arrays import Array

_SOUND = re.compile("audio|wav|pcm|signal|speech|sound")
_DEEP = re.compile("depth|dicom|disparity|elevation|radiance|thermal|x_?ray|(^|_)(ct|dem|mri)($|_)")
_FROM_A_MODEL = re.compile("embed|hidden|latent|encoder_out")
_OF_SPEECH = re.compile("audio|speech|spectrogram|(^|_)(mels?|fbanks?|mfccs?)($|_)")
_IMAGE = re.compile("image|img|pixel|gr[ae]y|luma")
_FEW_WEIGHTS = 1 << 19
_FEW_NODES = 32  # Before a norm. More are a transformer's residual stream.
# As transformers calls what its processors give.
_SPECTRA, _WAVEFORM, _PIXELS = "input_features", "input_values", "pixel_values"
_LEAST_FEATURES = 32  # Fewer columns are taken for a table's, each in a unit of its own.
_LEAST_SOUND = 8000  # Values along a static axis: half a second of speech.
_LEAST_FRAMED = 1025  # Fewer may be one embedding, which is cut into heads.
_MOST_COLOURS, _MOST_SOUND_CHANNELS = 4, 2
_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)


class Scale(Enum):
    MASK = auto()
    CACHE = auto()  # keys and values that the model made in an earlier run
    FEATURES = auto()  # embeddings, hidden states and spectra, or a wide table's columns
    PIXELS = auto()
    DEEP_PIXELS = auto()  # of 16 bits, as depth cameras and scanners give
    SOUND = auto()
    AMOUNTS = auto()  # prices, times, places: any number at all


class Standard(NamedTuple):
    """The first thing that the graph computes is `(input - centre) / spread`."""

    centre: Array
    spread: Array

    @property
    def is_whole(self) -> bool:
        """It both shifts and scales, so its makers' data lay around there."""
        is_finite = np.isfinite(self.centre + self.spread).all()
        return bool(is_finite and self.centre.any() and (self.spread != 1).any())


def scale_of(value: ir.Value, weights: Constants) -> Scale:
    name, dtype = name_of(value).lower(), element_type(value)
    if (is_mask(name) and not _is_weighed(value, weights)) or dtype is ir.DataType.BOOL:
        return Scale.MASK
    if dtype in _BYTES:
        return Scale.PIXELS
    dims = [size if isinstance(size, int) and size > 0 else None for size in value.shape or ()]
    nodes = reached(value, MOVING | SCALING | {"Clip", "Resize"})
    layers = [node for node in nodes if node.op_type in LAYERS]
    if len(dims) >= 4 and layers and all(_attends(node, weights) for node in layers):
        return Scale.CACHE
    kernels = [
        (shape[1] * node.attributes.get_int("group", 1), len(shape) - 2)
        for node in layers
        if node.op_type == "Conv" and (shape := _shape(node.inputs[1], weights))
    ]
    channels, rank = min(kernels, default=(None, 0))
    if len(dims) >= 4 or (len(dims) == 3 and rank > 1):
        fewest = min(filter(None, [channels, *dims[1:]]), default=1)
        if dtype in (ir.DataType.UINT16, ir.DataType.INT16) or (fewest == 1 and _DEEP.search(name)):
            return Scale.DEEP_PIXELS
        return Scale.PIXELS if fewest <= _MOST_COLOURS else Scale.FEATURES
    long = [size for size in dims[1:] or dims if not size or size > _MOST_SOUND_CHANNELS]
    is_series = len(long) == 1 and (long[0] or _LEAST_FEATURES) >= _LEAST_FEATURES
    is_filtered = rank and (channels or 0) <= _MOST_SOUND_CHANNELS
    is_transformed = any(node.op_type in ("DFT", "STFT") for node in nodes)
    if is_series and (is_filtered or is_transformed or _SOUND.search(name)):
        return Scale.SOUND
    # One long row that is cut into frames, where no convolution shows it to be an image.
    is_framed = len(dims) <= 2 and rank < 2 and any(map(_adds_axes, nodes))
    least = _LEAST_FRAMED if is_framed else _LEAST_SOUND if not layers else math.inf
    if is_series and (long[0] or 0) >= least:
        return Scale.SOUND
    static = [size for size in dims[1:] or dims if size]
    columns = channels if rank == 1 else static[-1] if static else None
    return Scale.FEATURES if (columns or 0) >= _LEAST_FEATURES else Scale.AMOUNTS


def is_unbounded(value: ir.Value, weights: Constants) -> bool:
    """Whether it may hold any numbers: its shape alone does not tell prices from embeddings."""
    name, scale = name_of(value).lower(), scale_of(value, weights)
    if scale is Scale.SOUND:
        is_named = name == _WAVEFORM or bool(_SOUND.search(name))
    elif scale is Scale.FEATURES:
        is_spectrum = name == _SPECTRA and len(value.shape or ()) > 2
        is_named = is_spectrum or bool(_FROM_A_MODEL.search(name) or _OF_SPEECH.search(name))
    elif scale in (Scale.PIXELS, Scale.DEEP_PIXELS) and _is_soon_normalised(value):
        is_named = name == _PIXELS
    elif scale is Scale.PIXELS and _may_be_a_field(value, weights):
        is_named = bool(_IMAGE.search(name))
    elif scale is Scale.AMOUNTS:
        is_named = False
    else:
        return False
    return not (is_named or _shows_its_range(value, weights))


def may_be_deep(value: ir.Value, weights: Constants) -> bool:
    """Whether it is an image of which nothing says that its pixels have only eight bits."""
    is_image = element_type(value) is ir.DataType.FLOAT and scale_of(value, weights) is Scale.PIXELS
    return is_image and name_of(value).lower() != _PIXELS and not _shows_its_range(value, weights)


def _shows_its_range(value: ir.Value, weights: Constants) -> bool:
    standard = standard_of(value, weights)
    are_pixels = np.allclose(standard.spread, 255)  # Any other divisor may only change the unit.
    return are_pixels or standard.is_whole or _has_statistics(value)


def _is_soon_normalised(value: ir.Value) -> bool:
    """A norm after its first layers undoes any scale, so it may have learned from raw values."""
    if not isinstance(graph := value.graph, ir.Graph) or element_type(value) in _BYTES:
        return False
    normalised = find_norms(graph).normalised
    nodes = reached(value, {node.op_type for node in graph}, normalised)
    return len(nodes) <= _FEW_NODES and any(x in normalised for n in nodes for x in n.outputs)


def _may_be_a_field(value: ir.Value, weights: Constants) -> bool:
    """One channel may hold pressures or heights. Only a small network would learn from raw ones."""
    first = (node for node in reached(value, MOVING | SCALING) if node.op_type == "Conv")
    kernels = [(_shape(n.inputs[1], weights), n.attributes.get_int("group", 1)) for n in first]
    has_one_channel = any(shape[1:2] == (1,) and groups == 1 for shape, groups in kernels)
    is_small = sum(each.size for each in weights.values()) <= _FEW_WEIGHTS
    return has_one_channel and is_small and element_type(value) is ir.DataType.FLOAT


def _has_statistics(value: ir.Value) -> bool:
    """Only batch norms read it, or its first layers. They were fitted to its makers' data."""

    def readers(of: ir.Value) -> list[ir.Node]:
        return [n for n in reached(of, MOVING | SCALING) if n.op_type not in MOVING | SCALING]

    ends = [
        end
        for node in readers(value)
        for end in (readers(node.outputs[0]) or [node] if node.op_type in LAYERS else [node])
    ]
    return bool(ends) and all(node.op_type == "BatchNormalization" for node in ends)


def standard_of(value: ir.Value, weights: Constants) -> Standard:
    centre, spread, rank = np.zeros(()), np.ones(()), len(value.shape or ())
    while len(uses := [each for each in value.uses() if each.node.op_type not in MEASURING]) == 1:
        node, index = uses[0]
        others = [array(weights[each]) for each in node.inputs if each in weights]
        if len(others) != len(node.inputs) - 1:
            break
        if node.op_type == "BatchNormalization" and rank > 1:
            mean, variance = (each.reshape(-1, *[1] * (rank - 2)) for each in others[2:])
            centre, spread = centre + spread * mean, spread * np.sqrt(variance)
            break
        if index and node.op_type in ("Div", "Sub"):
            break
        if node.op_type in ("Add", "Sub"):
            centre = centre + spread * others[0] * (1 if node.op_type == "Sub" else -1)
        elif node.op_type == "Div":
            spread = spread * others[0]
        elif node.op_type == "Mul" and others[0].all():
            spread = spread / others[0]
        elif node.op_type not in ("Cast", "Identity"):
            break
        value = node.outputs[0]
    return Standard(centre, np.abs(spread))


def _is_weighed(value: ir.Value, weights: Constants) -> bool:
    """Floats that a learned layer reads as they are may be any data, whatever their name."""
    layers = (node for node in reached(value, MOVING) if node.op_type in LAYERS)
    is_read = any(not weights.keys().isdisjoint(node.inputs) for node in layers)
    return is_read and element_type(value) is ir.DataType.FLOAT


def _adds_axes(node: ir.Node) -> bool:
    return node.op_type == "Reshape" and len(node.outputs[0].shape or ()) > 2


def _attends(layer: ir.Node, weights: Constants) -> bool:
    is_product = layer.op_type in ("Attention", "Einsum", "MatMul")
    return is_product and weights.keys().isdisjoint(layer.inputs)


def _shape(value: ir.Value | None, weights: Constants) -> tuple[int, ...]:
    if value in weights:
        return tuple(weights[value].shape.numpy())
    return tuple(value.shape.numpy()) if value and value.shape and value.shape.is_static() else ()
