"""Prints processor_values.json. Run it where transformers and Pillow are installed."""

import importlib
import json

import numpy as np
from PIL import Image

NORMAL = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PAGE = {"height": 64, "width": 48}
PROCESSORS = [
    ("Donut", {"size": PAGE}),
    ("Donut", {"size": [48, 64], "do_align_long_axis": True}),
    ("DPT", {"size": 70, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("DPT", {"size": 64, "ensure_multiple_of": 14}),
    ("Yolos", {"size": 60, "max_size": 100}),
    ("Detr", {"size": {"shortest_edge": 60, "longest_edge": 100}}),
    ("Mask2Former", {"size": {"shortest_edge": 60, "longest_edge": 100}, "num_labels": 80}),
    ("Sam", {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}),
    ("MobileViT", {"size": 40, "crop_size": 32, "do_flip_channels": True}),
    ("PoolFormer", {"size": {"height": 32, "width": 32}, "crop_size": 32}),
    ("CLIP", {"size": 32, "crop_size": 32, "do_convert_rgb": True}),
    ("ConvNext", {"size": 32}),
    ("ViT", {"size": 32, "crop_size": 24}),
]


def photos():
    for height, width in ((50, 97), (131, 90)):
        row, column, channel = np.indices((height, width, 3))
        yield Image.fromarray(((row * 7 + column * 13 + channel * 85) % 256).astype(np.uint8))


def summary(pixels):
    """The shape, and a sum that changes if any value changes or moves."""
    weights = np.cos(np.arange(pixels.size)).reshape(pixels.shape) + 0.1
    return [*pixels.shape, round(float((pixels * weights).sum()), 2)]


if __name__ == "__main__":
    import transformers

    rows = []
    for name, keys in PROCESSORS:
        folder = name.lower()
        module = importlib.import_module(
            f"transformers.models.{folder}.image_processing_pil_{folder}"
        )
        processor = getattr(module, f"{name}ImageProcessorPil").from_dict(NORMAL | keys)
        found = [summary(np.asarray(processor(photo)["pixel_values"][0])) for photo in photos()]
        rows.append(f"  {json.dumps(found)}")
    values = ",\n".join(rows)
    print(f'{{"transformers": "{transformers.__version__}", "values": [\n{values}\n]}}')
