"""Checks trtd on this host's GPU, goes on past any failure, and writes one report."""

import importlib.metadata
import json
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import click

from benchmarks.gpu.engines import Engines
from benchmarks.gpu.models import subjects
from benchmarks.gpu.report import Outcome, Report
from tests.harness.site import TRTD, Site
from trtd.base.precisions import PRECISIONS
from trtd.runtime import gpus
from trtd.runtime.failures import Unavailable

ROOT = Path(__file__).parents[2]
# Seconds into the run. Engines are timed last, when nothing else is using the GPU.
CHECKS_END, TIMING_ENDS = 320, 450
PACKAGES = ("trtd", "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxscript")


def describe_host(report: Report) -> int | None:
    """Returns the first GPU's compute capability."""
    try:
        found = gpus.read()
    except Unavailable as error:
        found = {"driver": str(error)}
    kinds = [gpu["kind"] for gpu in found.get("gpus", ())]
    names = ", ".join(f"{kind['name']} (SM{kind['capability']})" for kind in kinds)
    installed = (each for name in PACKAGES for each in importlib.metadata.distributions(name=name))
    versions = {each.name: each.version for each in reversed(list(installed))}
    report.heading += [
        f"GPUs: {names or 'none'}. Driver: {found.get('driver', 'none')}.",
        f"Python {platform.python_version()}, {', '.join(map(' '.join, versions.items()))}.",
    ]
    return kinds[0]["capability"] if kinds else None


def doctor(report: Report, site: Site) -> None:
    done = report.run(TRTD, "doctor", "--json", until=CHECKS_END, cwd=site.root, env=site.env)
    for finding in json.loads(done.stdout)["findings"]:
        if finding["level"] != "note":
            report.note(
                "doctor", "passed" if finding["level"] == "ok" else "failed", finding["text"]
            )


def selftest(report: Report, site: Site) -> None:
    done = report.run(TRTD, "selftest", "--json", until=CHECKS_END, cwd=site.root, env=site.env)
    for step in json.loads(done.stdout)["steps"]:
        outcome = "not checked" if step["outcome"] == "skipped" else step["outcome"]
        if step["applies"]:
            report.note(f"selftest: {step['name']}", outcome, step["detail"])


def gpu_tests(report: Report, site: Site, python: str) -> None:
    results = site.root / "tests.xml"
    command = (sys.executable, "-m", "pytest", "-m", "gpu", "tests/gpu", "-p", "no:cacheprovider")
    # The host's own plugins are no part of these tests.
    env = site.env | {"GPU_TEST_PYTHON": python, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = report.run(*command, "-v", f"--junitxml={results}", until=CHECKS_END, cwd=ROOT, env=env)
    if done.returncode not in (0, 1):
        raise RuntimeError(f"pytest could not run them (exit {done.returncode})")
    for case in ElementTree.parse(results).iter("testcase"):
        outcome: Outcome = "passed"
        if len(case):
            outcome = "not checked" if case[0].tag == "skipped" else "failed"
        report.note(
            case.attrib["name"], outcome, case[0].get("message", "")[:500] if len(case) else ""
        )


@click.command(help=__doc__)
@click.option("--report", "file", type=Path, default="gpu-report.md", show_default=True)
@click.option("--python", default=sys.executable, help="The interpreter whose TensorRT to use.")
@click.option("--backend", default="tensorrt-rtx", show_default=True)
def main(file: Path, python: str, backend: str) -> None:
    report = Report(file.absolute())
    capability, wanted = describe_host(report), []
    for subject in subjects():
        if capability and capability < PRECISIONS[subject.precision].least_capability:
            report.note(f"build {subject.name}", "not checked", "this GPU lacks the precision")
        else:
            wanted.append(subject)

    def attempt(name, check, *arguments) -> None:
        with report.attempting(name):
            check(*arguments)

    with tempfile.TemporaryDirectory(prefix="trtd-kit-") as folder:
        site = Site(Path(folder))
        site.configure(f'[targets.default]\nbackend = "{backend}"\npython = {json.dumps(python)}')
        engines = Engines(site, python, report, wanted)
        attempt("doctor", doctor, report, site)
        with ThreadPoolExecutor() as pool:
            pool.submit(attempt, "selftest", selftest, report, site)
            pool.submit(attempt, "the tests marked gpu", gpu_tests, report, site, python)
            pool.submit(attempt, "the builds", engines.build, CHECKS_END)
        engines.measure(TIMING_ENDS, None if capability else "no GPU was found")
    report.save()
    print(f"{report.summary} The report is {report.path}")
    sys.exit(1 if report.count("failed") else 0)


if __name__ == "__main__":
    main()
