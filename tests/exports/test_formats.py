"""The files of each format, and what happens to a folder of them."""

import contextlib
import json
import os
import shutil

import onnx
import onnxruntime
import pytest

from tests.exports.consumers import READERS, entry_of, read_nvinfer
from trtd.base.errors import TrtdError
from trtd.config.profiles import Range
from trtd.exports.files.folder import ExportFolder
from trtd.exports.formats import FORMATS
from trtd.store.layout import Slot
from trtd.store.manifest import Binding

each_kind = pytest.mark.parametrize("kind", FORMATS)


class Exported:
    """Each step is by a new `ExportFolder`, as after a restart."""

    def __init__(self, root):
        self.store, self.path = root / "store", root / "export"
        self.path.mkdir()

    def folder(self):
        folder = ExportFolder(self.path)
        folder.receipts.load()
        return folder

    def place(self, kind, plan=b"plan", name="a", **fields):
        entry = entry_of(self.store, plan, **fields)
        files = FORMATS[kind].files(name + FORMATS[kind].suffix, entry.manifest)
        self.folder().place(name, Slot("default", name, "default"), files, entry)
        self.warnings = " ".join(FORMATS[kind].warnings(entry.manifest))
        return self.path / files[-1].name

    def read(self, kind, **fields):
        return READERS[kind](self.place(kind, **fields))[0]


@pytest.fixture
def exported(tmp_path):
    return Exported(tmp_path)


def images(low, usual, high):
    return (Binding("images", "float32", (-1, 3, -1, -1), range=Range(low, usual, high)),)


@each_kind
@pytest.mark.parametrize("name", ["a", "v1..2.", "x.stripped", " é\n[property]\nonnx-file=%s"])
def test_any_name_leads_to_the_plan(exported, kind, name):
    facts, plan = READERS[kind](exported.place(kind, name=name))
    assert (plan, "onnx-file" in facts) == (b"plan", False)


def test_ultralytics_gets_the_metadata_as_text_with_the_sizes_that_were_built(exported):
    given = {"names": "{0: 'é\"\\n'}", "imgsz": "[640, 640]", "batch": "1", "task": "pose"}
    dynamic = images((1, 3, 32, 32), (1, 3, 64, 64), (8, 3, 96, 96))
    assert exported.read("ultralytics", inputs=dynamic, **given) == given
    assert exported.warnings.endswith("call it with imgsz=(64, 64).")
    fixed = exported.read("ultralytics", inputs=images(*[(4, 3, 32, 64)] * 3), **given)
    assert (fixed, exported.warnings) == (given | {"imgsz": "[32, 64]", "batch": "4"}, "")


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("ultralytics", {"inputs": (Binding("x", "float32", (1, 3, 8, 8)),)}, 'called "images"'),
        ("ultralytics", {"task": ""}, "has no task"),
        ("ultralytics", {"inputs": images((1, 3, 8, 8), (1, 3, 8, 8), (4, 3, 8, 8))}, "rect=False"),
        (
            "ultralytics",
            {"inputs": images((1, 3, 64, 64), (1, 3, 64, 96), (1, 3, 96, 96))},
            "imgsz=(64, 96), rect=False",
        ),
        ("onnxruntime", {"recipe": {"library": "11.0.1"}}, "links TensorRT 10"),
        ("onnxruntime", {"recipe": {"plugins": ("0",)}}, "trt_extra_plugin_lib_paths"),
        ("deepstream", {"recipe": {"plugins": ("0",)}}, "custom-lib-path"),
        ("deepstream", {"shape": (1, 300, 6)}, "of YOLO or of RT-DETR"),
        ("deepstream", {"inputs": (Binding("ids", "int64", (1, 8)),)}, "not a batch of images"),
        ("deepstream", {"names": "{0: 'a;b'}"}, "names were changed"),
        ("deepstream", {"gives": "float16"}, "16-bit outputs"),
    ],
)
def test_a_model_that_the_consumer_may_misread_gets_a_warning(exported, kind, fields, words):
    exported.place(kind, **fields)
    assert words in exported.warnings


