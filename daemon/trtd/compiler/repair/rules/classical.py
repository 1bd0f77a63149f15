"""The scalers and linear models of ONNX's domain for classical machine learning."""

import numpy as np
import onnx_ir as ir

from trtd.compiler.repair.replacement import (
    FLOAT,
    Outputs,
    Replacement,
    Rule,
    Unrepairable,
    Value,
    dtype_of,
    rank_of,
)


def binarizer(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    is_above = op.Greater(op.cast(x), op.attribute("threshold", 0.0))
    return op.cast(is_above, dtype_of(x))


def scaler(op: Replacement) -> Outputs:
    """Like ONNX Runtime, it rounds float64 only at the end."""
    x = op.inputs(1)[0]
    x = x if x.dtype == ir.DataType.DOUBLE else _floats(op)
    y = op.Mul(op.Sub(x, op.attribute("offset")), op.attribute("scale"))
    return y if op.float_type == FLOAT else op.cast(y, FLOAT)


def normalizer(op: Replacement) -> Outputs:
    x = _floats(op)
    reduce = {"MAX": op.ReduceMax, "L1": op.ReduceL1, "L2": op.ReduceL2}
    norm = reduce[op.attribute("norm", "MAX")](x, [-1])
    return op.Div(x, op.Where(op.Equal(norm, 0.0), 1.0, norm))


def feature_extractor(op: Replacement) -> Outputs:
    x, indices = op.inputs(2)
    y = op.Gather(x, op.reshape(indices, -1), axis=-1)
    return op.Unsqueeze(y, [0]) if rank_of(x) == 1 else y


def linear_regressor(op: Replacement) -> Outputs:
    return _transformed(op, _linear(op, op.attribute("targets", 1)))


def linear_classifier(op: Replacement) -> Outputs:
    labels = op.attribute("classlabels_ints")
    if not labels or len(op.attribute("intercepts", [])) != len(labels):
        raise Unrepairable("it needs integer labels, and a score for each")
    scores = _linear(op, len(labels))
    return op.Gather(labels, op.ArgMax(scores, axis=1, keepdims=0)), _transformed(op, scores)


def _floats(op: Replacement) -> Value:
    op.float_type = FLOAT
    return op.cast(op.inputs(1)[0])


def _linear(op: Replacement, count: int) -> Value:
    weights = np.array(op.attribute("coefficients"), np.float32).reshape(count, -1)
    y = op.MatMul(op.reshape(_floats(op), -1, weights.shape[1]), weights.T.copy())
    return op.Add(y, op.attribute("intercepts") or 0.0)


def _transformed(op: Replacement, scores: Value) -> Value:
    kind = op.attribute("post_transform", "NONE")
    operator = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}.get(kind)
    if not operator:
        raise Unrepairable(f"its post_transform {kind} has no repair")
    return op.emit(operator, 1, scores)[0]


RULES: dict[str, Rule] = {
    "ai.onnx.ml.ArrayFeatureExtractor": feature_extractor,
    "ai.onnx.ml.Binarizer": binarizer,
    "ai.onnx.ml.LinearClassifier": linear_classifier,
    "ai.onnx.ml.LinearRegressor": linear_regressor,
    "ai.onnx.ml.Normalizer": normalizer,
    "ai.onnx.ml.Scaler": scaler,
}
