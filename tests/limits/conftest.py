import os
from pathlib import Path

import pytest


@pytest.fixture
def crash(site, tmp_path):
    """Has the next few workers with a task die. Returns how many have yet to, when asked."""
    (folder := tmp_path / "crashes").mkdir()
    paths = (str(Path(__file__).with_name("startup")), site.env.get("PYTHONPATH"))
    site.env |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "CRASHES": str(folder)}

    def crash(task, times=1):
        for count in range(times):
            (folder / f"{task}.{count}").touch()
        return lambda: len(list(folder.glob(f"{task}.*")))

    return crash


@pytest.fixture
def fast_timer(site, crash):
    return lambda timer, speed: site.env.update(FAST_TIMER=f"{timer} {speed}")
