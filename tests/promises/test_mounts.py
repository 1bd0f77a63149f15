"""Full disks, vanished mounts and kernel limits, each in a private namespace of the daemon's."""

import signal

import pytest

from tests.harness.models import scale_model
from tests.harness.namespace import fill
from tests.harness.site import sha256


@pytest.mark.parametrize("leaving", [0, 400_000])
@pytest.mark.parametrize("folder", ["engines", "state"])
def test_a_full_disk_keeps_the_old_engine_and_the_build_follows_once_there_is_room(
    site, namespace, folder, leaving
):
    inside = namespace(f"mkdir {folder}; mount -t tmpfs -o size=16m tmpfs {folder}")
    site.engines, site.state = inside.see(site.engines), inside.see(site.state)
    site.configure('[build]\non_interface_change = "publish"')
    site.drop("a.onnx", scale_model(2))
    site.start(prefix=inside.prefix).until("a", state="ready")
    old = site.engine("a").read_bytes()

    fill(ballast := getattr(site, folder) / "ballast", leaving)
    large = scale_model(3, shape=("batch", 1 << 17))
    site.drop("a.onnx", large)
    row = site.until("a", state="waiting", reason=lambda text: "space" in text or "full" in text)
    assert (row["serving"], site.engine("a").read_bytes()) == ("stale", old)

    ballast.unlink()
    site.until("a", state="ready")
    assert site.manifest("a")["recipe"]["model"] == sha256(large)
    site.eventually(lambda: not any((site.engines / ".store/scratch").iterdir()))


def test_a_vanished_mount_retires_nothing_until_told(site, namespace):
    inside = namespace("mkdir models/share; mount -t tmpfs tmpfs models/share")
    inside.see(site.models / "share/a.onnx").write_bytes(scale_model().SerializeToString())
    for name in ("local", "gone"):
        site.drop(f"{name}.onnx", scale_model())
    inside.see(site.models / "share/b.onnx").write_bytes(scale_model().SerializeToString())
    site.configure('[[overrides]]\nmatch = "share/b.onnx"\nname = "alias"', retire_after="0s")
    site.start(prefix=inside.prefix).wait()

    inside.run("umount", "models/share")
    (site.models / "gone.onnx").unlink()
    site.stop(signal.SIGKILL)
    site.start(prefix=inside.prefix).trtd("gc")
    assert (site.link("share/a").exists(), site.link("gone").exists()) == (True, False)
    assert site.link("alias").exists()
    assert site.status()["notes"] == ['The override for "share/b.onnx" matches no model.']
    assert 'nothing is mounted on "share"' in site.row("share/a")["reason"]
    site.trtd("gc", "--retire")
    assert not site.link("share/a").exists()


def test_at_the_watch_limit_status_says_so_and_rescans_carry_on(site, namespace):
    inside = namespace("mkdir models/a models/b; echo 1 > /proc/sys/user/max_inotify_watches")
    site.configure(rescan="200ms")
    site.start(prefix=inside.prefix)
    assert "max_user_watches" in site.status()["notes"][0]

    site.drop("b/model.onnx", scale_model())
    site.until("b/model", state="ready")
    inside.run("sh", "-c", "echo 100 > /proc/sys/user/max_inotify_watches")
    site.eventually(lambda: not site.status()["notes"])


def test_an_unreadable_folder_keeps_its_slots_and_says_why(site, namespace):
    inside = namespace("true")
    # Without these capabilities, even root is bound by a folder's mode.
    bound = [*inside.prefix, "setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    site.configure(retire_after="0s")
    site.drop("team/a.onnx", scale_model())
    site.drop("b.onnx", scale_model())
    site.start(prefix=bound).wait()

    for folder in (site.models / "team", site.models):
        folder.chmod(0)
        site.trtd("gc")
        row = site.until("team/a", reason=lambda text: text and "Permission denied" in text)
        assert (row["serving"], site.link("team/a").exists()) == ("current", True)
        folder.chmod(0o755)
        site.wait()
    assert site.builds_started == 1
