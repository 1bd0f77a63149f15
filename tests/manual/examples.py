"""Tiny models in place of those that the guides name."""

import onnx

from tests.precision.graphs import normal, text_model


def bert():
    """It takes at most 512 tokens."""
    return text_model(
        """bert (int64[batch, sequence] input_ids) => (float[batch, sequence, 16] y)
        <int64 zero = {0}, int64 one = {1}> {
            shape = Shape(input_ids)
            length = Gather(shape, one)
            places = Range(zero, length, one)
            tokens = Gather(words, input_ids)
            order = Gather(positions, places)
            y = Add(tokens, order)
        }""",
        words=normal(100, 16),
        positions=normal(512, 16),
    )


def flow():
    """Its determinant is too large for a repair."""
    return text_model(
        """flow (float[batch, 64] x) => (float[batch] y) <int64[3] square = {0, 40, 40}> {
            wide = MatMul(x, w)
            matrix = Reshape(wide, square)
            [determinant] y = Det(matrix)
        }""",
        w=normal(64, 1600) / 50,
    )


def ranker(change=0):
    """Its weights are large enough to decide the size of its engine. `change` retrains it."""
    return text_model(
        """ranker (float[batch, 1024] features) => (float[batch, 256] scores) {
            hidden = MatMul(features, w1)
            active = Relu(hidden)
            scores = MatMul(active, w2)
        }""",
        w1=normal(1024, 768) / 32,
        w2=(normal(768, 256, seed=2) * (1 - change) + normal(768, 256, seed=3) * change) / 32,
    )


def yolo():
    """It has the input, the output and the metadata of YOLO11n."""
    model = text_model(
        """yolo (float[1, 3, 640, 640] images) => (float[1, 84, 8400] output0)
        <int64[3] shape = {1, 84, 8400}> {
            mean = ReduceMean<keepdims = 0>(images)
            scores = Add(mean, bias)
            output0 = Expand(scores, shape)
        }""",
        bias=normal(84, 1),
    )
    onnx.helper.set_model_props(model, {"task": "detect", "names": "{0: 'person', 1: 'bicycle'}"})
    return model
