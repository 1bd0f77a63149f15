"""A target's `command` runs its workers somewhere else."""

import signal
import subprocess
import sys

import pytest

from tests.harness.models import scale_model
from tests.hosts import container
from tests.standins.host import A100, L4


@pytest.fixture
def runner(site):
    if subprocess.run([*container.NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return [sys.executable, "-IS", container.__file__, str(site.root), "{job_dir}", "{gpu_uuid}"]


def test_a_container_builds_and_its_builder_stops_with_the_job(site, host, classic, runner):
    def is_building():
        return classic.calls("build")[-1].end is None and site.workers()

    host.set(gpus=[A100, L4])
    command = [
        *runner,
        "env",
        "JOB={job_dir}/../{job_id}",
        "sh",
        "-c",
        'cd "$JOB" && exec "$@"',
        "sh",
    ]
    site.configure(classic.target(command=command, gpus=[L4.uuid]))
    site.drop("a.onnx", scale_model())
    site.start().until("a", state="ready")
    assert site.manifest("a")["verified"] == "outputs"
    assert {(call.pid, call.visible_devices) for call in classic.calls()} == {(1, L4.uuid)}

    classic.misbehave(hold_builds=True)
    site.trtd("rebuild", "a")
    site.eventually(is_building)
    site.trtd("cancel", "a")
    site.eventually(lambda: not site.workers())

    site.trtd("rebuild", "a")
    site.eventually(lambda: len(classic.calls("build")) == 3)
    site.stop(signal.SIGKILL)
    site.eventually(lambda: not site.workers())


def test_a_runner_that_withholds_its_input_is_told_about_it(site):
    site.configure(
        "[targets.default]\ncommand = ['sh', '-c', '\"$@\" </dev/null', 'sh']\n"
        f"python = '{sys.executable}'"
    )
    assert "a container runner needs -i" in site.trtd("doctor", expect=1).stdout
