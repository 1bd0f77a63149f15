"""What the files around a model say of its sizes. They are evidence for choosing shapes."""

import heapq
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from trtd.base.text import load_json

FILES = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
LARGEST_FILE = 16 << 20
METADATA = "the model's metadata"
_MOST_VALUES = 300_000  # The labels of ImageNet-21k take a quarter of it.
_MOST_FACTS, _DEEPEST, _LONGEST_KEY = 500, 3, 200


class Hints(Struct, frozen=True):
    facts: dict[str, dict[str, int]] = {}  # By file, then by dotted key.
    notes: tuple[str, ...] = ()


def folders_of(model: Path) -> list[Path]:
    """Its own, and its repository's root: Hugging Face keeps exports under `onnx/`."""
    above = (folder.parent for folder in model.parents[:2] if folder.name.lower() == "onnx")
    return [model.parent, *above]


def encoders_of(model: Path) -> list[Path]:
    """Where exporters put the encoder of a decoder, the likeliest first."""
    if "decoder" not in model.name:
        return []
    name = re.sub("_with_past|_merged", "", model.name).replace("decoder", "encoder")
    return [model.with_name(each) for each in dict.fromkeys([name, "encoder_model.onnx"])]


def table_in(content: bytes) -> dict[str, Any]:
    """Raises ValueError."""
    if not isinstance(table := load_json(content, _MOST_VALUES), dict):
        raise ValueError("it is not a JSON object")
    return table


def numbers_in(content: bytes) -> dict[str, int]:
    """The whole numbers and flags of a JSON object, by dotted key. Raises ValueError."""
    facts = _flatten(table_in(content), "", 0)
    return dict(heapq.nsmallest(_MOST_FACTS, facts, lambda fact: (fact[0].count("."), fact[0])))


def metadata_numbers(metadata: Mapping[str, str]) -> dict[str, int]:
    sides = re.findall(r"\d{1,5}", metadata.get("imgsz", ""))[:2]
    return {f"imgsz.{index}": int(side) for index, side in enumerate(sides)}


def _flatten(table: Mapping[str, object], prefix: str, depth: int) -> Iterator[tuple[str, int]]:
    for key, value in table.items():
        if isinstance(value, list) and len(value) == 2:
            value = dict(zip(("height", "width"), value, strict=True))
        if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value):
            value = int(value)
        if isinstance(value, int | float) and abs(value) < 2**31 and value == int(value):
            yield ascii(prefix + key)[1:-1][:_LONGEST_KEY], int(value)
        elif isinstance(value, dict) and depth < _DEEPEST:
            yield from _flatten(value, f"{prefix}{key}."[:_LONGEST_KEY], depth + 1 + key.count("."))
