"""A file that arrives is taken up without a scan, but only as a scan would take it."""

import asyncio
import contextlib
import threading

import pytest

from tests.harness.models import scale_model
from tests.harness.site import sha256
from trtd.config.loader import Origin, load
from trtd.models.discovery import find_arrival, find_models
from trtd.store.history import History
from trtd.watch.catalogue import Catalogue

ALIAS = '[[overrides]]\nmatch = "v*"\nname = "latest"\n[[overrides]]\nmatch = "x"\nname = "y"'


@pytest.fixture
def config(site):
    site.configure(ALIAS, ignore=["drafts", "*.tmp"])
    for name in ("a.onnx", "deep/b.onnx", "drafts/c.onnx", "v1.onnx", "a@small/d.onnx"):
        site.drop(name, scale_model())
    return load(Origin(str(site.config)))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("new.onnx", "new"),
        ("a.onnx", "a"),
        ("deep/New.ONNX", "deep/New"),
        ("x.onnx", "y"),
        ("a.ONNX", None),
        ("v0.onnx", None),
        ("a.toml", None),
        (".hidden.onnx", None),
        ("new.tmp.onnx", None),
        ("drafts/new.onnx", None),
        ("unwalked/new.onnx", None),
        ("a@small/new.onnx", None),
        ("\udcff.onnx", None),
    ],
)
def test_an_arrival_is_named_as_the_next_walk_names_it_or_left_to_it(site, config, file, name):
    before = find_models(config)
    found = find_arrival(config, before, str(site.drop(file, b"").resolve()))
    assert found == (name and find_models(config).models[name])


def test_a_link_to_a_folder_is_no_arrival(site, config):
    before, link = find_models(config), site.models.resolve() / "folder.onnx"
    link.symlink_to("deep")
    assert find_arrival(config, before, str(link)) is None


def test_an_arrival_need_not_wait_for_a_scan_and_outlasts_one_that_missed_it(
    site, config, monkeypatch
):
    walked, admitted = threading.Event(), threading.Event()

    def slow_walk(config):
        listing = find_models(config)
        walked.set()
        admitted.wait(90)
        return listing

    async def read_an_arrival(history):
        changed = asyncio.Event()
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            catalogue = Catalogue(config, history, tasks, lambda name: changed.set())
            await catalogue.scan()
            admitting = tasks.create_task(catalogue.admit_arrivals())
            monkeypatch.setattr("trtd.watch.catalogue.find_models", slow_walk)
            scanning = tasks.create_task(catalogue.scan())
            await asyncio.to_thread(walked.wait)

            catalogue.request_scan(str(site.drop("new.onnx", scale_model(7)).resolve()))
            while "new" not in catalogue.models or catalogue.is_catching_up:
                changed.clear()
                await changed.wait()
            admitted.set()
            await scanning
            admitting.cancel()
            catalogue.stop()
        return catalogue.models["new"].reading.outcome

    with contextlib.closing(History(site.root / "history")) as history:
        assert asyncio.run(read_an_arrival(history)).graph.sha256 == sha256(scale_model(7))
