"""`trtd selftest`, over the stand-ins and with no GPU at all."""

import asyncio
import json
import os
import shutil
from dataclasses import replace

import pytest

from tests.standins.host import A100, L4
from trtd.app.selftest import run, steps
from trtd.base.precisions import PRECISIONS
from trtd.config.loader import Origin, load

RUNS = ["run fp32 at min", "run fp32 at opt", "run fp32 at max"]
LAST = ["saved timings", "client session"]


def names(precision):
    runs = (name.replace("fp32", precision) for name in RUNS)
    return [f"build {precision}", f"load {precision}", *runs]


EVERY_STEP = ["probe", *(name for precision in PRECISIONS for name in names(precision)), *LAST]


def test_it_passes_in_a_container_and_leaves_nothing_behind(site, host, classic, tmp_path):
    host.set(gpus=[A100, L4])
    command = ["env", "-u", "CUDA_VISIBLE_DEVICES"]
    site.configure(classic.target(gpus=[L4.uuid], command=command) + '[build]\nprecision = "int8"')
    (temporary := tmp_path / "temporary").mkdir()
    site.env["TMPDIR"] = str(temporary)
    report = json.loads(site.trtd("selftest", "--json", "--strict").stdout)

    assert [(s["name"], s["outcome"]) for s in report["steps"]] == [
        (n, "passed") for n in EVERY_STEP
    ]
    assert (report["result"], report["targets"][0]["gpu"]) == ("passed", L4.name)
    assert {call.gpu for call in classic.calls()} == {L4.name}
    assert len({call.model for call in classic.calls("build")}) == len(PRECISIONS)
    assert [call.shapes["x"][0] for call in classic.calls("execute")[:3]] == [1, 4, 16]
    assert (list(temporary.glob("trtd*")), site.engines.exists()) == ([], False)


def test_with_no_gpu_it_says_what_it_could_not_check(site):
    site.config.unlink()
    site.env["CUDA_VISIBLE_DEVICES"] = ""
    *lines, summary = site.trtd("selftest").stdout.splitlines()
    assert len(lines) == len(EVERY_STEP)
    for line, name in zip(lines, EVERY_STEP, strict=True):
        outcome = "passed" if name.startswith(("probe", "build")) else "skipped"
        assert " ".join(line.split()).startswith(f"{outcome} default {name}")
        why = "keeps no timings" if name == "saved timings" else "no GPU was found"
        assert line.endswith(why) == (outcome == "skipped")
    assert summary.startswith(f"Incomplete: {1 + len(PRECISIONS)} passed, 0 failed")


def test_the_report_holds_no_secret(site):
    script = 'echo "Error: no $1 $2 $3 $MY_TOKEN https://me:inurl@example.invalid $HOME/x"; exit 1'
    command = ["sh", "-c", script, "sh", "--env=API_KEY=hunter2", "--password", "opensesame"]
    site.configure(f"[targets.default]\ncommand = {json.dumps(command)}")
    site.env |= {"MY_TOKEN": "fromtheenvironment", "HOME": str(site.root / "alice")}
    done = site.trtd("selftest", "--json", expect=1)

    report = json.loads(done.stdout)
    assert report["counts"] == {"passed": 0, "failed": 1, "skipped": len(EVERY_STEP) - 1}
    assert "Error: no" in report["steps"][0]["detail"]
    secrets = ("hunter2", "opensesame", "fromtheenvironment", "inurl", "alice")
    assert [secret for secret in secrets if secret in done.stdout + done.stderr] == []


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    asyncio.run(run._write_sample(folder, folder / "models"))
    return folder / "models"


@pytest.fixture
def selftest(site, host, sample, monkeypatch):
    """In this process, in fp32 alone and with a sample that is made once, to save time."""

    async def copy_sample(jobs_dir, models_dir):
        shutil.copytree(sample, models_dir)

    monkeypatch.setattr(os, "environ", site.env)
    monkeypatch.setattr(steps, "PRECISIONS", {"fp32": PRECISIONS["fp32"]})
    monkeypatch.setattr(run, "_write_sample", copy_sample)
    return lambda: asyncio.run(run.self_test(load(Origin(str(site.config))), lambda step: None))


def having(outcome, report):
    return {step.name: step.detail for step in report.steps if step.outcome == outcome}


@pytest.mark.parametrize(
    ("fault", "failed", "words"),
    [
        ({"reject_graphs": True}, ["build fp32"], "reshape changes volume"),
        ({"out_of_memory": True}, ["build fp32"], "lack of GPU memory"),
        ({"refuse_plans": True}, ["load fp32"], "does not load"),
        ({"kernel_fault": 719}, [*RUNS, "client session"], "unspecified launch failure"),
        ({"wrong_from_batch": 16}, RUNS[2:], "differs from ONNX Runtime"),
        ({"damage_timings": True}, ["saved timings"], "damaged"),
    ],
)
def test_each_fault_fails_its_own_step(classic, selftest, fault, failed, words):
    classic.misbehave(**fault)
    report = selftest()
    assert (report.result, list(having("failed", report))) == ("failed", failed)
    assert all(words in detail for detail in having("failed", report).values())
    assert set(having("skipped", report).values()) <= {
        f'"{failed[0]}" failed',
        "no engine was built",
    }


def test_a_precision_that_the_gpu_lacks_is_skipped_by_name(host, classic, selftest, monkeypatch):
    host.set(gpus=[A100])
    monkeypatch.setattr(steps, "PRECISIONS", {name: PRECISIONS[name] for name in ("fp32", "fp8")})
    report = selftest()
    assert (report.result, list(having("skipped", report))) == ("passed", ["build fp8"])
    assert "fp8 needs a GPU of compute capability 8.9" in having("skipped", report)["build fp8"]


def test_a_broken_driver_fails_the_probe(host, classic, selftest):
    host.set(fault="version_mismatch")
    report = selftest()
    assert "Reboot" in having("failed", report)["probe"]
    assert having("passed", report) == {}


def test_what_cannot_be_tried_is_skipped_and_never_passed(site, host, classic, selftest):
    host.set(gpus=[replace(A100, processes=[42])])
    report = selftest()
    skipped = having("skipped", report)
    assert (report.result, list(skipped)) == ("incomplete", ["saved timings"])
    assert "another process" in skipped["saved timings"]

    host.set(gpus=[replace(A100, free_memory=1 << 20)])
    report = selftest()
    assert (report.result, list(having("passed", report))) == ("incomplete", ["probe"])
    assert "free GPU memory" in having("skipped", report)["build fp32"]
    assert "0 failed" in site.trtd("selftest", "--strict", expect=1).stdout
