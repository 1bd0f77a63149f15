"""A models folder, a configuration and the real `trtd` command, in a temporary folder."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.harness import fork_server, forks
from trtd.base.errors import NoDaemon
from trtd.control.client import ask
from trtd.control.messages import Status
from trtd.status.report import Report

TRTD = str(Path(sys.executable).with_name("trtd"))
PATIENCE = 90.0


def eventually(condition, describe=str, patience=PATIENCE):
    """Wait for a truthy result, and return it."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < patience, f"gave up waiting\n{describe()}"
        time.sleep(min(0.03 + waited / 10, 0.15))  # Asking often takes the cores from the work.
    return result


def sha256(content):
    content = content if isinstance(content, bytes) else content.SerializeToString()
    return hashlib.sha256(content).hexdigest()


class Site:
    """Slots are named as on the command line: `a`, or `a@small`."""

    templates = None  # While a test runs that needs no fresh interpreters, what to fork from.

    def __init__(self, root):
        self.root = root
        self.models = root / "models"
        self.engines = root / "engines"
        self.state = root / "state"
        self.config = root / "trtd.toml"
        self.process = None
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("TRTD_")}
        self.env |= {"XDG_STATE_HOME": str(root / "home"), "XDG_CONFIG_HOME": str(root / "home")}
        self.models.mkdir(parents=True, exist_ok=True)
        self.configure()

    def configure(self, text="", **watch):
        """`text` is more TOML, in sections. Keywords are keys of [watch]."""
        watch = {"settle": "0s", "rescan": "60s", **watch}
        lines = ['models_dir = "models"', 'engines_dir = "engines"', "[watch]"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in watch.items()]
        self.config.write_text("\n".join([*lines, text]))

    def drop(self, name, content):
        """Deliver a file whole, by rename. `content` is a model, a path, bytes or text."""
        if isinstance(content, Path):
            content = content.read_bytes()
        elif not isinstance(content, bytes | str):
            content = content.SerializeToString()
        staged, path = self.root / "staged", self.models / name
        staged.write_bytes(content.encode() if isinstance(content, str) else content)
        path.parent.mkdir(parents=True, exist_ok=True)
        return staged.replace(path)

    def trtd(self, *arguments, expect=0, prefix=(), **options):
        """Run a command, and check its exit code unless `expect` is None."""
        command = [*prefix, TRTD, *map(str, arguments)]
        options = {"cwd": self.root, "env": self.env, "timeout": 4 * PATIENCE, **options}
        script = self._to_fork(command, options["env"])
        if script and options.keys() == {"cwd", "env", "timeout"}:
            done = self.templates.run(script, **options)
        else:
            done = subprocess.run(command, **options, capture_output=True, text=True)
        assert expect in (None, done.returncode), f"{done}\n{self.describe()}"
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def once(self, *arguments, expect=0):
        """`run --once`, and the number of builds that it started."""
        self.trtd("run", "--once", *arguments, expect=expect)
        return self.stored_report()["daemon"]["builds_started"]

    def stored_report(self):
        return json.loads((self.engines / ".store/report.json").read_bytes())

    def start(self, *arguments, prefix=()):
        self.launch(*arguments, prefix=prefix)
        eventually(self._answers, self.describe)
        return self

    def launch(self, *arguments, prefix=(), command="run"):
        """Start a command as the site's process, without waiting for it."""
        arguments = [*prefix, TRTD, command, *map(str, arguments)]
        with (self.root / "daemon.log").open("ab") as log:
            options = {"cwd": self.root, "env": self.env, "stdout": log, "stderr": log}
            if script := self._to_fork(arguments, self.env):
                self.process = self.templates.start(script, **options)
            else:
                self.process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, **options)

    def stop(self, how=signal.SIGTERM):
        process, self.process = self.process, None
        process.send_signal(how)
        try:
            return process.wait(PATIENCE)
        finally:
            process.kill()

    def restart(self):
        assert self.stop() == 0, self.describe()
        return self.start()

    def status(self):
        """What `status --json` prints; from a running daemon, without a process for each poll."""
        if self.process:
            assert self.process.poll() is None, self.describe()
            return json.loads(json.dumps(ask(self.state, Status(), Report, PATIENCE).public()))
        return json.loads(self.trtd("status", "--json").stdout)

    @property
    def builds_started(self):
        return self.status()["daemon"]["builds_started"]

    def target(self, name="default"):
        return next(target for target in self.status()["targets"] if target["name"] == name)

    def row(self, slot, target="default"):
        rows = [row for row in self.status()["engines"] if row["target"] == target]
        named = (r for r in rows if slot in (r["model"], f"{r['model']}@{r['profile']}"))
        return next(named, None)

    def until(self, slot, target="default", **fields):
        """Wait for a row whose fields equal these values, or pass these predicates."""

        def matching():
            row = self.row(slot, target)
            tests = (v(row[k]) if callable(v) else row.get(k, ...) == v for k, v in fields.items())
            return row if row and all(tests) else None

        return self.eventually(matching)

    def eventually(self, condition):
        return eventually(condition, self.describe)

    def wait(self, *selectors, expect=0):
        return self.trtd("wait", *selectors, "--timeout", 2 * PATIENCE, expect=expect)

    def link(self, slot, target="default"):
        return self.engines / target / (slot if "@" in slot else f"{slot}@default")

    def entry(self, slot, target="default"):
        return self.link(slot, target).resolve(strict=True)

    def manifest(self, slot, target="default"):
        return json.loads((self.link(slot, target) / "manifest.json").read_text())

    def engine(self, slot, target="default"):
        return self.link(slot, target) / self.manifest(slot, target)["main"]

    def log(self):
        path = self.root / "daemon.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def events(self, name):
        lines = (json.loads(line) for line in self.log().splitlines() if line.startswith("{"))
        return [line for line in lines if line["event"] == name]

    def workers(self):
        """The process ids of this site's workers, whoever their parent now is."""
        found = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                words = path.read_bytes()
                if fork_server.__name__.encode() in words:  # That is its template's command line.
                    words = os.fsencode(path.with_name("cwd").readlink())
                if os.fsencode(self.state / "jobs") in words:
                    found.append(int(path.parent.name))
        return found

    def has_no_job_files(self):
        """But for the code of each worker that stays for the next job."""
        with contextlib.suppress(FileNotFoundError):
            held = [os.listdir(folder) for folder in (self.state / "jobs").iterdir()]
            return held == [["worker.pyz"]] * len(self.workers())
        return False

    def describe(self):
        report = self.engines / ".store/report.json"
        return f"{self.log()[-6000:]}\n{report.read_text()[:6000] if report.exists() else ''}"

    def close(self):
        if self.process:
            self.stop()
        assert "Traceback" not in self.log(), self.log()

    def _to_fork(self, command, env):
        """Its Python script with the arguments, or None if it needs a new interpreter."""
        if not (self.templates and forks.suits(env)):
            return None
        if command[0] == sys.executable and str(command[1]).endswith(".py"):
            return command[1:]
        return command if command[0] == TRTD else None

    def _answers(self):
        with contextlib.suppress(NoDaemon):
            return self.status()
        return None
