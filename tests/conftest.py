import gc
import os

import pytest

pytest.register_assert_rewrite("tests.harness")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on the shared cores.
# The tests start trtd hundreds of times, and compiling it afresh would be a third of each start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from tests.harness.namespace import Namespace  # noqa: E402
from tests.harness.site import Site  # noqa: E402
from tests.harness.templates import Templates  # noqa: E402
from tests.harness.valve import Valve  # noqa: E402

_TEMPLATES = Templates()


def pytest_addoption(parser):
    parser.addoption("--fresh", action="store_true", help="as if each test were marked `fresh`")


def pytest_configure(config):
    config.addinivalue_line("markers", "fresh: trtd and its workers are not forked from templates")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What it imports and makes lives to the end, so looking for garbage among that is waste."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # These mostly wait, and would otherwise come last, with the cores idle.
    items.sort(key=lambda item: item.path.parent.name not in ("soak", "sources"))
    # Tests that share a module's fixture go to one worker, or each would set it up again.
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        if any(definitions[-1].scope == "module" for definitions in fixtures):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_fresh = item.config.getoption("fresh") or any(map(item.get_closest_marker, ("fresh", "gpu")))
    Site.templates = None if is_fresh else _TEMPLATES


def pytest_sessionfinish():
    _TEMPLATES.close()


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path / "site")
    yield site
    site.close()


@pytest.fixture
def valve(site, tmp_path):
    """The site's default target runs its workers through a `Valve`."""
    valve = Valve(tmp_path / "valve")
    site.configure(valve.target)
    return valve


@pytest.fixture
def namespace(site):
    made = []
    yield lambda setup: made.append(Namespace(site, setup)) or made[0]
    for namespace in made:
        namespace.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs everything but a GPU, so there any other skip is a fault."""
    report = yield
    if os.environ.get("TESTS_MUST_RUN") and report.skipped and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if os.environ.get("TESTS_MUST_RUN") and report.skipped:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report
