"""Signals at awkward moments, and what commands say afterwards."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.harness.models import scale_model
from tests.harness.site import TRTD
from tests.harness.valve import Valve
from tests.operating.steps import serves

pytestmark = pytest.mark.fresh
# Runs a program, which signals itself at the first audit event of a kind that mentions a word.
SIGNAL_AT = """
import os, runpy, sys, time
number, kind, word, *sys.argv = sys.argv[1:]
unsent = [int(number)]

def audit(event, arguments):
    if unsent and event == kind and word in repr(arguments[:2]):
        if event == "os.rename":  # The signal is to come just after it.
            number = unsent.pop()
            os.rename(arguments[0], arguments[1], dst_dir_fd=arguments[3])
            os.symlink(os.readlink(arguments[1], dir_fd=arguments[3]), arguments[0])
            os.kill(os.getpid(), number)
            time.sleep(0.5)
        else:
            os.kill(os.getpid(), unsent.pop())

sys.addaudithook(audit)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def signal_at(number, event, word):
    return [Path(TRTD).with_name("python"), "-c", SIGNAL_AT, str(int(number)), event, word]


@pytest.mark.parametrize("module", ["click", "structlog"])
def test_sighup_while_the_daemon_is_loading_becomes_a_reload(site, module):
    site.start(prefix=signal_at(signal.SIGHUP, "import", module))

    site.eventually(lambda: site.events("reloaded the configuration"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_a_slot_published_in_the_daemons_last_instant_is_current(site, valve, number):
    site.drop("a.onnx", scale_model(2))
    valve.hold()
    site.start(prefix=signal_at(number, "os.rename", "a@default"))
    site.eventually(lambda: (site.engines / ".store/report.json").exists())
    site.eventually(lambda: [r["state"] for r in site.stored_report()["engines"]] == ["building"])
    valve.release()
    site.eventually(lambda: site.process.poll() is not None)
    site.stop()

    assert serves(site, "a", scale_model(2))
    assert site.trtd("path", "a").stdout == f"{site.engine('a')}\n"
    site.drop("a.onnx", scale_model(3))
    assert "a.onnx changed" in site.trtd("path", "a", expect=1).stderr


def test_with_the_report_missing_a_published_engine_is_not_denied(site):
    site.drop("a.onnx", scale_model())
    site.once()
    (site.engines / ".store/report.json").unlink()

    said = site.trtd("path", "a", expect=1).stderr
    assert f"has an engine, {site.engine('a')}" in said
    assert "trtd run --once" in said
    assert site.row("a")["path"] == str(site.engine("a"))
    assert site.once() == 0
    site.trtd("path", "a")


def test_a_build_in_the_background_of_a_script_ends_on_sigterm(site):
    (valve := Valve(site.root / "valve")).hold()
    site.configure(valve.target)
    command = [TRTD, "--config", site.config, "build", site.drop("a.onnx", scale_model(2))]
    deaf = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    with subprocess.Popen([*deaf, *command], cwd=site.root, env=site.env) as build:
        try:
            site.eventually((site.root / "valve/started").exists)
            build.terminate()
            assert build.wait(30) == 1
        finally:
            build.kill()
