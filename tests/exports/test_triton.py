"""What the real command puts in a Triton repository."""

import os
import shutil
import subprocess

import pytest
from onnx import helper

from tests.exports.repository import complaint, no_problem, problem, tensors
from tests.harness.models import model_of, scale_model, shape_tensor_model, tensor

SHAPE_VALUES = """[profiles.default]
inputs.size.values = { min = [1, 1], opt = [2, 2], max = [4, 4] }
"""


def test_each_kind_of_model_gets_a_configuration_in_tritons_schema(site, repository):
    site.configure(repository.table())
    flip = helper.make_node("Transpose", ["x"], ["y"])
    site.drop("static.onnx", scale_model(2, (3, 64)))
    site.drop("vision/batched.onnx", scale_model())
    site.drop(
        "flip/1/model.onnx", model_of([flip], [tensor("x", ["n", 4])], [tensor("y", [4, "n"])])
    )
    site.drop("expand.onnx", shape_tensor_model())
    site.drop("expand.toml", SHAPE_VALUES)
    site.trtd("run", "--once", umask=0o077)

    assert repository.models() == ["expand", "flip", "static", "vision__batched"]
    configs = {name: repository.config(name) for name in repository.models()}
    assert all((c.name, c.platform) == (name, "tensorrt_plan") for name, c in configs.items())
    found = {n: (c.max_batch_size, *tensors([*c.input, *c.output])) for n, c in configs.items()}
    assert found == {
        "static": (0, ("x", "TYPE_FP32", [3, 64]), ("y", "TYPE_FP32", [3, 64])),
        "vision__batched": (8, ("x", "TYPE_FP32", [64]), ("y", "TYPE_FP32", [64])),
        "flip": (0, ("x", "TYPE_FP32", [-1, 4]), ("y", "TYPE_FP32", [4, -1])),
        "expand": (
            0,
            ("x", "TYPE_FP32", [1, 1]),
            ("size", "TYPE_INT64", [2]),
            ("y", "TYPE_FP32", [-1, -1]),
        ),
    }
    assert [binding.is_shape_tensor for binding in configs["expand"].input] == [False, True]
    assert repository.plan("static", 1) == site.engine("static").read_bytes()
    assert {path.stat().st_mode & 0o777 for path in repository.path.rglob("*")} == {0o644, 0o755}


def test_version_numbers_only_rise(site, repository):
    site.configure(repository.table(keep=2))
    site.drop("a.onnx", scale_model(2))
    site.start()
    repository.until("a", [1])
    first = repository.plan("a", 1)
    site.drop("a.onnx", scale_model(3))
    repository.until("a", [1, 2])

    site.trtd("rollback", "a")
    repository.until("a", [2, 3])
    assert repository.plan("a", 3) == first != repository.plan("a", 2)

    site.stop()
    shutil.rmtree(site.state)
    site.trtd("run", "--once")
    assert repository.versions("a") == [2, 3]

    shutil.rmtree(repository.path)
    site.trtd("run", "--once")
    assert repository.versions("a") == [4]

    shutil.rmtree(site.engines)
    assert repository.plan("a", 4) == first
    site.trtd("run", "--once")
    assert repository.versions("a") == [4, 5]


def test_a_users_files_outlast_publishing_pruning_and_retirement(site, repository):
    theirs = {"a/config.pbtxt": "max_batch_size: 2", "a/labels.txt": "cat"}
    for name, text in theirs.items():
        (repository.path / name).parent.mkdir(parents=True, exist_ok=True)
        (repository.path / name).write_text(text)
    site.configure(repository.table(keep=1))
    site.drop("a.onnx", scale_model(2))
    site.drop("b.onnx", scale_model(2))
    site.start()
    repository.until("a", [1])
    repository.until("b", [1])
    site.drop("a.onnx", scale_model(3))
    repository.until("a", [2])

    (site.models / "a.onnx").unlink()
    (site.models / "b.onnx").unlink()
    site.trtd("gc", "--retire")
    site.eventually(lambda: repository.models() == ["a"] and repository.versions("a") == [])
    files = [path for path in repository.path.rglob("*") if path.is_file()]
    assert {str(path.relative_to(repository.path)): path.read_text() for path in files} == theirs

    site.drop("b.onnx", scale_model(2))
    repository.until("b", [2])


