"""Sound conversions of a trained model pass the gate at its defaults."""

import numpy as np
import onnx
import pytest

from tests.precision.conversion import batches
from tests.precision.graphs import image_samples, trained_convnet


@pytest.mark.parametrize(("precision", "ratio"), [("fp16", 0.52), ("int8", 0.29)])
def test_resnet_passes_with_its_logits_features_and_probabilities(conversion, precision, ratio):
    # ReLU features and probabilities have many channels near zero, which invite false alarms.
    model = onnx.load(trained_convnet(conversion.original))
    model.graph.node.append(onnx.helper.make_node("Softmax", ["logits"], ["probabilities"]))
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *dims])
        for name, dims in {
            "probabilities": [1000],
            "features": [512],
            "layer4.1.act2": [512, 7, 7],
        }.items()
    )
    # Discs alone all have much the same features, as photographs do not.
    images, (rows, columns) = image_samples(16)["pixels"], np.mgrid[:224, :224]
    for index, image in enumerate(images):
        stripes = np.sin((rows * np.cos(index) + columns * np.sin(index)) / (1 + index % 5))
        image[:] = image * (0.2 + index % 4 * 0.3) + stripes * (index % 3) / 2
    data = conversion.data(pixels=images)
    conversion.put(model).convert(precision, calibration=data)
    finding = conversion.check(data, pixels=batches(3, 224, 224))
    assert (finding.error, finding.notes) == (None, [])
    assert conversion.converted.stat().st_size < ratio * conversion.original.stat().st_size
