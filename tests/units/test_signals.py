import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, signal, sys
from trtd.base.concurrency import until_signalled

async def flooded():
    for _ in range(100_000):
        asyncio.get_running_loop().call_soon_threadsafe(int)
    signal.raise_signal(signal.Signals[sys.argv[1]])
    await asyncio.sleep(30)
    return "lost"

print(asyncio.run(until_signalled(flooded(), interrupted="heard")))
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_is_heard_when_the_loops_wake_up_socket_is_full(name):
    done = subprocess.run([sys.executable, "-c", PROGRAM, name], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("heard\n", "")
