"""The manual's lists of commands and keys agree with their definitions."""

import re
import tomllib
from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from tests.manual import references
from tests.manual.references.keys import keys_of
from trtd.config.build import BuildConfig
from trtd.config.decoder import decode
from trtd.models.info import ModelInfo
from trtd.recipes.settings import effective


def test_the_generated_lists_are_up_to_date():
    for page, text in references.pages():
        assert page.read_text().splitlines() == text.splitlines(), "Run `make docs`."


def in_effect(build):
    """What a `[build]` table comes to, since its own defaults are all None."""
    info = ModelInfo((), (), 17, {}, {}, frozenset(), "float32", {})
    return structs.asdict(effective(build, info, {})[0]) | {
        "plugins": build.plugins or (),
        "partition": bool(build.partition),
        "cpu_nodes": build.cpu_nodes or (),
        "on_demand_profiles": build.most_learned,
        "on_demand_max_elements": build.most_elements,
        "on_interface_change": build.holds_interface,
    }


@pytest.mark.parametrize("key", list(keys_of(BuildConfig)), ids=lambda key: key.name)
def test_the_stated_default_of_a_build_key_is_the_one_in_effect(key):
    if written := re.fullmatch(r"`([^`]+)`", key.stated_default):
        alone = msgspec.defstruct("Alone", [("value", key.field.type)])
        value = decode(tomllib.loads(f"value = {written[1]}"), alone, key.name, Path()).value
        assert in_effect(BuildConfig(**{key.name: value})) == in_effect(BuildConfig())
    else:  # Words may stand only for "not set".
        assert in_effect(BuildConfig()).get(key.name) in (None, (), {})
