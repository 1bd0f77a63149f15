"""docs/configuration.md agrees with the schema."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import msgspec
import pytest
from msgspec import structs

from trtd.config.build import BuildConfig
from trtd.config.decoder import decode
from trtd.config.profiles import Profile
from trtd.config.schema import Audio, Config, Images
from trtd.models.info import ModelInfo
from trtd.recipes.settings import effective

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
FILLED_IN_BY_LOADING = ("engines_dir", "state_dir")
LISTED_ONCE = (BuildConfig, Profile, Images, Audio)


def documented():
    """Each key's cells for its type and its default."""
    for section in PAGE.read_text().partition("\n## Keys\n")[2].split("\n### ")[1:]:
        header = re.match(r"`\[+(\w+)", section)
        for key, *cells in re.findall(r"(?m)^\| `(\S+)` \| (.+?) \| (.+?) \| .+ \|$", section):
            yield f"{header[1]}.{key}" if header else key, cells


def types_in(kind):
    yield kind
    if get_origin(kind) is not Annotated:
        for inner in get_args(kind):
            yield from types_in(inner)


def fields_of(schema, prefix=""):
    for field in structs.fields(schema):
        tables = [t for t in types_in(field.type) if hasattr(t, "__struct_fields__")]
        if not tables or (prefix and tables[0] in LISTED_ONCE):
            yield prefix + field.name, field
        else:
            for table in tables:
                yield from fields_of(table, f"{prefix}{field.name}.")


def choices_of(key):
    """Of every table that has the key, since each kind of export is a table of its own."""
    kinds = (t for name, field in fields_of(Config) if name == key for t in types_in(field.type))
    return [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]


def default_of(field):
    return field.default_factory() if callable(field.default_factory) else field.default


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


ROWS, FIELDS = dict(documented()), dict(fields_of(Config))


def test_the_page_has_every_key_and_no_other():
    assert ROWS.keys() == FIELDS.keys()


def test_the_page_on_samples_has_every_key_of_images_and_no_other():
    section = PAGE.with_name("samples.md").read_text().partition("\n## Images\n")[2]
    table = section.partition("\n| Key |")[2].partition("\n\n")[0]
    cells = re.findall(r"(?m)^\| (.+?) \|", table)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == set(Images.__struct_fields__)


@pytest.mark.parametrize("key", FIELDS)
def test_a_keys_choices_and_default_are_the_schemas(key):
    (kind, default), field = ROWS[key], FIELDS[key]
    is_build = key == f"build.{field.name}"
    if choices := choices_of(key):
        assert re.findall(r'`"(.+?)"`', kind) == choices
    assert (default == "required") == (field.required and key not in FILLED_IN_BY_LOADING)

    if written := re.fullmatch(r"`([^`]+)`", default):
        alone = msgspec.defstruct("Alone", [("value", field.type)])
        value = decode(tomllib.loads(f"value = {written[1]}"), alone, key, Path()).value
        if is_build:
            assert in_effect(BuildConfig(**{field.name: value})) == in_effect(BuildConfig())
        else:
            assert value == default_of(field)
    elif not field.required:  # Words may stand only for "not set".
        assert default_of(field) in (None, "", {}, BuildConfig())
        assert not is_build or in_effect(BuildConfig()).get(field.name) in (None, ())
