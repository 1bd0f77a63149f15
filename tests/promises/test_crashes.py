"""Promise 1: a slot shows a whole entry, whenever the daemon dies."""

import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.harness import consumer
from tests.harness.consumer import Consumer, fault_in
from tests.harness.models import scale_model
from tests.harness.site import TRTD, sha256

CRASH_AT = Path(consumer.__file__).with_name("crash_at.py")
KILLS = int(os.environ.get("TEST_KILLS", "12"))
EXPORT = (
    '[[exports]]\nkind = "triton"\nrepository = "triton/repository"\nallow_rtx = true\nkeep = 1\n'
)


def assert_tidy(site):
    assert site.workers() == []
    assert [*(site.state / "jobs").iterdir(), *(site.engines / ".store/scratch").iterdir()] == []
    for key in (site.engines / ".store/entries").iterdir():
        (entry,) = (path for path in key.iterdir() if path.is_dir())
        assert fault_in(entry) is None
        assert {path.name for path in key.iterdir()} <= {entry.name, f"{entry.name}.rows.json"}


def plans_in(repository):
    return {
        int(path.name): (path / "model.plan").read_bytes() for path in repository.glob("a/[0-9]*")
    }


@pytest.mark.parametrize("half", [1, 2])
def test_a_kill_at_every_step_of_commit_publish_eviction_and_export(site, tmp_path, half):
    site.configure(EXPORT + '[store]\nmax_size = "1B"\ngrace = "0s"')
    site.drop("a.onnx", scale_model(2))
    site.once()
    old, repository = site.engine("a").read_bytes(), site.root / "triton/repository"
    site.drop("a.onnx", scale_model(3))
    folders = [site.engines, site.state, repository.parent]
    for folder in folders:
        shutil.copytree(
            folder, tmp_path / folder.name, symlinks=True, ignore=lambda *_: ["control.sock"]
        )

    shown = set()
    for step in itertools.count(half, 2):
        for folder in folders:
            shutil.rmtree(folder)
            shutil.copytree(tmp_path / folder.name, folder, symlinks=True)
        prefix = [sys.executable, CRASH_AT, str(step), site.root]
        if site.trtd("run", "--once", prefix=prefix, expect=None).returncode != -signal.SIGKILL:
            break
        assert fault_in(site.link("a")) is None, step
        shown.add(site.manifest("a")["recipe"]["model"])
        exported = plans_in(repository)

        site.trtd("run", "--once")
        new = site.engine("a").read_bytes()
        assert site.manifest("a")["recipe"]["model"] == sha256(scale_model(3)), step
        assert exported
        assert set(exported.values()) <= {old, new}, step
        assert list(plans_in(repository).values()) == [new], step
        assert len(list(site.engines.glob(".store/entries/*"))) == 1, step
        assert_tidy(site)
    assert step > 15
    assert shown == {sha256(scale_model(2)), sha256(scale_model(3))}


@pytest.mark.fresh
def test_kills_at_random_moments_of_a_busy_run(site):
    site.configure('[store]\nmax_size = "100KiB"\ngrace = "3s"')
    dice, factors = random.Random(0), dict.fromkeys(("a", "b", "deep/c"), 1)
    for name in factors:
        site.drop(f"{name}.onnx", scale_model(1))
    site.once()

    with Consumer([site.link(name) for name in factors]) as reader:
        for _ in range(KILLS):
            site.start()
            for _ in range(dice.randint(1, 6)):
                name = dice.choice(list(factors))
                factors[name] = dice.randint(1, 12)
                site.drop(f"{name}.onnx", scale_model(factors[name]))
                time.sleep(dice.uniform(0, 0.3))
            site.stop(signal.SIGKILL)
        site.once()

    assert (reader.faults, reader.reads > 100) == ([], True)
    for name, factor in factors.items():
        assert site.manifest(name)["recipe"]["model"] == sha256(scale_model(factor))
    assert_tidy(site)


def test_everything_is_on_disk_before_the_rename_that_shows_it(site, tmp_path):
    """A kill loses nothing that the kernel has; a power cut loses all that was not synced."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    site.drop("deep/a.onnx", scale_model())
    trace = [
        "strace",
        "-f",
        "-y",
        "--seccomp-bpf",
        "-e",
        "trace=fsync,/^rename",
        "-o",
        tmp_path / "t",
    ]
    subprocess.run([*trace, TRTD, "run", "--once"], cwd=site.root, env=site.env, check=True)

    entry = site.entry("deep/a")
    calls = iter((tmp_path / "t").read_text().splitlines())
    for expected in (
        r"fsync\(.*/entry/model\.engine>",
        r"fsync\(.*/\.manifest\.json\.\w+>",
        r"rename.*/entry/manifest\.json\"",
        r"fsync\(.*/entry>",
        r"fsync\(.*/entries>",
        rf"rename.*/entry\", .*{entry.name}\"",
        rf"fsync\(.*/{entry.parent.name}>",
        r"fsync\(.*/engines>",
        r"fsync\(.*/default>",
        r"rename.*/link\.\w+\", .*\"a@default\"",
        r"fsync\(.*/default/deep>",
    ):
        assert any(re.search(expected, call) for call in calls), expected
