"""Disks that are small, full or read-only, and the store's size with no daemon."""

import shutil
import signal

from tests.harness.models import scale_model
from tests.harness.namespace import fill
from tests.operating.steps import ended, on_small_disk, publish, serves, spawn, stored

TINY_STORE = '[store]\nmax_size = "1B"\ngrace = "0s"\n'


def large(factor):
    """Its engine is a little over 2 MiB."""
    return scale_model(factor, shape=("batch", 1 << 19))


def test_replaced_engines_make_room_on_a_disk_smaller_than_the_store(site, namespace):
    inside = on_small_disk(site, namespace, "engines", "6m")
    site.configure('[store]\ngrace = "0s"')

    publish(site.start(prefix=inside.prefix), *map(large, (1, 2, 3)))
    assert site.events("evicted")


def test_gc_frees_a_full_disk_with_no_daemon_and_keeps_what_is_in_use(site, namespace):
    inside = on_small_disk(site, namespace, "engines")
    publish(site.start(prefix=inside.prefix), 1, 2, 3)
    site.trtd("rollback", "a")
    site.stop()
    site.configure('[store]\ngrace = "0s"')
    fill(site.engines / "ballast")

    assert "would evict 1 engine" in site.trtd("gc", "--dry-run", prefix=inside.prefix).stdout
    assert len(stored(site)) == 3
    site.trtd("gc", prefix=inside.prefix)
    assert (len(stored(site)), serves(site, "a", scale_model(2))) == (2, True)


def test_gc_retires_with_no_daemon(site):
    for name in "ab":
        site.drop(f"{name}.onnx", scale_model())
    site.once()
    (site.models / "b.onnx").unlink()

    assert "retired default/b@default" in site.trtd("gc", "--retire").stdout
    assert not site.link("b").exists()
    site.trtd("status", "--check")


def test_rollback_works_while_state_dir_is_full_and_history_catches_up(site, namespace):
    inside = on_small_disk(site, namespace, "state")
    publish(site.start(prefix=inside.prefix), 1, 2)
    fill(ballast := site.state / "ballast")
    publish(site, 1)
    site.eventually(lambda: site.events("history is not being kept"))
    site.drop("b.onnx", scale_model(4))  # Its failure brings on a rescan, which tries the history.
    site.eventually(lambda: "is full" in str(site.status()["problems"]))

    site.trtd("rollback", "a", prefix=inside.prefix)
    assert serves(site, "a", scale_model(2))
    ballast.unlink()
    site.stop()
    assert "rolled back" in site.trtd("explain", "a", prefix=inside.prefix).stdout


def test_rollback_says_so_if_the_history_could_not_be_opened_for_lack_of_space(site, namespace):
    inside = on_small_disk(site, namespace, "state")
    publish(site.start(prefix=inside.prefix), 1, 2)
    site.stop()
    shutil.rmtree(site.engines / ".store/sources")  # As an earlier release leaves it.
    fill(ballast := site.state / "ballast")
    site.start(prefix=inside.prefix)

    assert "no space" in site.trtd("rollback", "a", prefix=inside.prefix, expect=1).stderr
    ballast.unlink()
    site.trtd("rollback", "a", prefix=inside.prefix)
    assert serves(site, "a", scale_model(1))


def test_build_copies_a_stored_engine_from_a_read_only_store(site, namespace):
    site.drop("a.onnx", scale_model(2))
    site.once()
    site.drop("b.onnx", scale_model(3))
    inside = namespace("mount --bind engines engines; mount -o remount,bind,ro engines")
    build = ("--config", site.config, "build")

    site.trtd(*build, "models/a.onnx", prefix=inside.prefix)
    assert (site.root / "a.engine").read_bytes() == site.engine("a").read_bytes()
    assert "Read-only" in site.trtd(*build, "models/b.onnx", prefix=inside.prefix, expect=1).stderr


def test_build_and_run_once_keep_the_store_within_its_size(site):
    site.configure(TINY_STORE)
    for factor in (1, 2):
        site.drop("a.onnx", scale_model(factor))
        site.once()
    assert stored(site) == {site.entry("a")}

    for factor in (3, 4):
        (site.root / "m.onnx").write_bytes(scale_model(factor).SerializeToString())
        site.trtd("build", "m.onnx", "--config", site.config)
    (other,) = stored(site) - {site.entry("a")}
    assert (other / "model.engine").read_bytes() == (site.root / "m.engine").read_bytes()
    assert site.engine("a").exists()


def test_a_running_daemon_removes_what_a_killed_command_left_but_not_sooner(site, valve):
    site.configure(valve.target, rescan="100ms")
    (site.root / "m.onnx").write_bytes(scale_model().SerializeToString())
    site.start()
    valve.hold()

    with ended(spawn(site, "build", "m.onnx", "--config", site.config)) as build:
        site.eventually(valve.started)
        (job,) = (path.parent for path in site.state.glob("jobs/*/out"))
        (half_stored := site.engines / ".store/scratch" / ("0" * 16) / "entry").mkdir(parents=True)
        site.eventually(lambda: not half_stored.parent.exists())
        assert job.exists()
        build.send_signal(signal.SIGKILL)
    site.eventually(lambda: not job.exists())
