"""What rebuilds, and what does not."""

import os
import shutil

from tests.harness.models import scale_model, split_weights
from tests.harness.site import sha256


def rewrite_in_disguise(path, content):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    after = path.stat()
    assert (after.st_ino, after.st_size) == (before.st_ino, before.st_size)


def test_new_weights_under_the_same_name_size_and_time_rebuild(site):
    path = site.drop("a.onnx", scale_model(2))
    site.start().wait()
    old = site.engine("a").read_bytes()

    rewrite_in_disguise(path, scale_model(3).SerializeToString())
    site.eventually(lambda: site.manifest("a")["recipe"]["model"] == sha256(scale_model(3)))
    assert site.engine("a").read_bytes() != old

    site.until("a", state="ready")  # A link appears a moment before the daemon's row says so.
    site.stop()
    rewrite_in_disguise(path, scale_model(4).SerializeToString())
    assert "a.onnx changed" in site.trtd("path", "a", expect=1).stderr
    assert site.once() == 1
    assert site.manifest("a")["recipe"]["model"] == sha256(scale_model(4))


def test_a_change_to_external_data_alone_rebuilds(site):
    graph, weights = split_weights(scale_model(2), "a.data")
    site.drop("a.onnx", graph)
    data = site.drop("a.data", weights)
    site.configure(graph_wait="0.1s")
    site.start().wait()
    old = site.engine("a").read_bytes()

    rewrite_in_disguise(data, split_weights(scale_model(3), "a.data")[1])
    site.wait()
    assert (site.engine("a").read_bytes() != old, site.builds_started) == (True, 2)
    assert site.events("building")[-1]["reason"].startswith("external a.data")


def test_changing_one_profile_rebuilds_that_one_only(site):
    sidecar = "[profiles.small]\nbatch = 1\n[profiles.large]\nbatch = [1, 8, {}]"
    site.drop("a.toml", sidecar.format(16))
    site.drop("a.onnx", scale_model())
    site.start().wait()
    small, large = site.entry("a@small"), site.entry("a@large")

    site.drop("a.toml", sidecar.format(32))
    site.wait()
    assert (site.entry("a@small"), site.builds_started) == (small, 3)
    assert site.entry("a@large") != large


def test_rename_copy_touch_restart_and_going_back_build_nothing(site):
    site.drop("a.onnx", scale_model(2))
    site.start().wait()
    first = site.entry("a")

    (site.models / "a.onnx").rename(site.models / "b.onnx")
    shutil.copy(site.models / "b.onnx", site.models / "c.onnx")
    site.wait("b", "c")
    (site.models / "b.onnx").touch()
    site.wait()
    assert (site.entry("b"), site.entry("c"), site.builds_started) == (first, first, 1)

    site.drop("b.onnx", scale_model(3))
    site.wait()
    assert site.entry("b") != first
    site.drop("b.onnx", scale_model(2))
    site.wait()
    assert (site.entry("b"), site.builds_started) == (first, 2)
    assert site.status()["daemon"]["cache_hits"] == 3

    site.restart().wait()
    assert (site.entry("b"), site.builds_started) == (first, 0)


def test_renaming_or_touching_a_model_keeps_its_build_going(site, valve):
    valve.hold()
    site.drop("a.onnx", scale_model())
    site.start().eventually(valve.started)

    (site.models / "a.onnx").touch()
    (site.models / "a.onnx").rename(site.models / "b.onnx")
    site.until("b", state="building")
    valve.release()
    site.wait()
    assert (len(valve.started()), site.link("a").exists()) == (1, False)


def test_a_static_models_profiles_share_one_entry(site):
    site.configure("[profiles.small]\nbatch = 1\n[profiles.large]\nbatch = 32")
    site.drop("a.onnx", scale_model(shape=(4, 64)))

    assert site.once() == 1
    assert site.entry("a@small") == site.entry("a@large")
    assert site.row("a@large")["notes"] == ["the model's batch is fixed at 4"]


def test_overrides_beat_sidecars_which_beat_the_host(site):
    site.configure("""
        [targets.default]
        [targets.spare]
        [build]
        workspace = "1GiB"
        tf32 = false
        [profiles.host]
        batch = 2
        [[overrides]]
        match = "llm/**"
        targets = ["spare"]
        build = { workspace = "3GiB" }
        [[overrides]]
        match = "llm/1/model"
        name = "chat"
        build = { workspace = "4GiB" }
    """)
    for name in ("plain", "own", "llm/1/model"):
        site.drop(f"{name}.onnx", scale_model())
    for name in ("own", "llm/1/model"):
        site.drop(f"{name}.toml", '[build]\nworkspace = "2GiB"\n[profiles.mine]\nbatch = 3')
    assert site.once() == 3

    found = {}
    for row in site.status()["engines"]:
        slot = f"{row['model']}@{row['profile']}"
        recipe = site.manifest(slot, row["target"])["recipe"]
        assert recipe["settings"]["tf32"] is False
        found[row["target"], slot] = recipe["settings"]["workspace"] >> 30
    assert found == {
        ("default", "plain@host"): 1,
        ("spare", "plain@host"): 1,
        ("default", "own@mine"): 2,
        ("spare", "own@mine"): 2,
        ("spare", "chat@mine"): 4,
    }
