"""Weights that ONNX Runtime packs in blocks of a few bits, as a blocked DequantizeLinear."""

import numpy as np
import onnx_ir as ir

from trtd.compiler.repair.replacement import (
    Outputs,
    Replacement,
    Rule,
    Value,
    ask_runtime,
    constant_of,
    dtype_of,
)
from trtd.compiler.repair.rules.dynamic_quantisation import UNQUANTISED
from trtd.runtime.arrays import Array

_UNPACKED = "weights in NF4 or FP4 are stored as floats, which take up to eight times the room"
_INT8_COMPUTE = 4  # The accuracy_level at which ONNX Runtime quantises the activations too.


def matmul(op: Replacement) -> Outputs:
    op.refuse_attributes("weight_prepacked")
    x, packed, scales, zeros, groups, bias = op.inputs(6)
    rows, columns, block = (op.attribute(name) for name in ("K", "N", "block_size"))
    bits = op.attribute("bits", 4)
    steps = constant_of(scales).reshape(columns, -1)
    codes = _unpack(constant_of(packed).reshape(columns, -1), bits)
    points: Array = np.full(steps.shape, 2 ** (bits - 1))
    if zeros is not None:
        points = constant_of(zeros).reshape(columns, -1)
        if points.dtype == np.uint8:
            points = _unpack(points, bits)[:, : steps.shape[1]]
    if op.attribute("accuracy_level") == _INT8_COMPUTE:
        op.approximates(UNQUANTISED)
    if groups is not None:  # Sorting the rows by group makes whole blocks of them.
        order = np.argsort(constant_of(groups)[:rows], kind="stable")
        x, codes = op.Gather(x, order, axis=-1), codes[:, order]
    weights = _blocked(op, codes.T, steps.T, points.T, bits, 0, block)
    return op.plus(op.MatMul(x, op.slice(weights, 0, 0, rows) if rows % block else weights), bias)


def gather(op: Replacement) -> Outputs:
    packed, indices, scales, zeros = op.inputs(4)
    bits, block = op.attribute("bits", 4), op.attribute("block_size", 128)
    codes, steps = constant_of(packed), constant_of(scales)
    axis, middle = op.attribute("quantize_axis", 1) % codes.ndim, 2 ** (bits - 1)
    if dtype_of(packed) == ir.DataType.UINT8:
        codes, points = _unpack(codes, bits), np.full(steps.shape, middle)
        if zeros is not None:
            points = _unpack(constant_of(zeros), bits)[..., : steps.shape[-1]]
    else:
        shift = middle if dtype_of(packed).is_signed() else 0
        points = np.zeros(steps.shape) if zeros is None else constant_of(zeros)
        codes, points = codes.astype(np.int16) + shift, points.astype(np.int16) + shift
    table = _blocked(op, codes, steps, points, bits, axis, block)
    if codes.shape[axis] % block:
        table = op.slice(table, axis, 0, codes.shape[axis])
    return op.Gather(table, indices, axis=op.attribute("gather_axis", 0))


def bitsandbytes(op: Replacement) -> Outputs:
    x, packed, scales = op.inputs(3)
    rows, columns, block = (op.attribute(name) for name in ("K", "N", "block_size"))
    stored, steps = constant_of(packed).ravel(), constant_of(scales).ravel()
    codes = np.stack([stored >> 4, stored & 15], -1).ravel()[: rows * columns]
    levels = _bitsandbytes_levels(op.attribute("quant_type")).astype(steps.dtype)
    weights = (levels[codes] * np.repeat(steps, block)[: codes.size]).reshape(columns, rows)
    op.notes.append(_UNPACKED)
    return op.MatMul(x, weights.T.copy() if op.attribute("transB", 1) else weights)


def _bitsandbytes_levels(kind: int) -> Array:
    """What each of the 16 codes stands for, as ONNX Runtime itself reads them."""
    codes = np.arange(16, dtype=np.uint8)
    probe = f"""<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[1,1] x, uint8[8] w, float[1] s) => (float[1,16] y) {{
        y = com.microsoft.MatMulBnb4<K=1, N=16, block_size=16, quant_type={int(kind)}>(x, w, s)
    }}"""
    one = np.ones(1, np.float32)
    return ask_runtime(probe, x=one[None], w=codes[::2] << 4 | codes[1::2], s=one).ravel()


def _unpack(packed: Array, bits: int) -> Array:
    """Along the last axis, low bits first."""
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    unpacked: Array = codes.reshape(*packed.shape[:-1], -1)
    return unpacked


def _blocked(
    op: Replacement, codes: Array, steps: Array, points: Array, bits: int, axis: int, block: int
) -> Value:
    """(codes - points) * steps, in whole blocks. TensorRT wants no zero point, and steps > 0."""
    middle, length = 2 ** (bits - 1), steps.shape[axis] * block
    padding = [(0, (length - codes.shape[axis]) * (each == axis)) for each in range(codes.ndim)]
    signed = np.pad(codes.astype(np.int16) - middle, padding)
    stored = op.constant(signed, ir.DataType.INT8 if bits == 8 else ir.DataType.INT4)
    sizes = np.where(steps == 0, 1, np.abs(steps)).astype(steps.dtype)
    y = op.DequantizeLinear(stored, sizes, axis=axis, block_size=block)
    offsets = ((middle - points.astype(np.float32)) * steps).astype(steps.dtype)
    if (steps > 0).all() and not offsets.any():
        return y
    y = op.reshape(y, *steps.shape[: axis + 1], block, *steps.shape[axis + 1 :])
    if (steps <= 0).any():
        y = op.Mul(y, np.expand_dims(np.sign(steps), axis + 1))
    if offsets.any():
        y = op.Add(y, np.expand_dims(offsets, axis + 1))
    return op.reshape(y, *signed.shape)


RULES: dict[str, Rule] = {
    "com.microsoft.GatherBlockQuantized": gather,
    "com.microsoft.MatMulBnb4": bitsandbytes,
    "com.microsoft.MatMulNBits": matmul,
}
