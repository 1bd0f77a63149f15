"""The key changes with anything that can change the engine, and with nothing else."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from trtd.base.precisions import PRECISIONS
from trtd.config.build import BuildConfig
from trtd.config.decoder import decode
from trtd.config.profiles import Range
from trtd.models.info import ModelInfo
from trtd.recipes.partitions import partition_of
from trtd.recipes.recipe import Partition, Recipe
from trtd.recipes.settings import Settings, effective

INFO = ModelInfo(
    (), (), 17, {}, {}, frozenset(), "float32", {"Mul": True, "Add": True, "No": False}
)
DIGESTS = {Path("/a.npz"): "a" * 64, Path("/copy.npz"): "a" * 64, Path("/b.npz"): "b" * 64}
PINNED = Recipe(
    format=1,
    model="0" * 64,
    external={"weights.bin": "1" * 64},
    shapes={"x": Range((1, 3), (2, 3), (4, 3))},
    settings=Settings(precision="fp16", workspace=1 << 30),
    converters={"trtd": "1", "onnx": "1.19.1"},
    backend="tensorrt",
    library="10.13.3.9",
    cuda=12,
    host={"os": "linux", "cpu": "x86_64", "gpu": "NVIDIA L4", "capability": 89},
)

# For each key: its distinct meanings, each with its spellings. None leaves the key out.
MEANINGS = {
    "keep_fp32": [[None, [], ["No"]], [["Mul"], ["Mul", "No"]], [["Mul", "Add"], ["Add", "Mul"]]],
    "calibration": [
        [{"data": "a.npz"}, {"data": "copy.npz", "method": "MinMax"}],
        [{"data": "a.npz", "method": "entropy"}],
        [{"data": "b.npz"}],
    ],
    "fallback_precision": [["fp32"], [None, "fp16", "FP16"], ["bf16"]],
    "io_precision": [[None, "fp32"], ["fp16"]],
    "precision_search": [[None, True], [False]],
    "precision_search_timeout": [[None, "1h"]],
    "workspace": [[None], ["1GiB", "1024M", "1 GB", 1 << 30], ["2GiB"]],
    "tune": [[None, "limited_workspace"], ["off", "OFF"], ["fastest"]],
    "tf32": [[None, True], [False]],
    "sparse_weights": [[None, False], [True]],
    "tactic_sources": [
        [None, []],
        [["+cudnn"], ["+CUDNN"], ["-cudnn", "+cudnn"]],
        [["-cudnn"]],
        [["+cudnn", "-cublas"], ["-cublas", "+cudnn"]],
    ],
    "compute_capabilities": [[None, []], [[86, 89], ["8.9", "sm_86"]], [[86]]],
    "hardware_compatibility": [[None, "none"], ["ampere_plus"], ["same_compute_capability"]],
    "version_compatible": [[None, False], [True]],
    "verify": [[None, {"min_cosine": 0.5}, {"data": "b.npz"}]],
    "fixed": [[None, {}], [{"a": True, "b": 2}, {"b": 2, "a": True}], [{"a": False}]],
    "repair": [[None, True], [False]],
    "integer_inputs": [[None, []], [["x"]]],
    "dynamic_batch": [[None, False], [True]],
    "combine_profiles": [[None, True, False]],  # The profiles themselves are in the key.
    "auto_shapes": [[None, True, False]],
    "on_demand": [[None, True, False]],
    "on_demand_profiles": [[None, 2]],
    "on_demand_max_elements": [[None, 1000]],
    "on_interface_change": [[None, "publish", "hold"]],
}
choices = st.fixed_dictionaries({key: st.integers(0, len(m) - 1) for key, m in MEANINGS.items()})


def key_of(table):
    build = decode(
        {k: v for k, v in table.items() if v is not None}, BuildConfig, "a.toml", Path("/")
    )
    settings, partition = (
        effective(build, INFO, DIGESTS)[0],
        partition_of(build, INFO, DIGESTS),
    )
    return structs.replace(PINNED, settings=settings, partition=partition).key


def spelt(data, meanings):
    order = data.draw(st.permutations(list(meanings)))
    table = {key: data.draw(st.sampled_from(MEANINGS[key][meanings[key]])) for key in order}
    return key_of({"precision": "int8", **table})


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(choices, st.sampled_from(list(MEANINGS)), st.data())
def test_two_tables_share_a_key_exactly_when_they_mean_the_same(meanings, key, data):
    other = {**meanings, key: data.draw(st.integers(0, len(MEANINGS[key]) - 1))}
    assert (spelt(data, meanings) == spelt(data, other)) == (meanings == other)


def test_the_property_covers_every_setting():
    tested_below = {"precision", "optimization_level", "plugins", "partition", "cpu_nodes"}
    tested_below |= {"weights_only"}
    assert set(BuildConfig.__struct_fields__) == MEANINGS.keys() | tested_below


def test_precision_and_level_are_in_the_key_and_an_explicit_level_beats_the_preset():
    tables = [{"precision": p, "calibration": {"data": "a.npz"}} for p in PRECISIONS]
    tables += [{"precision": p, "weights_only": True} for p in ("int8", "fp8")]
    tables += [{"optimization_level": level} for level in (0, 1, 2, 4, 5)]

    assert len(set(map(key_of, tables))) == len(tables)
    assert key_of({"tune": "off", "optimization_level": 5}) == key_of({"tune": "fastest"})
    assert key_of({"precision": "FP32", "optimization_level": 3}) == key_of({})


def test_how_a_model_is_cut_is_in_the_key_only_if_it_is_cut():
    cut = {"partition": True}
    tables = [{}, cut, {**cut, "cpu_nodes": ["Mul"]}, {**cut, "cpu_nodes": ["Mul", "Add"]}]
    tables += [{**cut, "verify": {"data": name}} for name in ("a.npz", "b.npz")]

    assert len(set(map(key_of, tables))) == len(tables)
    assert key_of({"partition": False, "cpu_nodes": ["Mul"]}) == key_of({})
    assert key_of({**cut, "cpu_nodes": ["Add", "No", "Mul"]}) == key_of(tables[3])
    assert key_of({**cut, "verify": {"data": "copy.npz", "min_cosine": 0.5}}) == key_of(tables[4])


@pytest.mark.parametrize(
    "change",
    [
        {"model": "2" * 64},
        {"external": {"other.bin": "1" * 64}},
        {"shapes": {"x": Range((1, 3), (3, 3), (4, 3))}},
        {"values": {"size": Range((1,), (1,), (1,))}},
        {"plugins": ("3" * 64,)},
        {"converters": {"trtd": "2", "onnx": "1.19.1"}},
        {"backend": "tensorrt-rtx"},
        {"library": "10.13.3.10"},
        {"cuda": 13},
        {"partition": Partition(revision=1)},
        {"host": {**PINNED.host, "gpu": "NVIDIA L40"}},
    ],
)
def test_every_other_field_is_in_the_key(change):
    assert structs.replace(PINNED, **change).key != PINNED.key


def test_a_pinned_recipe_has_a_pinned_key():
    """If this fails, an upgrade of trtd would rebuild every engine of every user."""
    assert PINNED.key == "7dd663e1f6ad98953be355c4262d270877ceb213f5c658f9ab395201086a7b58"
