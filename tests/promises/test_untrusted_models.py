"""Promises 2, 7 and 8: a model is untrusted input."""

import contextlib
import itertools
import os
import socket
import threading
import time
from pathlib import Path

import pytest

from tests.harness.models import scale_model, split_weights, unsupported_model
from tests.harness.site import sha256
from trtd.base.errors import ModelError
from trtd.control.messages import socket_address
from trtd.models.access import AllowedPaths


def test_nothing_leads_outside_the_allowed_folders_or_blocks_a_scan(site, tmp_path):
    secret = tmp_path / "secret"
    secret.write_bytes(split_weights(scale_model(), "")[1])
    for name, location in {"up": "../../secret", "absolute": secret, "linked": "w.bin"}.items():
        site.drop(f"{name}.onnx", split_weights(scale_model(), str(location))[0])
    for name in ("sidecar", "samples", "good", "piped"):
        site.drop(f"{name}.onnx", scale_model())
    site.drop("samples.toml", f'[build]\nprecision = "int8"\ncalibration.data = "{secret}"')
    links = {"w.bin": secret, "model.onnx": secret, "sidecar.toml": secret, "folder": tmp_path}
    links |= {"device.onnx": "/dev/zero", "loop.onnx": "loop.onnx", "again": ".", "ring": "ring"}
    for name, target in links.items():
        (site.models / name).symlink_to(target)
    for name in ("fifo.onnx", "piped.toml"):
        os.mkfifo(site.models / name)

    assert site.once(expect=1) == 1
    report = site.status()
    errors = {row["model"]: row["error"] for row in report["engines"]}
    assert errors.pop("good") is None
    for words, names in {
        "outside the model's folder": ("up", "absolute"),
        "outside the allowed folders": ("linked", "model", "sidecar", "samples", "device"),
        "not a regular file": ("fifo", "piped"),
        "Too many levels of symbolic links": ("loop",),
    }.items():
        for name in names:
            assert words in errors.pop(name)
    assert errors == {}
    assert any('"folder" leads to' in note for note in report["notes"])


def test_a_link_swapped_in_between_check_and_read_is_never_followed(tmp_path):
    inside, path, done = tmp_path / "models", tmp_path / "models/a.onnx", threading.Event()
    inside.mkdir()
    (tmp_path / "secret").write_text("secret")
    (inside / "real").write_text("model")
    path.symlink_to("real")

    def swap():
        while not done.is_set():
            for target in ("../secret", "real"):
                (inside / "next").symlink_to(target)
                (inside / "next").replace(path)

    swapper, seen = threading.Thread(target=swap), {b"model": 0, "refused": 0}
    swapper.start()
    try:
        while min(seen.values()) < 500:
            try:
                with AllowedPaths((inside,)).open(path) as file:
                    seen[file.read()] += 1
            except (ModelError, FileNotFoundError):
                seen["refused"] += 1
    finally:
        done.set()
        swapper.join()
    assert seen.keys() == {b"model", "refused"}


def test_a_queued_build_reads_only_the_bytes_that_its_recipe_names(site, tmp_path):
    site.drop("reference.onnx", scale_model(3))
    site.start().wait()
    site.trtd("pause")
    unwatched = tmp_path / "hard-link"
    os.link(site.drop("a.onnx", scale_model(2)), unwatched)
    site.until("a", state="queued")
    # The daemon's second look at a young file must be over, so that only the build can notice.
    site.eventually(lambda: time.time() - unwatched.stat().st_ctime > 2.5)

    unwatched.write_bytes(scale_model(3).SerializeToString())
    site.trtd("resume")
    site.until("a", state="ready")
    assert site.entry("a") == site.entry("reference")
    manifests = site.engines.glob(".store/entries/*/*/manifest.json")
    assert not any(sha256(scale_model(2)) in path.read_text() for path in manifests)


