"""Plans that need more than TensorRT's plain runtime go only to consumers that can load them."""

import pytest

from tests.exports.consumers import entry_of, exporter_of, yolo_model
from trtd.base.errors import ConfigError
from trtd.cli.delivery import Delivery
from trtd.controller.published import Publication
from trtd.recipes.settings import Settings
from trtd.store.layout import Slot

SLOT = Slot("default", "a", "default")
RECIPES = {
    "version_compatible": {"settings": Settings(version_compatible=True)},
    "plugins": {"plugins": ("0" * 64,)},
}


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

    with pytest.raises(ConfigError, match=f"built with {key}"):
        Delivery(tmp_path / "a.onnx", None, kind).check(entry.manifest.recipe)
    Delivery(tmp_path / "a.onnx", None, "plan").check(entry.manifest.recipe)


def test_build_refuses_before_it_builds(site):
    (plugin := site.root / "plugin.so").write_text("never loaded")
    site.configure(f'[build]\nplugins = ["{plugin}"]')
    model = site.drop("a.onnx", yolo_model())
    done = site.trtd("build", model, "--format=ultralytics", "--config", site.config, expect=2)
    assert "Ultralytics cannot load a plan that was built with plugins" in done.stderr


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
