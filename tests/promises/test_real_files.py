"""Files as people really deliver them."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.harness.models import scale_model, split_weights
from tests.harness.site import eventually, sha256


def serves(site, slot, factor):
    digest = sha256(scale_model(factor))
    site.eventually(
        lambda: site.link(slot).exists() and site.manifest(slot)["recipe"]["model"] == digest
    )


def test_cp_rsync_and_a_folder_moved_in(site, tmp_path):
    if not shutil.which("rsync"):
        pytest.skip("needs rsync")
    site.start()
    source = tmp_path / "incoming/1/model.onnx"
    source.parent.mkdir(parents=True)

    tools = [["cp"], ["cp", "-p"], ["rsync", "-I"], ["rsync", "-aI", "--inplace"]]
    for factor, tool in enumerate(tools):
        source.write_bytes(scale_model(factor).SerializeToString())
        os.utime(source, (1e9, 1e9))
        subprocess.run([*tool, source, site.models / "a.onnx"], check=True)
        serves(site, "a", factor)
    (tmp_path / "incoming").rename(site.models / "triton")
    serves(site, "triton/1/model", 3)
    site.drop("triton/1/model.onnx", scale_model(4))
    serves(site, "triton/1/model", 4)
    assert (site.builds_started, len(site.status()["engines"])) == (5, 2)


def test_a_checksum_file_holds_a_preallocated_model_back_until_it_is_filled(site):
    model = scale_model(2)
    content, weights = model.SerializeToString(), model.graph.initializer[0].raw_data
    site.drop("a.onnx.sha256", f"{sha256(content).upper()}  a.onnx\n")
    site.drop("a.onnx", content.replace(weights, bytes(len(weights))))
    site.start().until(
        "a", state="waiting", reason='waiting for the model to match "a.onnx.sha256"'
    )

    with (site.models / "a.onnx").open("r+b") as file:
        file.write(content)
    serves(site, "a", 2)
    assert site.builds_started == 1


def test_a_kubernetes_data_swap(site):
    def swap_in(factor):
        site.drop(f"..2026_{factor}/a.onnx", scale_model(factor))
        site.drop(f"..2026_{factor}/sub/b.onnx", scale_model(factor))
        (site.models / "..data_tmp").symlink_to(f"..2026_{factor}")
        (site.models / "..data_tmp").replace(site.models / "..data")

    swap_in(2)
    for name in ("a.onnx", "sub"):
        (site.models / name).symlink_to(f"..data/{name}")
    site.start().wait()

    swap_in(3)
    shutil.rmtree(site.models / "..2026_2")
    serves(site, "a", 3)
    serves(site, "sub/b", 3)
    assert (len(site.status()["engines"]), site.builds_started) == (2, 2)


def test_a_hugging_face_cache_of_links_needs_its_folder_allowed(site, tmp_path):
    cache = tmp_path / "hub/models--org--name"
    snapshot = cache / "snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    (cache / "blobs").mkdir()
    files = zip(
        ("model.onnx", "model.data"), split_weights(scale_model(), "model.data"), strict=True
    )
    for name, content in files:
        (cache / "blobs" / sha256(content)).write_bytes(content)
        (snapshot / name).symlink_to(f"../../../blobs/{sha256(content)}")
    (site.models / "name").symlink_to(snapshot)
    assert "watch.allowed_roots" in site.trtd("run", "--once", expect=1).stderr

    site.configure(allowed_roots=[str(tmp_path / "hub")])
    assert site.once() == 1
    assert (
        "in the cache"
        in site.trtd("build", snapshot / "model.onnx", "--config", site.config).stderr
    )


def test_a_re_export_never_publishes_new_weights_under_the_old_graph(site):
    def export(model):
        graph, weights = split_weights(model, "a.onnx.data")
        site.drop("a.onnx.data", weights)
        return graph

    (site.models / "a.onnx").write_bytes(export(scale_model(2)))
    site.once()
    first = site.entry("a")
    site.configure(settle="1h")
    site.start()

    graph = export(scale_model(3, shape=("n", 64)))
    site.until("a", state="waiting", reason=lambda text: 'for a new "a.onnx"' in text)
    assert site.entry("a") == first
    (site.models / "a.onnx").write_bytes(graph)
    site.stop()
    site.configure()
    site.once()
    assert site.manifest("a")["recipe"]["model"] == sha256(graph)


def test_a_change_that_makes_no_event_is_found_by_the_rescan_and_at_once_by_wait(site, tmp_path):
    elsewhere = tmp_path / "hard-link"
    os.link(site.drop("a.onnx", scale_model(1)), elsewhere)
    site.start().wait()

    elsewhere.write_bytes(scale_model(2).SerializeToString())
    site.wait()
    assert site.manifest("a")["recipe"]["model"] == sha256(scale_model(2))

    site.configure(rescan="200ms")
    site.restart().wait()
    elsewhere.write_bytes(scale_model(3).SerializeToString())
    serves(site, "a", 3)


def test_events_lost_to_a_flood_are_made_up_for(site):
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        room = int(limit.read())
    site.start()
    site.process.send_signal(signal.SIGSTOP)
    noise = [site.models / name for name in ("tick", "tock")]
    for count in range(room + 1):
        noise[count % 2].touch()
    site.drop("a.onnx", scale_model(2))
    site.process.send_signal(signal.SIGCONT)

    eventually(site.link("a").exists, site.describe, patience=40)  # Well before the rescan.


def test_odd_names_work_and_impossible_ones_fail_alone(site):
    good = [
        "with space",
        "café",
        "a@b",
        "g[l]o*b?",
        "-dash",
        "line\nbreak",
        "{job_dir}",
        "a",
        "x" * 240,
    ]
    for name in good:
        site.drop(f"{name}.onnx", scale_model())
    site.drop("LOUD.ONNX", scale_model())
    for ignored in ("._a.onnx", ".a.onnx.swp", "a.onnx~", "#a.onnx#", "a.onnx.part", ".git/b.onnx"):
        site.drop(ignored, b"junk")
    bad = {
        "a.ONNX": ("a.ONNX", 'would share the name "a"'),
        "a@default/inner.onnx": ("a@default/inner", 'named like a slot of "a"'),
        "y" * 250 + ".onnx": ("y" * 250, "too long"),
        os.fsdecode(b"caf\xe9.onnx"): (r"caf\xe9.onnx", "not UTF-8"),
    }
    for file in bad:
        site.drop(file, scale_model(3))

    assert site.once(expect=1) == 1
    rows = {row["model"]: row for row in site.status()["engines"]}
    assert {name for name, row in rows.items() if row["state"] == "ready"} == {*good, "LOUD"}
    assert len(rows) == len(good) + 1 + len(bad)
    for name, words in bad.values():
        assert words in rows[name]["error"]
    for name in ("a@b", "g[l]o*b?", "-dash"):
        assert site.trtd("path", "--", name).stdout == f"{site.engine(name + '@default')}\n"
