"""What names mean, to the daemon and its children alike."""

import re
from fnmatch import fnmatchcase

# In the name of a first axis that counts something other than samples.
NOT_A_BATCH = re.compile(r"seq|time|len|token|node|edge|point|frame|sample|patch|height|width")
AXIS_PLACEHOLDERS = ("?", "-1")  # What exporters call any dynamic axis.
# `mask_positions` holds places, and `masked_image` an image.
# `mask_index` is ONNX Runtime's name for a mask.
_MASK = re.compile(r"mask(?!ed|.*(ind(?!ow)|idx|pos))|^mask_index$")


def is_mask(input_name: str) -> bool:
    return bool(_MASK.search(input_name.lower()))


def matches(name: str, pattern: str) -> bool:
    """`*` crosses `/`, and a name with glob characters in it always matches itself."""
    return (
        name == pattern
        or fnmatchcase(name, pattern)
        or ("**/" in pattern and fnmatchcase(name, pattern.replace("**/", "")))
    )
