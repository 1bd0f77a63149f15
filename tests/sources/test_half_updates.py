"""A graph and its weights arrive one after the other, and the old of one fits the new of other."""

import asyncio
import contextlib
import os
import time

import pytest
from msgspec import structs

from tests.harness.models import scale_model, split_weights
from tests.harness.site import sha256
from trtd.config.loader import Origin, load
from trtd.models.results import SourceModel
from trtd.store.history import History
from trtd.watch.catalogue import Catalogue


def version(number, data="a.data"):
    model = scale_model(number)
    model.doc_string = f"version {number}"
    return dict(zip(("a.onnx", data), split_weights(model, data), strict=True))


OLD, NEW = version(2), version(3)
DAY = 24 * 3600
EITHER_ORDER = pytest.mark.parametrize(
    ("first", "second"), [("a.onnx", "a.data"), ("a.data", "a.onnx")]
)


def deliver(site, files, *names):
    for name in names or files:
        site.drop(name, files[name])


def waits_for(site):
    """What a trtd that has just started waits for, if anything."""

    async def read(history):
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            catalogue = Catalogue(load(Origin(str(site.config))), history, tasks, lambda name: None)
            await catalogue.scan()
            if reading := catalogue.models["a"].task:  # It may have ended during the scan.
                await reading
            catalogue.stop()
        return catalogue.models["a"].reading.outcome

    with contextlib.closing(History(site.root / "history")) as history:
        outcome = asyncio.run(read(history))
    return "" if isinstance(outcome, SourceModel) else outcome.reason


def built_from(site, name):
    recipe = site.manifest(name)["recipe"]
    return [recipe["model"], *recipe["external"].values()]


@pytest.fixture
def known(site):
    deliver(site, OLD)
    assert not waits_for(site)
    return site


@EITHER_ORDER
def test_either_half_waits_for_the_other_across_restarts(known, first, second):
    deliver(known, NEW, first)
    for _ in range(2):
        assert f'for a new "{second}" to go with the new "{first}"' in waits_for(known)
    deliver(known, NEW, second)
    assert not waits_for(known)

    deliver(known, version(4), first)  # The version before it was never published.
    assert second in waits_for(known)


def let_the_wait_run_out(site):
    site.configure(weights_wait="0s", graph_wait="0s")
    assert not waits_for(site)
    site.configure()


@EITHER_ORDER
def test_a_late_half_completes_its_update_and_the_next_one_waits(known, first, second):
    deliver(known, NEW, first)
    let_the_wait_run_out(known)
    deliver(known, NEW, first)  # A second try of the same upload.
    assert not waits_for(known)
    deliver(known, NEW, second)
    assert not waits_for(known)

    deliver(known, version(4), second)
    assert f'for a new "{first}"' in waits_for(known)


@EITHER_ORDER
@pytest.mark.parametrize("sign", ["a day later", "another export", "a temporary copy"])
def test_a_new_update_is_not_taken_for_a_late_half(known, first, second, sign):
    deliver(known, NEW, first)
    let_the_wait_run_out(known)
    if sign == "a day later":
        with contextlib.closing(History(known.root / "history")) as history:
            pair = history.pairs()["a"]
            history.note_pair("a", structs.replace(pair, wait_ended=pair.wait_ended - DAY))
    elif sign == "a temporary copy":
        known.drop(f".{first}.Xb3kQ9", b"growing")
    deliver(known, version(4), second)
    if sign == "another export":
        os.utime(known.models / second, (time.time() - DAY,) * 2)

    assert f'for a new "{first}"' in waits_for(known)


def test_weights_named_after_the_graph_are_no_temporary_copy_of_it(site):
    deliver(site, version(2, "a.onnx.data"))
    assert not waits_for(site)
    deliver(site, version(3, "a.onnx.data"), "a.onnx")
    let_the_wait_run_out(site)
    deliver(site, version(3, "a.onnx.data"), "a.onnx.data")
    assert not waits_for(site)


def test_the_last_whole_version_can_be_put_back_after_a_wait_ran_out(known):
    deliver(known, NEW, "a.onnx")
    let_the_wait_run_out(known)
    deliver(known, OLD, "a.onnx")
    assert not waits_for(known)


def test_only_a_checksum_file_of_both_vouches_for_a_pair(known):
    deliver(known, NEW, "a.onnx")
    known.drop("a.onnx.sha256", sha256(NEW["a.onnx"]))
    known.drop("a.data.sha256", sha256(OLD["a.data"]))
    assert "a.data" in waits_for(known)

    known.drop("a.onnx.sha256", f"{sha256(NEW['a.onnx'])}  a.onnx\n{sha256(OLD['a.data'])}  a.data")
    assert not waits_for(known)


def test_weights_that_are_delivered_again_have_arrived_but_a_chmod_is_no_delivery(known):
    deliver(known, NEW, "a.onnx")
    (known.models / "a.data").chmod(0o664)
    assert "a.data" in waits_for(known)
    os.utime(known.models / "a.data", (1, 1))
    assert not waits_for(known)


def test_the_wait_runs_from_the_change_and_goes_on_while_rsync_writes(known):
    known.configure(weights_wait="3s")  # Longer than a busy host takes for one round.
    deliver(known, NEW, "a.onnx")
    ends_at = time.monotonic() + 3.5
    while time.monotonic() < ends_at:
        known.drop(".a.data.Xb3kQ9", b"growing")
        assert "a.data" in waits_for(known)
    known.eventually(lambda: not waits_for(known))


def test_a_source_is_polled_again_before_half_an_update_is_published(site, hub):
    hub.push(OLD)
    site.configure(hub.table())
    site.once()
    for lost in site.state.glob("history.*"):  # The published engine tells what the pair was.
        lost.unlink()

    hub.push({"a.onnx": NEW["a.onnx"]})
    site.configure(hub.table('interval = "1h"'), weights_wait="2s")
    site.launch("--once")
    site.eventually(lambda: 'a new \\"a.data\\"' in site.log() or site.process.poll() is not None)
    hub.push(NEW)
    process, site.process = site.process, None

    assert process.wait(90) == 0
    assert built_from(site, "acme/a") == [sha256(content) for content in NEW.values()]
    assert site.stored_report()["daemon"]["builds_started"] == 1
