"""Triton never gets a version with a configuration that does not fit it, whoever wrote either."""

import ctypes
import itertools
import os
from types import SimpleNamespace

import pytest

from tests.exports.consumers import entry_of, exporter_of
from tests.exports.repository import Repository, parse, schema
from tests.exports.test_triton_files import dies_at
from trtd.base.errors import TrtdError
from trtd.config import exports
from trtd.config.profiles import Range
from trtd.controller.published import Publication
from trtd.store.layout import Slot
from trtd.store.manifest import Binding

SLOT = Slot("default", "a", "default")
TENSORS = 'input [{ name: "x" data_type: TYPE_FP32 dims: [4] }] output { name: "y" dims: 6 }'


class Model:
    """The Triton model "a". Each plan is the text of its input's width."""

    def __init__(self, root):
        self.root, self.path = root, root / "export/a"
        self.seen = Repository(None, root / "export")

    def place(self, width=4, **keys):
        shapes = Range((1, width), (1, width), (8, width))
        inputs = (Binding("x", "float32", (-1, width), range=shapes),)
        entry = entry_of(self.root / "store", b"%d" % width, inputs)
        exporter = exporter_of("triton", self.root, **keys)
        exporter.place("a", Publication(SLOT, entry, f"{entry.id}@0"))

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def served_widths(self):
        versions, policy = self.seen.versions("a"), self.seen.config("a").version_policy
        served = versions if policy.HasField("all") else policy.specific.versions or versions[-1:]
        return {int(self.seen.plan("a", number)) for number in served}


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


@pytest.mark.parametrize("name", ["1/model.onnx", "7/model.plan", "0/model.py"])
def test_a_version_of_the_users_own_is_not_overtaken(model, name):
    model.write(name, "mine")
    with pytest.raises(TrtdError, match="is in the way, and is not trtd's"):
        model.place()
    assert os.listdir(model.path) == [name[0]]
    assert exporter_of("triton", model.root).exported() == {}


def test_a_version_that_the_user_adds_later_is_not_overtaken_either(model):
    model.place()
    (model.path / "1/trtd.json").unlink()
    model.place()
    model.write("3/model.onnx", "mine")
    with pytest.raises(TrtdError, match="a/3 is in the way"):
        model.place()
    assert model.seen.versions("a") == [1, 2, 3]


def test_the_exports_config_is_merged_into_the_generated_one(model):
    extra = r"""
        max_batch_size: 4  # A comment, with { and ".
        dynamic_batching < preferred_batch_size: [2, 4]; >
        output [{ name: 'y', label_filename: "la\"bels" '\303\251.txt' }]
        instance_group [{ count: 2 }, { gpus: [1] }]
        parameters { key: "a#b" value: { string_value: "1" } }
    """
    every = 'parameters { key: "c" value { string_value: "2" } } max_batch_size: 2'
    model.place(config={"*": every, "a.onnx": extra, "b": "max_batch_size: 99"}, gpus=[0])

    assert model.seen.config("a") == parse(r"""
        name: "a" platform: "tensorrt_plan" max_batch_size: 4
        input { name: "x" data_type: TYPE_FP32 dims: 4 }
        output { name: "y" data_type: TYPE_FP32 dims: 6 label_filename: "la\"belsé.txt" }
        dynamic_batching { preferred_batch_size: [2, 4] }
        instance_group [{ kind: KIND_GPU gpus: 0 count: 2 }, { kind: KIND_GPU gpus: 1 }]
        parameters { key: "a#b" value { string_value: "1" } }
        parameters { key: "c" value { string_value: "2" } }
    """)
    model.place(config={"a": "max_batch_size: 0"})
    assert model.seen.config("a").input[0].dims == [-1, 4]
    with pytest.raises(TrtdError, match=r"export's config does not fit.*at most 8"):
        model.place(config={"a": "max_batch_size: 9"})
    with pytest.raises(TrtdError, match="preferred_batch_size of 2 is above"):
        model.place(config={"a": "max_batch_size: 0 dynamic_batching { preferred_batch_size: 2 }"})


def test_config_takes_every_field_of_tritons_schema():
    assert {*exports.TRITON_FIELDS} >= {*schema()["ModelConfig"].DESCRIPTOR.fields_by_name}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", None),
        (TENSORS, None),
        (f'name: "\\141" backend: "tensorrt" max_batch_size: 8 {TENSORS}', None),
        ('input { name: "x" dims: [2, -1] }', None),
        ('max_batch_size: 2 input { name: "x" dims: [2, 2] reshape { shape: 4 } }', None),
        ('max_batch_size: 2 input { name: "x" dims: 5 }', "has the shape [-1, 5]"),
        ('input { name: "x" dims: [9, 4] }', "has the shape [9, 4]"),
        ('max_batch_size: 2 output { name: "y" dims: [1, 6] }', "has the shape [-1, 1, 6]"),
        (TENSORS.replace("FP32", "FP16"), "is TYPE_FP16"),
        (TENSORS.replace('"y"', '"z"'), 'has the output "z"'),
        ("max_batch_size: 16", "takes at most 8"),
        ("max_batch_size: 2 dynamic_batching { preferred_batch_size: 4 }", "preferred_batch_size"),
        ('platform: "onnxruntime_onnx"', "its platform"),
        ('name: "b"', "its name"),
        ('instance_group { profile: ["0", "1"] }', "the profile 1"),
        ("max_batch_size 8", "line 1 is not valid"),
        pytest.param("input {" * 5000, "line 1 is not valid", id="nested"),
    ],
)
def test_a_users_file_is_checked_against_the_plan(model, text, words):
    model.write("config.pbtxt", text)
    if words:
        with pytest.raises(TrtdError, match="is yours, and does not fit") as refusal:
            model.place()
        assert words in str(refusal.value)
    else:
        model.place()
    assert model.seen.versions("a") == ([] if words else [1])
    assert (model.path / "config.pbtxt").read_text() == text


def test_a_policy_that_names_an_older_version_holds_back_a_plan_of_another_shape(model):
    keys = {"config": {"a": "version_policy { specific { versions: 1 } }"}}
    model.place(4, **keys)
    with pytest.raises(TrtdError, match="serves version 1"):
        model.place(5, **keys)
    assert model.seen.config("a").input[0].dims == [-1, 4]


@pytest.mark.parametrize("case", ["plain", "labels", "no exchange", "all versions"])
def test_a_crash_never_leaves_a_version_with_anothers_configuration(tmp_path, monkeypatch, case):
    keys = {"config": {"a": "version_policy { all {} }"}} if case == "all versions" else {}
    if case == "no exchange":  # As on NFS.
        monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(renameat2=lambda *_: -1))
    shown = set()
    for step in itertools.count():
        (model := Model(tmp_path / str(step))).place(4, **keys)
        if case == "labels":
            model.write("labels.txt", "mine")
        died = dies_at(step, lambda: model.place(5, **keys))

        shown.add(width := model.seen.config("a").input[0].dims[-1])
        assert model.served_widths() == {width}, step
        model.place(5, **keys)
        assert model.served_widths() == {5}
        assert not model.seen.config("a").version_policy.HasField("specific")
        assert len(model.seen.versions("a")) == (1 if keys else 2)
        assert (model.path / "labels.txt").exists() == (case == "labels")
        if not died:
            break
    assert shown == {4, 5}