@pytest.mark.parametrize(
    ("backend", "host", "provider", "architecture"),
    [
        ("tensorrt", {"capability": 89}, "TensorrtExecutionProvider", b"89"),
        ("tensorrt", {}, "TensorrtExecutionProvider", b"80+"),
        ("tensorrt-rtx", {"capabilities": "default"}, "NvTensorRTRTXExecutionProvider", b"80+"),
        ("tensorrt-rtx", {"capabilities": "86 89"}, "NvTensorRTRTXExecutionProvider", None),
    ],
)
def test_onnx_runtime_parses_the_wrapper(exported, backend, host, provider, architecture):
    dtypes = ("float16", "bfloat16", "int64", "int32", "uint8", "int8", "bool")
    inputs = tuple(Binding(f"é {dtype}", dtype, (-1, 2)) for dtype in dtypes)
    path = exported.place("onnxruntime", inputs=inputs, backend=backend, host=host)

    assert exported.warnings == ""
    onnx.checker.check_model(model := onnx.load(path))
    types = [each.type.tensor_type.elem_type for each in model.graph.input]
    assert types == [10, 16, 7, 6, 2, 3, 9]
    assert {each.key: each.value for each in model.metadata_props}["task"] == "detect"
    assert READERS["onnxruntime"](path)[0].get("hardware_architecture") == architecture
    assert READERS["onnxruntime"](path)[0]["source"] == provider.encode()
    # It has passed every check by then. A wrong type or attribute would be an INVALID_GRAPH.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*EPContext"):
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (str({n: f"kind {n}" for n in range(80)}), [f"kind {n}" for n in range(80)]),
        (json.dumps({10: "k", **dict.fromkeys(range(10), "🐈")}), [*"🐈" * 10, "k"]),
        (str(["a\nb", "", "c;d", "it's"]), ["a b", "1", "c,d", "it's"]),
        ("{0: 'a', 2: 'c'}", ["a", "1", "c"]),
        ("__import__('os').getcwd()", []),
        ("{10000000000: 'a'}", []),
        pytest.param("[" * 5000, [], id="nested"),
    ],
)
def test_deepstream_gets_one_label_for_each_class(exported, names, labels):
    properties = exported.read("deepstream", names=names)
    assert properties["labels"] == [[label] for label in labels]
    assert int(properties.get("num-detected-classes", 0)) == len(labels)
    assert ("no class names" in exported.warnings) == (not labels)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"network-type": "0", "infer-dims": "3;32;64", "batch-size": "1"}),
        ({"task": "classify"}, {"network-type": "1", "labels": [["cat", "dog"]]}),
        ({"task": "segment"}, {"network-type": "3"}),
        ({"task": "x\nnetwork-type=0"}, {"network-type": "100", "net-scale-factor": None}),
        (
            {"inputs": images((1, 3, 8, 8), (4, 3, 16, 24), (8, 3, 32, 32))},
            {"batch-size": "4", "infer-dims": "3;16;24"},
        ),
        (
            {"inputs": (Binding("x", "float32", (2, 16, 24, 1)),)},
            {"infer-dims": "1;16;24", "network-input-order": "1", "model-color-format": "2"},
        ),
    ],
)
def test_deepstreams_configuration_fits_the_model(exported, fields, expected):
    properties = exported.read("deepstream", **fields)
    assert {key: properties.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("fields", "keeps_ratio"),
    [
        ({"head": "RTDETRDecoder", "shape": (1, 300, 6)}, "0"),
        ({"names": str(list("abc")), "shape": (-1, 300, 7)}, "0"),
        ({"names": str(list("abc")), "shape": (-1, 7, 8400)}, "1"),
        ({"head": "Detect", "shape": (1, 300, 6)}, "1"),
        ({"args": "{'nms': True}", "shape": (1, 300, 6)}, "1"),
    ],
)
def test_deepstream_stretches_images_for_rt_detr_alone(exported, fields, keeps_ratio):
    properties = exported.read("deepstream", name="rtdetr", **fields)
    assert (properties["maintain-aspect-ratio"], exported.warnings) == (keeps_ratio, "")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_the_users_lines_outlast_new_versions_and_retirement(exported, line_end):
    path = exported.place("deepstream", b"one")
    assert "You must add a box parser" in path.read_text()
    path.write_bytes((path.read_bytes() + b"parse-bbox-func-name=Mine\n").replace(b"\n", line_end))
    exported.place("deepstream", b"two")
    exported.folder().withdraw("a")
    assert sorted(os.listdir(exported.path)) == [".trtd", "a.txt"]
    properties, plan = read_nvinfer(exported.place("deepstream", b"three"))
    assert (properties["parse-bbox-func-name"], plan) == ("Mine", b"three")


@each_kind
def test_only_what_trtd_wrote_is_replaced_or_removed(exported, kind):
    path = exported.place(kind)
    path.write_bytes(b"mine")
    with pytest.raises(TrtdError, match="has changed since trtd wrote it"):
        exported.place(kind, b"two")
    exported.folder().withdraw("a")
    with pytest.raises(TrtdError, match="is in the way"):
        exported.place(kind, b"two")
    assert (os.listdir(exported.path), path.read_bytes()) == ([path.name], b"mine")


@each_kind
def test_its_files_are_known_after_a_copy_or_the_loss_of_their_receipts(exported, kind):
    path = exported.place(kind, b"one")
    shutil.rmtree(exported.path / ".trtd")
    inode = path.stat().st_ino
    assert exported.place(kind, b"one").stat().st_ino == inode
    for file in exported.path.iterdir():
        os.utime(file, (0, 0))
    assert READERS[kind](exported.place(kind, b"two"))[1] == b"two"


def test_a_type_that_onnx_runtime_would_reject_is_refused(exported):
    with pytest.raises(TrtdError, match="Cast it in the model"):
        exported.place("onnxruntime", inputs=(Binding("x", "fp8", (1,)),))


def test_a_plan_stays_for_one_more_version(exported):
    for plan in (b"one", b"two", b"three", b"three"):
        exported.place("onnxruntime", plan)
    assert {path.read_bytes() for path in exported.path.glob("*.engine")} == {b"two", b"three"}


def test_a_damaged_engine_is_not_exported(exported):
    entry = entry_of(exported.store)
    entry.main.write_bytes(b"PLAN")
    files = FORMATS["onnxruntime"].files("a.onnx", entry.manifest)
    with pytest.raises(TrtdError, match="does not match its digest"):
        exported.folder().place("a", Slot("default", "a", "default"), files, entry)
    assert not list(exported.path.glob("[!.]*"))


@each_kind
@pytest.mark.parametrize("step", range(8))
def test_a_failure_at_any_rename_leaves_one_version_whole(exported, monkeypatch, kind, step):
    path, renames, replace = exported.place(kind, b"one", names="['one']"), [], os.replace

    def failing(*paths):
        if len(renames) == step:
            raise OSError
        renames.append(replace(*paths))

    with monkeypatch.context() as patch, contextlib.suppress(OSError):
        patch.setattr(os, "replace", failing)
        exported.place(kind, b"two", names="['two']")
    facts, plan = READERS[kind](path)
    names = str(facts) + str(onnx.load(path).metadata_props if kind == "onnxruntime" else "")
    assert f"'{plan.decode()}" in names
    assert READERS[kind](exported.place(kind, b"three"))[1] == b"three"
    exported.folder().withdraw("a")
    assert os.listdir(exported.path) == []
