"""Reads exported files by each consumer's rules, and makes entries to export."""

import configparser
import json
import pkgutil

import onnx

from tests.harness.models import scale_model
from tests.harness.site import sha256
from trtd.config.decoder import decode
from trtd.config.exports import AnyExport
from trtd.exports import EXPORTERS
from trtd.recipes.recipe import Recipe
from trtd.store.entries import Entry
from trtd.store.layout import Layout
from trtd.store.manifest import Binding, Manifest, StoredFile

IMAGES = Binding("images", "float32", (1, 3, 32, 64))
METADATA = {"task": "detect", "names": "{0: 'cat', 1: 'dog'}"}


def yolo_model(factor=2, **metadata):
    model = scale_model(factor, (1, 3, 32, 64))
    model.graph.input[0].name = model.graph.node[0].input[0] = "images"
    onnx.helper.set_model_props(model, METADATA | metadata)
    return model


def entry_of(
    folder,
    plan=b"plan",
    inputs=(IMAGES,),
    backend="tensorrt",
    host=None,
    gives="float32",
    shape=(-1, 6),
    recipe=None,
    **metadata,
):
    (folder := folder / sha256(plan)).mkdir(parents=True, exist_ok=True)
    (folder / "model.engine").write_bytes(plan)
    manifest = Manifest(
        key="0" * 64,
        kind="plan",
        main="model.engine",
        files={"model.engine": StoredFile(len(plan), sha256(plan))},
        inputs=inputs,
        outputs=(Binding("y", gives, shape),),
        metadata=METADATA | metadata,
        built_at="",
        build_seconds=0,
        recipe=Recipe(
            format=1,
            model="",
            backend=backend,
            host=host or {},
            **{"library": "10.16"} | (recipe or {}),
        ),
    )
    return Entry(f"key/{folder.name}", folder, manifest)


def read_ultralytics(path):
    content = path.read_bytes()
    end = 4 + int.from_bytes(content[:4], "little")
    return json.loads(content[4:end]), content[end:]


def read_wrapper(path):
    (node,) = onnx.load_model_from_string(path.read_bytes()).graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    relative = attributes["ep_cache_context"].decode()
    assert (attributes["embed_mode"], ".." in relative, "/" in relative) == (0, False, False)
    return attributes, (path.parent / relative).read_bytes()


def read_nvinfer(path):
    """Its properties, with its labels under "labels", and its plan."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(path.read_text())
    properties = dict(parser["property"])
    lines = (path.parent / properties["labelfile-path"]).read_bytes().decode().split("\n")
    properties["labels"] = [line.split(";") for line in lines if line]
    return properties, (path.parent / properties["model-engine-file"]).read_bytes()


READERS = {"ultralytics": read_ultralytics, "onnxruntime": read_wrapper, "deepstream": read_nvinfer}


def exporter_of(kind, root, **keys):
    """As a daemon that has just started has it."""
    (layout := Layout(root / "engines", root / "state")).prepare()
    folder = {"repository" if kind == "triton" else "directory": "export"}
    export = decode({"kind": kind, **folder, **keys}, AnyExport, "trtd.toml", root)
    exporter = pkgutil.resolve_name(EXPORTERS[kind])(export, layout)
    exporter.prepare()
    return exporter
