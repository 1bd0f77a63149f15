"""The README and the first steps work as written, and print what they show."""

import re

import pytest

from tests.harness import downloads
from tests.harness.manual import ROOT, Reader


@pytest.fixture
def new_user(site):
    """A site with no configuration and no models folder."""
    site.config.unlink()
    site.models.rmdir()
    site.engines, site.state = site.root / "home/trtd/engines", site.root / "home/trtd/state"
    return site


def test_the_readme_turns_minilm_into_an_fp16_engine(new_user):
    site, reader = new_user, Reader(new_user, "README.md")
    reader.take("pip install .")
    download = reader.steps[0]
    pattern = r"https://huggingface.co/(\S+)/resolve/main/(\S+)"
    cached = downloads.download(*re.search(pattern, download.code).groups())
    download.code = re.sub(pattern, cached.as_uri(), download.code)
    reader.run("curl")

    reader.run("trtd run")
    assert site.manifest("minilm")["recipe"]["settings"]["precision"] == "fp16"
    assert site.engine("minilm").stat().st_size < 0.6 * cached.stat().st_size

    reader.steps[0].code += "print(path, engine is None)"
    no_gpu = site.manifest("minilm")["built_with"]["gpu"] is None
    plan = site.engine("minilm").resolve().relative_to(site.engines)
    assert f"{plan} {no_gpu}" in reader.run("deserialize_cuda_engine")

    assert "make test" in reader.take("make run").code
    reader.assert_finished()


def test_the_first_steps_work_as_written(new_user):
    site, reader = new_user, Reader(new_user, "docs/first-steps.md")
    (site.root / "examples").symlink_to(ROOT / "examples")
    reader.take("pip install .")
    start = reader.take("trtd run").code
    site.start(prefix=["bash", "-ec", start.replace("trtd run", "exec trtd run")])
    site.eventually(lambda: site.events("watching"))

    reader.run("sample_model")
    reader.run("trtd inspect")
    old = site.entry("sample")
    assert "HISTORY" in reader.run("--seed 1")
    new = site.entry("sample")
    reader.run("trtd rollback")
    assert site.entry("sample") == old != new
    reader.run("trtd unpin")
    site.until("sample@default", serving="current")
    assert "sample.onnx" in reader.run("echo broken")
    reader.run("--usable")
    assert site.entry("sample") == new
    assert (site.builds_started, site.row("sample@bulk")["state"]) == (5, "failed")
    reader.assert_finished()
