"""The site under test, what has been done to it, and what must therefore be true of it."""

import os
import re
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

from tests.harness.clock import FakeClock
from tests.harness.models import split_weights
from tests.harness.site import Site, sha256
from tests.soak.versions import model_of, version_in, weights_of
from tests.standins.installed import OLD_RTX, header_version, install_rtx
from trtd.base.errors import NoDaemon

PLAIN, SPLIT, PASSING = ("a", "deep/b"), "split", "passing"
# Those that always have an engine. The passing one comes and goes.
SERVED = (*PLAIN, SPLIT)
DISKS = ("engines", "state", "log")
LONGEST_COMMAND = 60
SETTINGS = """[store]
max_size = "400KiB"
grace = "3s"
[audit]
schedule = "* * * * *"
[targets.default]
"""


class World:
    """Needs a mount namespace of its own."""

    def __init__(self, root):
        self.site = site = Site(root)
        for disk in DISKS:
            (root / disk).mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-osize=32m", "tmpfs", root / disk], check=True)
        (root / "daemon.log").symlink_to("log/daemon.log")
        self.install(OLD_RTX)
        site.configure(
            f'{SETTINGS}python = "{root}/serving/bin/python"',
            settle="100ms",
            rescan="2s",
            retire_after="2s",
        )
        self.clock = FakeClock(root / "offset")
        self.commands = 0
        self.whole = {name: {} for name in (*SERVED, PASSING)}  # Weights, by version.
        self.latest = {}  # The version in each model's files, or None while they are bad or held.
        self.pinned = {}  # The version that each rolled-back slot must hold.
        self.survivals = Counter()  # By what the slot's state then was.
        for name in SERVED:
            self.deliver(name, 0)
        self.start()
        site.wait()

    def start(self):
        self.site.start(prefix=self.clock.prefix)

    def install(self, library):
        install_rtx(self.site.root / "serving", library)
        self.library = library

    def version_served(self, name):
        return version_in(self.site.entry(name), name, self.whole[name])

    def restart(self, how, loses_records):
        code = self.site.stop(how)
        assert code == (0 if how == signal.SIGTERM else -how), f"the daemon exited with {code}"
        for record in self.site.engines.glob(".store/records/slot.*") if loses_records else ():
            record.write_bytes(b"")
        self.start()

    def vouch_for(self, name, version):
        """Replaced whole, since readers are looking."""
        self.whole[name] = {version: weights_of(name, version)} | self.whole[name]
        self.latest[name] = version

    def deliver(self, name, version):
        self.vouch_for(name, version)
        if name == SPLIT:
            self.site.drop(f"{name}.data", self.announce(version))
        else:
            self.site.drop(f"{name}.onnx", model_of(name, version))

    def announce(self, version):
        """Deliver the split model's checksum file and graph, and return its weights."""
        graph, weights = split_weights(model_of(SPLIT, version), f"{SPLIT}.data")
        listed = f"{sha256(graph)}  {SPLIT}.onnx\n{sha256(weights)}  {SPLIT}.data\n"
        self.site.drop(f"{SPLIT}.onnx.sha256", listed)
        self.site.drop(f"{SPLIT}.onnx", graph)
        return weights

    def command(self, *arguments, expect=(0, 1), limit=LONGEST_COMMAND):
        """Fails on a traceback, and raises TimeoutExpired if the command hangs."""
        self.commands += 1
        done = self.site.trtd(*arguments, expect=None, timeout=limit)
        assert done.returncode in expect, done
        assert not re.search("fault in trtd|The daemon failed", done.stdout + done.stderr), done
        return done

    def check(self):
        """What holds at every moment."""
        assert self.site.process.poll() is None, "the daemon exited"
        for name, version in self.pinned.items():
            assert self.version_served(name) == version, f"{name} did not keep its pin"

    def check_survival(self):
        """With every pin, hold and bad file left as it is, each slot gets an engine that loads."""

        def rows():
            found = [row for row in self._rows() if row["model"] in SERVED and row["loadable"]]
            libraries = {header_version(self.site.engine(name)) for name in SERVED}
            return len(found) == len(SERVED) and libraries == {self.library} and found

        self.free_disks()
        self.command("resume", expect=[0])
        self.command("audit")
        self.command("rebuild", "--failed")  # What was cancelled.
        for row in self.site.eventually(rows):
            self.survivals["held" if row.get("held") else row["state"]] += 1
        self.command("wait", "--usable", *SERVED, expect=[0])
        self.check()

    def free_disks(self):
        for disk in DISKS:
            (self.site.root / disk / "ballast").unlink(missing_ok=True)

    def settle(self):
        """Undo every fault. Each slot must then come to hold its model's latest weights."""
        site = self.site
        self.clock.shift(0)
        self.check_survival()
        self.pinned.clear()
        for name in [name for name, version in self.latest.items() if version is None]:
            self.deliver(name, 0)
        self.command("unpin", "*", expect=[0])
        self.command("rebuild", "--failed")  # What was cancelled.
        site.eventually(self._is_current)
        site.eventually(lambda: self.command("status", "--check").returncode == 0)
        site.eventually(lambda: not any((site.engines / ".store/scratch").iterdir()))
        site.eventually(site.has_no_job_files)
        assert "Traceback" not in site.log(), "the log has a traceback"

    def measure(self):
        """The daemon's process id, resident bytes and open files. Probes come and go."""
        pid, samples = self.site.process.pid, []
        for _ in range(10):
            samples.append(len(os.listdir(f"/proc/{pid}/fd")))
            time.sleep(0.05)
        resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return pid, int(resident[1]) << 10, min(samples)

    def _rows(self):
        try:
            return [row for row in self.site.status()["engines"] if not row["retiring"]]
        except NoDaemon:  # Its socket was deleted a moment ago.
            return []

    def _is_current(self):
        for row in (rows := self._rows()):
            if row.get("held_for") == ["rejected"]:
                self.command("accept", row["model"])
        if {(row["model"], row["state"]) for row in rows} != {(n, "ready") for n in self.latest}:
            return False
        return all(self.version_served(name) == version for name, version in self.latest.items())
