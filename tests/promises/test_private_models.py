"""Nothing made from a model is more open than the model, as a second user finds."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.harness.models import scale_model, split_weights
from tests.harness.site import Site
from tests.partition.graphs import nonzero_model

pytestmark = [
    pytest.mark.fresh,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be a second user"),
]

NOBODY, SERVING = 65534, 4242
EXPORTS = """
[[exports]]
kind = "triton"
repository = "triton"
allow_rtx = true
[[exports]]
kind = "onnxruntime"
directory = "ort"
"""
# Root goes first, since the second user may not be able to read Python's own modules.
AS_NOBODY = f"""
import os, sys
from trtd.cli.main import main
from trtd.client import Client

sys.argv = ["trtd", "path", "a", "--engines", "engines"]
for user in (0, {NOBODY}):
    os.setgroups([]), os.setgid(user), os.setuid(user)
    for ask in (main, lambda: print(Client(engines_dir="engines").engine("a").path)):
        try:
            ask()
        except BaseException as error:
            print(user, repr(error))
"""


@pytest.fixture
def site():
    """Not under pytest's folder, which would keep a second user out by itself."""
    umask, root = os.umask(0o022), Path(tempfile.mkdtemp())
    root.chmod(0o755)
    yield (site := Site(root))
    os.umask(umask)
    try:
        site.close()
    finally:
        shutil.rmtree(root)


def readable(paths, *groups):
    """Those that the second user can open."""
    script = 'for path; do head -c1 "$path" >/dev/null 2>&1 && echo "$path"; done; true'
    command = ["sh", "-c", script, "sh", *paths]
    done = subprocess.run(
        command, user=NOBODY, group=NOBODY, extra_groups=groups, capture_output=True, text=True
    )
    return set(map(Path, done.stdout.splitlines()))


def made_from(site, name):
    entry = site.entry(name)
    places = (entry.parent, site.root / "triton" / name)
    files = {path for place in places for path in place.rglob("*") if path.is_file()}
    return files | set((site.root / "ort").glob(f"{name}_ctx*"))


def is_open(site, name, *groups):
    """None while some of its files are open and others not."""
    files = made_from(site, name)
    return {0: False, len(files): True}.get(len(readable(files, *groups)))


def drop(site, name, content, mode, group=0):
    staged = site.root / "staged"
    staged.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    os.chown(staged, 0, group)
    staged.chmod(mode)
    (site.models / name).parent.mkdir(exist_ok=True)
    return staged.replace(site.models / name)


def test_engines_and_exports_follow_their_models_modes_with_no_rebuild(site):
    site.configure(EXPORTS, rescan="1s", retire_after="1h")
    a = drop(site, "a.onnx", scale_model(2), 0o600)
    drop(site, "b.onnx", scale_model(3), 0o644)
    site.state.mkdir()
    site.start()

    def is_exported():
        assert not readable(site.root.glob("*/default/a@default/*"))
        assert not readable([*site.root.glob("triton/a/*/*"), *site.root.glob("ort/a_*")])
        return (site.root / "triton/a").exists() and (site.root / "ort/a_ctx.onnx").exists()

    site.eventually(is_exported)
    site.trtd("wait", "--exported")
    assert (is_open(site, "a"), is_open(site, "b")) == (False, True)
    logs = [site.state / "logs" / f"{site.row(name)['key']}.log" for name in "ab"]
    assert readable(logs, 0) == {logs[1]}
    assert not readable([*site.state.glob("history*"), *site.state.glob("jobs/*/*")])
    assert "only trtd's user may read it" in site.row("a")["notes"][-1]
    site.eventually(lambda: "only trtd's user" in str(site.stored_report()))
    told = subprocess.run(
        [sys.executable, "-c", AS_NOBODY], cwd=site.root, capture_output=True, text=True
    )
    assert (told.stdout + told.stderr).count("as private as its model") == 2, told

    os.chown(a, 0, SERVING)
    a.chmod(0o640)
    site.eventually(lambda: is_open(site, "a", SERVING))
    assert (is_open(site, "a"), is_open(site, "a", 0)) == (False, False)
    a.chmod(0o644)
    site.eventually(lambda: is_open(site, "a"))
    site.models.chmod(0o700)
    site.eventually(lambda: is_open(site, "a") is False and is_open(site, "b") is False)
    site.models.chmod(0o755)
    site.eventually(lambda: is_open(site, "a") and is_open(site, "b"))

    # A private twin takes nothing from an open model, and gains no open export.
    drop(site, "twin.onnx", scale_model(3), 0o600)
    site.trtd("wait", "twin", "--exported")
    assert is_open(site, "b")
    assert not readable([site.root / "triton/twin/1/model.plan"])
    (site.models / "b.onnx").unlink()
    site.eventually(lambda: is_open(site, "twin") is False)

    # A failed model's mode closes its old engine, and reopens it no further than it was.
    drop(site, "a.onnx", b"junk", 0o600)
    drop(site, "twin.onnx", b"junk", 0o644)
    site.eventually(lambda: is_open(site, "a") is False)
    site.until("twin", state="failed")
    assert site.builds_started == 2
    site.restart()
    a.chmod(0o644)
    site.eventually(lambda: is_open(site, "a"))
    assert is_open(site, "twin") is False


