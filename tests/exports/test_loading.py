"""Plans that need more than TensorRT's plain runtime go only to consumers that can load them."""

import pkgutil

import pytest

from tests.exports.consumers import entry_of
from trtd.base.errors import ConfigError
from trtd.cli.delivery import Delivery
from trtd.config import exports
from trtd.controller.published import Publication
from trtd.exports import EXPORTERS
from trtd.recipes.settings import Settings
from trtd.store.layout import Layout, Slot

SLOT = Slot("default", "a", "default")
RECIPES = {
    "version_compatible": {"settings": Settings(version_compatible=True)},
    "plugins": {"plugins": ("0" * 64,)},
}


def exporter_of(kind, root):
    (layout := Layout(root / "engines", root / "state")).prepare()
    is_triton = kind == "triton"
    table = exports.TritonExport if is_triton else exports.FileExport
    export = table(kind, root / "export", allow_rtx=True)
    exporter = pkgutil.resolve_name(EXPORTERS[kind])(export, layout)
    exporter.prepare()
    return exporter


@pytest.mark.parametrize(
    ("kind", "backend", "key"),
    [
        ("ultralytics", "tensorrt", "version_compatible"),
        ("ultralytics", "tensorrt", "plugins"),
        ("onnxruntime", "tensorrt", "version_compatible"),
        ("onnxruntime", "tensorrt-rtx", "plugins"),
        ("deepstream", "tensorrt", "version_compatible"),
    ],
)
def test_an_export_and_build_refuse_what_the_consumer_cannot_load(tmp_path, kind, backend, key):
    entry = entry_of(tmp_path / "store", backend=backend, recipe=RECIPES[key])
    assert f"built with {key}" in str(exporter_of(kind, tmp_path).why_refused("a", entry.manifest))

    delivery = Delivery(tmp_path / "a.onnx", f"{tmp_path}/out/", kind)
    with pytest.raises(ConfigError, match=f"built with {key}"):
        delivery.deliver(entry, "a", is_one_of_several=False)
    assert not (tmp_path / "out").exists()
    assert delivery._replace(format="plan").deliver(entry, "a", is_one_of_several=False)


@pytest.mark.parametrize(
    ("kind", "key", "option"),
    [
        ("triton", "version_compatible", "tensorrt,version-compatible=true"),
        ("triton", "plugins", "tensorrt,plugins="),
        ("onnxruntime", "plugins", "trt_extra_plugin_lib_paths"),
        ("deepstream", "plugins", "custom-lib-path"),
    ],
)
def test_a_consumer_that_needs_an_option_gets_the_plan_with_a_note(tmp_path, kind, key, option):
    entry, exporter = entry_of(tmp_path / "store", recipe=RECIPES[key]), exporter_of(kind, tmp_path)
    assert exporter.why_refused("a", entry.manifest) is None
    exporter.place("a", Publication(SLOT, entry, "new"))
    assert option in " ".join(exporter.notes([SLOT]))
