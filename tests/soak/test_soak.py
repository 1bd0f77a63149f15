"""A short soak. `make soak` runs the long one."""

import re
import subprocess
import sys
from pathlib import Path

from tests.harness.clock import FakeClock
from tests.standins.installed import rtx_wheels


def test_a_short_soak_finds_nothing(namespace, tmp_path):
    # Each skips the test if it is not to be had.
    namespace("true"), FakeClock(tmp_path / "offset"), rtx_wheels()
    command = [sys.executable, "-m", "tests.soak", "--seconds", "14", "--seed", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert int(re.search(r"(\d+) reads", done.stdout)[1]) > 100
