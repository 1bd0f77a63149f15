import hashlib
import json
import os
import stat
import subprocess
import sys

from tests.harness import downloads, models

BARE_BUILD = os.path.join(os.path.dirname(models.__file__), "bare_build.py")


def test_minilm_with_two_profiles_gives_the_engines_of_a_bare_script(site, tmp_path):
    source = downloads.minilm()
    site.configure("""
        [build]
        workspace = "1GiB"
        [profiles.short]
        batch = [1, 4, 8]
        dims = { "seq*" = [1, 16, 32] }
        [profiles.long]
        batch = 1
        dims = { "seq*" = [64, 128, 512] }
    """)
    site.start()
    site.drop("text/minilm.onnx", source)
    site.wait("text/minilm")

    names = ("input_ids", "attention_mask", "token_type_ids")
    shapes = json.dumps({name: [[1, 1], [4, 16], [8, 32]] for name in names})
    bare = tmp_path / "bare.engine"
    subprocess.run([sys.executable, BARE_BUILD, source, bare, shapes, str(1 << 30)], check=True)
    short, long = (site.engine(f"text/minilm@{name}").read_bytes() for name in ("short", "long"))
    assert hashlib.sha256(short).digest() == hashlib.sha256(bare.read_bytes()).digest()
    assert (long[:4], long != short, site.builds_started) == (b"vtrt", True, 2)
    assert site.manifest("text/minilm@long")["inputs"][0]["range"]["max"] == [1, 512]


def test_resnet_and_squeezenet_build_with_no_configuration(site):
    site.config.unlink()
    for name in ("resnet50", "squeezenet"):
        site.drop(f"{name}.onnx", models.LIGHT / f"light_{name}.onnx")
    site.trtd("run", "--once", "--models", site.models)

    for name in ("resnet50", "squeezenet"):
        with open(site.trtd("path", name).stdout.strip(), "rb") as engine:
            assert engine.read(4) == b"vtrt"
    assert "the model's batch is fixed at 1" in site.row("resnet50")["notes"]
    assert "load only in TensorRT-RTX" in site.target()["notes"][0]


def test_external_data_in_a_subfolder_gives_the_same_engine_as_inline_weights(site):
    graph, weights = models.split_weights(models.scale_model(3), "weights/part.bin")
    site.drop("split/model.onnx", graph)
    site.drop("split/weights/part.bin", weights)
    site.drop("whole.onnx", models.scale_model(3))
    site.once()

    recipe = site.manifest("split/model")["recipe"]
    assert recipe["external"] == {"weights/part.bin": hashlib.sha256(weights).hexdigest()}
    assert site.engine("split/model").read_bytes() == site.engine("whole").read_bytes()


def test_a_decoder_builds_from_a_short_sidecar_and_from_the_suggested_one(site):
    site.drop("ours.onnx", models.decoder_model())
    site.drop(
        "ours.toml",
        """
        [profiles.default]
        batch = [1, 1, 4]
        dims.sequence_length = [1, 1, 16]
        dims.past_sequence_length = [0, 8, 64]
        dims."past_sequence_length + 1" = "past_sequence_length + sequence_length"
        """,
    )
    suggested = site.drop("suggested.onnx", models.decoder_model())
    site.drop("suggested.toml", site.trtd("inspect", suggested).stdout)
    site.once()

    shapes = site.manifest("ours")["recipe"]["shapes"]
    assert shapes["attention_mask"] == {"min": [1, 1], "opt": [1, 9], "max": [4, 80]}
    assert shapes["past_key_values.1.value"]["min"] == [1, 1, 0, 8]


def test_a_shape_tensor_builds_once_its_values_are_given(site):
    site.drop("grow.toml", "[build]\nauto_shapes = false")
    site.drop("grow.onnx", models.shape_tensor_model())
    site.once(expect=1)
    error = site.row("grow")["error"]
    assert 'input "size" is a shape tensor' in error

    site.drop("grow.toml", "[profiles.default]\n" + error.splitlines()[-1])
    site.once()
    site.drop(
        "grow.toml",
        "[profiles.default]\ninputs.size.values = { min = [1, 1], opt = [2, 4], max = [8, 8] }",
    )
    site.once()
    size = site.manifest("grow")["inputs"][1]
    assert (size["is_shape_tensor"], size["values"]["max"]) == (True, [8, 8])


def test_engines_are_readable_by_all_and_from_wherever_the_folder_is_mounted(site, tmp_path):
    model = models.scale_model()
    model.metadata_props.add(key="labels", value="cat,dog")
    site.drop("vision/a.onnx", model)
    site.trtd("run", "--once", umask=0o077)
    moved = site.engines.rename(tmp_path / "mounted")

    slot = moved / "default/vision/a@default"
    manifest = json.loads((slot / "manifest.json").read_text())
    content = (slot / manifest["main"]).read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    assert manifest["files"] == {"model.engine": {"size": len(content), "sha256": digest}}
    assert (manifest["schema"], manifest["kind"], manifest["verified"]) == (1, "plan", "header")
    assert manifest["metadata"] == {"labels": "cat,dog"}
    assert manifest["built_with"] == {"driver": None, "gpu": None}
    assert [(t["name"], t["dtype"], t["shape"]) for t in manifest["outputs"]] == [
        ("y", "float32", [-1, 64])
    ]
    files = list(slot.resolve().iterdir())
    folders = {p for path in (slot, *files) for p in path.parents if p.is_relative_to(moved)}
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o644}
    assert {stat.S_IMODE(path.stat().st_mode) for path in folders} == {0o755}
