"""Hooks, through the real command."""

import asyncio
import json
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.exports.repository import complaint, no_problem, problem
from tests.harness.models import scale_model
from trtd.launcher.hook import LONGEST_FACT, HookFailed, as_variable, run_hook

# Notes each call, waits while the file "hold" exists, and fails while "fail" does.
SCRIPT = """
import json, os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "300"])
call = {**os.environ, "argv": sys.argv[1:], "pids": [os.getpid(), child.pid]}
with open("calls", "a") as calls:
    print(json.dumps(call), file=calls)
while os.path.exists("hold"):
    time.sleep(0.02)
if os.path.exists("fail"):
    sys.exit("first line\\nthe server is down")
"""


class Recorder:
    def __init__(self, site):
        self._site = site
        self.hold, self.fail = site.root / "hold", site.root / "fail"
        (site.root / "hook.py").write_text(SCRIPT)

    def configure(self, key, *arguments, timeout="5m"):
        command = json.dumps([sys.executable, "-S", "hook.py", *arguments])
        self._site.configure(f'[hooks]\n{key} = {command}\ntimeout = "{timeout}"')

    def calls(self):
        path = self._site.root / "calls"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def until(self, count):
        self._site.eventually(lambda: len(self.calls()) >= count)
        return self.calls()

    def until_gone(self, call):
        self._site.eventually(lambda: not any(map(is_alive, call["pids"])))


def is_alive(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def hook(site):
    recorder = Recorder(site)
    yield recorder
    recorder.hold.unlink(missing_ok=True)


def publish(site, factor):
    """Publish new weights for "a", and return their key."""
    before = site.link("a").resolve()
    site.drop("a.onnx", scale_model(factor))
    site.eventually(lambda: site.link("a").resolve() != before)
    return site.manifest("a")["key"]


def test_a_publish_hook_is_told_the_facts_as_text_and_only_once(site, hook, tmp_path):
    name = "$(touch x); 'é' `y`"
    hook.configure("on_publish", "$TRTD_MODEL", "> z")
    site.env["NOTIFY_SOCKET"] = str(tmp_path / "notify")
    site.drop(f"{name}.onnx", scale_model())
    for _ in range(2):
        site.trtd("run", "--once", "--config", site.config, cwd=tmp_path)

    (call,) = hook.calls()
    assert {key: value for key, value in call.items() if key.startswith("TRTD_")} == {
        "TRTD_EVENT": "publish",
        "TRTD_TARGET": "default",
        "TRTD_MODEL": name,
        "TRTD_PROFILE": "default",
        "TRTD_PATH": str(site.engine(name)),
        "TRTD_ENTRY": str(site.entry(name)),
        "TRTD_KEY": site.manifest(name)["key"],
        "TRTD_ROLLBACK": "0",
    }
    assert call["argv"] == ["$TRTD_MODEL", "> z"]
    assert "NOTIFY_SOCKET" not in call
    hook.until_gone(call)


def test_a_new_hook_hears_of_what_is_published_and_then_of_every_publish_in_order(site, hook):
    site.start()
    first = publish(site, 2)
    hook.hold.touch()
    hook.configure("on_publish")
    site.trtd("reload")
    hook.until(1)

    second = publish(site, 3)
    site.trtd("rollback", "a")
    hook.hold.unlink()
    heard = [(call["TRTD_KEY"], call["TRTD_ROLLBACK"]) for call in hook.until(3)]
    assert heard == [(first, "0"), (second, "0"), (first, "1")]


def test_a_hook_ends_with_the_daemon_and_runs_again_after_it(site, hook):
    hook.configure("on_publish")
    hook.hold.touch()
    site.drop("a.onnx", scale_model())
    for count, how in enumerate([signal.SIGKILL, signal.SIGTERM], start=1):
        site.start()
        interrupted = hook.until(count)[-1]
        began = time.monotonic()
        site.stop(how)
        hook.until_gone(interrupted)
        assert time.monotonic() - began < 5

    hook.hold.unlink()
    site.trtd("run", "--once")
    assert [call["TRTD_KEY"] for call in hook.calls()] == [site.manifest("a")["key"]] * 3


def test_a_failing_hook_is_shown_and_retried_but_never_after_a_newer_publish(site, hook):
    hook.configure("on_publish")
    hook.fail.touch()
    site.start()
    first = publish(site, 2)
    problem(site, "on_publish hook for default/a@default", "exit code 1: the server is down")
    hook.until(2)

    second = publish(site, 3)
    site.eventually(lambda: hook.calls()[-1]["TRTD_KEY"] == second)
    hook.fail.unlink()
    site.eventually(lambda: site.events("ran a hook"))
    no_problem(site)
    keys = [call["TRTD_KEY"] for call in hook.calls()]
    assert keys == [first] * keys.count(first) + [second] * keys.count(second)


def test_a_time_out_ends_the_whole_group_and_a_missing_program_is_named(site, hook):
    hook.configure("on_publish", timeout="500ms")
    hook.hold.touch()
    site.drop("a.onnx", scale_model())
    site.start()
    problem(site, "stopped after 0.5s")
    hook.until_gone(hook.until(1)[0])

    site.configure('[hooks]\non_publish = ["./absent"]')
    site.trtd("reload")
    problem(site, "cannot start", "./absent")
    site.stop()
    assert "./absent" in complaint(site)


def test_a_failure_hook_hears_of_each_failure_once_even_across_a_crash(site, hook):
    hook.configure("on_failure")
    hook.hold.touch()
    site.drop("a.onnx", scale_model())
    site.drop("a.toml", '"nul\\u0000" = 1')
    site.start()
    hook.until(1)
    error = site.row("a")["error"]
    site.stop(signal.SIGKILL)
    (site.state / "on_failure.json").unlink(missing_ok=True)  # As if it died before saving.

    hook.hold.unlink()
    for _ in range(2):
        site.trtd("run", "--once", expect=1)
    heard = [(c["TRTD_EVENT"], c["TRTD_MODEL"], c["TRTD_ERROR"]) for c in hook.calls()]
    assert heard == [("failure", "a", error)] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("two\nlines, é", "two\nlines, é"),
        ("a\0b", r"a\x00b"),
        ("a\udcff", r"a\udcff"),
        ("x" * 200_000, "x" * LONGEST_FACT),
    ],
    ids=["plain", "NUL", "not UTF-8", "too long"],
)
def test_any_text_fits_in_a_variable(text, expected):
    assert as_variable(text) == expected


def test_a_failing_hook_does_not_repeat_a_secret_of_its_command(tmp_path):
    command = ["sh", "-c", 'echo "cannot use $2" >&2; exit 1', "sh", "--token", "hunter2hunter2"]
    with pytest.raises(HookFailed, match="cannot use") as failure:
        asyncio.run(run_hook(command, {}, tmp_path, 60))
    assert "hunter2" not in str(failure.value)