def test_a_configuration_follows_the_engine_until_a_user_edits_it(site, repository):
    site.configure(repository.table(), rescan="200ms")
    site.drop("a.onnx", scale_model())
    site.start()
    repository.until("a", [1])
    site.drop("a.toml", "profiles.default.batch = [1, 4, 16]")
    site.eventually(lambda: repository.config("a").max_batch_size == 16)

    path = repository.path / "a/config.pbtxt"
    path.write_text(edited := path.read_text() + "dynamic_batching {}\n")
    site.drop("a.toml", "profiles.default.batch = [1, 4, 32]")
    repository.until("a", [1, 2, 3])
    site.eventually(lambda: len(site.events("exported")) == 3)
    assert path.read_text() == edited

    site.drop("a.onnx", scale_model(shape=("batch", 32)))
    site.until("a", held=True)
    site.trtd("accept", "a")
    problem(site, "config.pbtxt is yours", 'input "x" has the shape [-1, 64]')
    assert repository.versions("a") == [1, 2, 3]

    path.unlink()
    site.configure(repository.table('config.a = "dynamic_batching {}"\nconfig.typo = ""'))
    site.trtd("reload")
    site.wait("--exported")
    config = repository.config("a")
    assert (config.max_batch_size, config.input[0].dims) == (32, [32])
    assert (config.HasField("dynamic_batching"), repository.versions("a")) == (True, [2, 3, 4])
    site.eventually(lambda: '"typo" in config matches no model' in str(site.status()["notes"]))


def test_a_colliding_newcomer_is_refused_until_a_reload_names_it(site, repository):
    site.configure(repository.table())
    site.drop("x/y.onnx", scale_model(2))
    site.start()
    repository.until("x__y", [1])
    site.drop("x__y.onnx", scale_model(3))
    site.until("x__y", state="ready")
    problem(site, '"x/y@default", "x__y@default" would share the Triton name "x__y"')

    site.configure(repository.table('names = { x__y = "other", typo = "unused" }'))
    site.trtd("reload")
    repository.until("other", [1])
    no_problem(site)
    assert repository.versions("x__y") == [1]
    assert repository.plan("x__y", 1) == site.engine("x/y").read_bytes()
    assert any('"typo" in names matches no model' in note for note in site.status()["notes"])


def test_engines_that_triton_cannot_load_are_refused_by_backend(site, repository):
    targets = '[targets.rtx]\n[targets.cpu]\nbackend = "onnxruntime"\n'
    of_rtx = repository.table(target="rtx", allow_rtx=False)
    site.configure(targets + of_rtx + repository.table(target="cpu", repository="other"))
    site.drop("a.onnx", scale_model())
    said = complaint(site)

    assert "tensorrt-rtx built this one" in said
    assert "allow_rtx = true" in said
    assert 'onnxruntime made an engine of kind "onnx"' in said
    assert repository.models() == os.listdir(site.root / "other") == []


def test_staging_moves_to_the_repositorys_mount_or_says_why_it_cannot(site, repository):
    def mounting(folder):
        script = 'mount --bind "$0" "$0" && exec "$@"'
        return ["unshare", "-Urm", "sh", "-c", script, folder]

    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces (unshare -Urm)")
    site.configure(repository.table())
    site.drop("a.onnx", scale_model())
    repository.path.mkdir(parents=True)
    assert "a mount of its own" in complaint(site, prefix=mounting(repository.path))
    assert repository.models() == []

    staging = repository.path.parent / ".trtd-staging"
    (staging / "0123456789abcdef").mkdir(parents=True)  # As a crash would leave it.
    site.trtd("run", "--once", prefix=mounting(repository.path.parent))
    assert (repository.versions("a"), os.listdir(staging)) == ([1], [])