def test_the_models_folder_is_never_written_to(site):
    graph, weights = split_weights(scale_model(), "w/a.data")
    site.drop("a.onnx", graph)
    site.drop("w/a.data", weights)
    site.drop("a.toml", '[build]\nprecision = "fp16"')

    def times():
        return {path: path.stat().st_ctime_ns for path in (site.models, *site.models.rglob("*"))}

    before = times()
    site.once()
    assert times() == before


def test_odd_files_fail_alone_and_in_bounded_time(site, tmp_path):
    sums = "".join(f'a{n} = "{"+".join([f"a{n + 1}"] * 4)}"\n' for n in range(14))
    sidecars = {
        "returns": "[build]\rprecision = fp16\r",
        "nines": f'[build]\nworkspace = "{"9" * 400}G"',
        "sums": f'[profiles.default.dims]\nbatch = "a0 + 1"\n{sums}a14 = 1000',
    }
    for name, text in sidecars.items():
        site.drop(f"{name}.onnx", scale_model())
        site.drop(f"{name}.toml", text)
    site.drop("digits.onnx", scale_model(shape=(1, "9" * 5000, 64)))
    site.drop("misnamed.onnx", scale_model())
    site.drop("misnamed.onnx.toml", "")
    (tmp_path / os.fsdecode(b"caf\xe9")).touch()
    (site.models / "latin.onnx").symlink_to(tmp_path / os.fsdecode(b"caf\xe9"))
    for one, other in itertools.permutations(range(11), 2):
        (site.models / f"d{one}").mkdir(exist_ok=True)
        (site.models / f"d{one}/to{other}").symlink_to(f"../d{other}")
    site.drop("good.onnx", scale_model())

    site.once(expect=1)
    errors = {row["model"]: row["error"] for row in site.status()["engines"]}
    assert errors.pop("good") is None
    assert errors.keys() == {*sidecars, "digits", "misnamed", "latin"}
    assert [error for error in errors.values() if "fault in trtd" in error] == []


def test_files_that_trtd_did_not_make_are_never_removed(site):
    theirs = [site.state / name for name in ("jobs/notes.txt", "jobs/run1/x", "logs/old.log")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (0, 0))
    site.drop("a.onnx", scale_model())
    site.once()

    assert all(path.exists() for path in theirs)
    refusal = site.trtd("run", "--once", "--models", site.state / "jobs", expect=2)
    assert "Choose another state_dir" in refusal.stderr


def test_names_and_builder_messages_stay_text(site):
    attack = "\x1b]0;owned\x07[bold red]\x9b31m\u202e"
    model = unsupported_model()
    model.graph.node[0].name = model.graph.input[0].name = model.graph.node[0].input[0] = attack
    path = site.drop(f"{attack}.onnx", model)

    commands = [("run", "--once"), ("status",), ("logs", "*"), ("explain", "*"), ("path", "*")]
    for command in [*commands, ("inspect", path), ("build", path)]:
        done = site.trtd(*command, expect=None)
        assert "[bold red]" in done.stdout + done.stderr, command
        assert not set("\x1b\x07\x9b\u202e") & set(done.stdout + done.stderr), command


@pytest.mark.fresh
def test_past_the_limits_the_refusal_is_clear_and_takes_little_memory(site):
    site.drop("sidecar.onnx", scale_model())
    for name in ("huge.onnx", "sidecar.toml"):
        os.truncate(site.drop(name, b"\x08"), 8 << 30)
    # Two bytes for each empty input: a small file that would make many objects.
    site.drop("inputs.onnx", b"\x3a\x80\x80\x80\x08" + b"\x5a\x00" * (1 << 23))
    site.start()

    for name, words in {"huge": "2 GiB", "sidecar": "1 MiB", "inputs": "inputs"}.items():
        assert words in site.until(name, state="failed")["error"].partition(": ")[2]
    with socket.socket(socket.AF_UNIX) as flood, socket_address(site.state) as address:
        flood.connect(address)
        with contextlib.suppress(ConnectionError):
            flood.sendall(b" " * (2 << 20))
        assert b"over 1 MiB" in flood.recv(1000)
    status = Path(f"/proc/{site.process.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < 120_000
