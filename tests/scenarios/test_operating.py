"""Reloading, pausing, cancelling, pinning, and keeping the store within bounds."""

import datetime
import shutil
import signal

from tests.harness.models import scale_model
from tests.harness.site import sha256
from tests.operating.steps import stored


def serves(site, slot, factor):
    return site.manifest(slot)["recipe"]["model"] == sha256(scale_model(factor))


def publish(site, *factors):
    for factor in factors:
        site.drop("a.onnx", scale_model(factor))
        site.wait()


def test_a_reload_leaves_unaffected_builds_running_and_a_bad_one_is_refused(site, valve):
    valve.hold()
    site.drop("a.onnx", scale_model(2))
    site.start()
    (worker,) = site.eventually(valve.started)

    site.configure(valve.target + "[biuld]")
    assert 'Did you mean "build"?' in site.trtd("reload", expect=2).stderr
    site.process.send_signal(signal.SIGHUP)
    assert "refused" in site.eventually(lambda: site.status()["problems"])[0]
    assert site.trtd("status").stdout.count("biuld") == 1

    site.configure(valve.target + '[[overrides]]\nmatch = "b"\nprofiles.two.batch = 2')
    site.process.send_signal(signal.SIGHUP)
    site.eventually(lambda: not site.status()["problems"])
    site.drop("b.onnx", scale_model(3))
    site.until("b@two")
    assert worker in site.workers()
    valve.release()
    site.wait()
    assert site.builds_started == 2


def test_a_pause_holds_builds_across_a_restart_but_not_cache_hits(site):
    site.drop("a.onnx", scale_model(2))
    site.start().wait()
    site.trtd("pause")
    site.restart()

    site.drop("b.onnx", scale_model(3))
    site.drop("copy.onnx", scale_model(2))
    site.until("b", state="queued", reason=lambda text: text and "trtd resume" in text)
    site.wait("copy")
    assert (site.status()["daemon"]["paused"], site.builds_started) == (True, 0)
    site.trtd("resume")
    site.wait()


def test_cancel_stops_the_worker_until_a_rebuild(site, valve):
    valve.hold()
    site.drop("a.onnx", scale_model())
    site.start().eventually(valve.started)

    site.trtd("cancel", "a")
    site.eventually(lambda: not site.workers())
    assert "cancelled" in site.wait(expect=1).stderr
    valve.release()
    site.trtd("rebuild", "a", "--wait")
    assert site.builds_started == 2

    for command in (["pause"], ["rebuild", "a"], ["cancel", "a"], ["resume"]):
        site.trtd(*command)
    site.link("a").unlink()
    site.wait()
    assert site.builds_started == 2


def test_a_pin_survives_new_drops_restarts_and_the_loss_of_the_database(site):
    publish(site.start(), 1, 2, 3)
    site.trtd("rollback", "a")
    assert serves(site, "a", 2)
    site.trtd("rollback", "a")
    assert serves(site, "a", 1)
    assert "earlier engine is not known" in site.trtd("rollback", "a", expect=1).stderr

    site.stop()
    shutil.rmtree(site.state)
    site.start().wait()
    assert "trtd unpin" in site.trtd("rebuild", "a", expect=1).stderr
    site.drop("a.onnx", scale_model(4))
    site.wait(expect=1)
    row = site.row("a")
    assert (row["state"], row["serving"], serves(site, "a", 1)) == ("pinned", "stale", True)
    site.trtd("path", "a")

    site.trtd("unpin", "a")
    site.wait()
    assert serves(site, "a", 4)


def test_rollback_refuses_an_engine_that_it_can_neither_load_nor_build_unless_forced(site):
    publish(site.start(), 1)
    (source,) = site.engines.glob(".store/sources/*.model")
    publish(site, 2)
    shutil.rmtree(source)
    site.configure('[targets.default]\nbackend = "onnxruntime"')
    site.trtd("reload")
    site.wait()

    assert "cannot load" in site.trtd("rollback", "a", expect=1).stderr
    site.trtd("rollback", "a", "--force")
    assert (site.manifest("a")["kind"], site.row("a")["loadable"]) == ("plan", False)
    site.wait(expect=1)


def window(opens_in_hours):
    opens = datetime.datetime.now() + datetime.timedelta(hours=opens_in_hours)
    return f'[workers]\nwindow = "{opens:%H:%M}-{opens + datetime.timedelta(hours=2):%H:%M}"\n'


def test_the_window_holds_only_rebuilds_of_a_model_that_can_still_be_served(site):
    site.configure(window(+3))
    publish(site.start(), 1, 2)

    site.drop("a.toml", '[build]\nworkspace = "1GiB"')
    row = site.until("a", state="waiting", reason=lambda text: "build window" in text)
    assert (row["serving"], row["loadable"], site.builds_started) == ("stale", True, 2)
    site.configure(window(-1))
    site.trtd("reload")
    site.wait()


def test_five_revisions_leave_the_store_within_its_size_once_the_grace_has_passed(site):
    site.configure('[store]\nmax_size = "1B"\ngrace = "1h"')
    site.drop("pinned.onnx", scale_model(10))
    publish(site.start(), 1)
    site.drop("pinned.onnx", scale_model(11))
    publish(site, 2, 3, 4, 5)
    site.trtd("rollback", "pinned")
    site.drop("pinned.onnx", scale_model(12))
    site.until("pinned", reason=lambda text: text and "a new version is built" in text)
    assert "evicted 0 engines" in site.trtd("gc").stdout
    assert len(stored(site)) == 8

    size = sum(file.stat().st_size for file in site.entry("a").iterdir())
    site.configure(f'[store]\nmax_size = "{int(3.5 * size)}B"\ngrace = "1s"')
    site.trtd("reload")
    site.eventually(lambda: len(stored(site)) == 3)
    assert {site.entry("a"), site.entry("pinned")} < stored(site)
    assert (serves(site, "a", 5), serves(site, "pinned", 10)) == (True, True)
    assert sum(f.stat().st_size for entry in stored(site) for f in entry.iterdir()) <= 3.5 * size
    site.trtd("audit", "--deep")


def test_removed_models_and_profiles_retire_in_time_but_pins_never(site):
    site.drop("kept.toml", "[profiles.one]\nbatch = 1\n[profiles.two]\nbatch = 2")
    for name in ("kept", "deep/gone"):
        site.drop(f"{name}.onnx", scale_model(1))
    publish(site.start(), 1, 2)
    site.trtd("rollback", "a")

    site.drop("kept.toml", "[profiles.one]\nbatch = 1")
    for name in ("a", "deep/gone"):
        (site.models / f"{name}.onnx").unlink()
    site.wait()
    assert "retires after 10m" in site.row("deep/gone")["reason"]
    due = site.trtd("gc", "--retire", "--dry-run").stdout.splitlines()[:-1]
    assert due == ["would retire default/deep/gone@default", "would retire default/kept@two"]
    assert site.link("deep/gone").exists()

    site.configure(retire_after="100ms")
    site.trtd("reload")
    site.eventually(lambda: len(site.status()["engines"]) == 2)
    assert sorted(path.name for path in (site.engines / "default").iterdir()) == [
        "a@default",
        "kept@one",
    ]


def test_an_empty_models_folder_retires_nothing_until_told(site):
    site.configure(retire_after="0s")
    publish(site.start(), 1)
    (site.models / "a.onnx").unlink()

    site.trtd("gc")
    assert "until `trtd gc --retire`" in site.row("a")["reason"]
    assert site.link("a").exists()
    site.trtd("gc", "--retire")
    assert not site.link("a").exists()
