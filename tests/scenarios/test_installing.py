"""trtd as users get it: outside the checkout, with nothing but its declared dependencies."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from tests.harness.models import scale_model

ROOT = Path(__file__).parents[2]


def closure(requirements):
    """The installed distributions that these need, directly or not, without any extras."""
    found = {}
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            found |= {distribution.name: distribution, **closure(distribution.requires)}
    return found


class Environment:
    """Links to trtd's declared dependencies, which `make` has already fetched from the index."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self._bin = folder / "bin"
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        for distribution in closure(WheelBuilder(str(ROOT)).metadata.core.dependencies).values():
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                (packages / name).symlink_to(distribution.locate_file(name))

    def pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--python", self._bin / "python", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    def assert_builds(self, site):
        site.drop("a.onnx", scale_model())
        command = [self._bin / "trtd", "run", "--once"]
        done = subprocess.run(command, cwd=site.root, env=site.env, capture_output=True, text=True)
        assert done.returncode == 0, done
        assert site.engine("a").read_bytes()[:4] == b"vtrt"


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "env")


def test_a_wheel_installs_a_trtd_that_builds(site, environment, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    done = environment.pip("install", "--no-compile", "--no-index", wheel)
    assert done.returncode == 0, done
    environment.assert_builds(site)


def test_a_git_url_installs_a_trtd_that_builds(site, environment, tmp_path):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a git checkout")
    done = environment.pip("install", "--no-compile", "--no-deps", f"git+{ROOT.as_uri()}")
    if done.returncode and environment.pip("download", "-d", tmp_path, "hatchling").returncode:
        pytest.skip("needs a package index, which could not be reached")
    assert done.returncode == 0, done
    environment.assert_builds(site)