def test_what_an_earlier_release_left_open_is_closed_at_the_first_start(site):
    site.configure(EXPORTS)
    for factor in (2, 3):
        drop(site, "a.onnx", scale_model(factor), 0o600)
        drop(site, "b.onnx", scale_model(10 + factor), 0o644)
        site.once()
    for top in (site.engines / ".store/entries", site.root / "triton", site.root / "ort"):
        for path in top.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)
    for path in site.engines.glob(".store/records/grants.*"):
        path.unlink()

    site.start().wait("--exported")
    assert (is_open(site, "a"), is_open(site, "b")) == (False, True)
    assert len(made_from(site, "a")) > 8
    assert readable(site.engines.glob(".store/entries/*/*/*.engine")) == {
        site.engine("b").resolve()
    }
    site.trtd("rollback", "a")
    site.trtd("rollback", "b")
    site.wait("--exported")
    assert (is_open(site, "a"), is_open(site, "b"), site.builds_started) == (False, True, 0)


def test_pieces_archives_and_a_remote_get_no_more_than_the_model_allows(site):
    remote = f'[remote]\nurl = "file://{site.root}/remote"\nallow_unsigned = true\n'
    (site.root / "remote").mkdir()
    site.configure(remote)
    site.drop("cut.toml", "[build]\npartition = true\n")
    cut = drop(site, "cut.onnx", nonzero_model(), 0o600)
    site.start().wait()

    def engines():
        return {path.resolve() for path in site.engines.glob("default/.pieces/*/*@*/*.engine")}

    assert engines()
    assert not readable(site.engines.glob(".store/entries/*/*/*"))
    assert "share_private" in "".join(site.status()["notes"])
    site.trtd("export", "cut", "-o", "cut.tar")
    assert not readable([site.root / "cut.tar"])
    with tarfile.open(site.root / "cut.tar") as tar:
        assert {member.mode for member in tar} == {0o600}
    assert not list((site.root / "remote").rglob("*.json"))

    site.configure(f"{remote}share_private = true\n")
    site.trtd("reload")
    site.eventually(lambda: list((site.root / "remote").rglob("*.json")))
    cut.chmod(0o644)
    site.eventually(lambda: readable(engines()) == engines() and is_open(site, "cut"))


def test_build_writes_no_more_openly_than_the_models_external_data(site):
    graph, weights = split_weights(scale_model(), "a.data")
    (site.root / "a.onnx").write_bytes(graph)
    (site.root / "a.data").write_bytes(weights)
    (site.root / "a.data").chmod(0o600)
    (output := site.root / "a.engine").write_bytes(b"older")
    site.trtd("build", "a.onnx", "-o", output, "--save-onnx", saved := site.root / "saved.onnx")
    assert not readable([output, saved, *site.engines.glob(".store/entries/*/*/*")])

    (site.root / "a.data").chmod(0o644)
    site.trtd("build", "a.onnx", "-o", output)
    assert readable([output])


def test_an_engine_that_no_slot_holds_stays_closed_once_its_version_was_made_private(site):
    a = drop(site, "a.onnx", scale_model(2), 0o644)
    site.start().wait()
    earlier = site.entry("a")
    drop(site, "a.toml", b"[profiles.default]\nbatch = 2", 0o644)
    site.wait()
    a.chmod(0o600)
    site.trtd("audit")
    site.eventually(lambda: is_open(site, "a") is False)

    drop(site, "a.onnx", scale_model(2, ("batch", 32)), 0o644)
    site.until("a", held=True)
    assert earlier != site.entry("a")
    assert not readable(earlier.iterdir())
    site.trtd("rollback", "a")
    assert (site.entry("a"), is_open(site, "a")) == (earlier, False)
