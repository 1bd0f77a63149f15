from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.hosts.readings import L4
from trtd.backends.readings import Target
from trtd.builds.spec import BuildSpec, Unbuildable
from trtd.config.schema import Storage, TargetConfig
from trtd.controller import failures
from trtd.controller.decide import (
    Build,
    Check,
    Fail,
    Failure,
    NoOp,
    Observation,
    Publish,
    Wait,
    decide,
)
from trtd.launcher.errors import Crashed, Rejected, Superseded, TryLater
from trtd.models.results import BeingWritten, Incomplete
from trtd.recipes.gates import Gate
from trtd.recipes.settings import Settings
from trtd.store import eviction
from trtd.store.entries import Damaged, Entry, Verdict
from trtd.store.layout import Slot

NOW = 100.0
OLD, NEW = (Entry(name, Path(name), None) for name in ("old", "new"))
GATE = Gate(1, "fp16")
SERVED = {"candidate": NEW, "has_served": True}


def spec(backend="tensorrt-rtx", gate=None, partition=None, **problems):
    target = Target("default", TargetConfig(), **problems)
    recipe = SimpleNamespace(backend=backend, partition=partition, settings=Settings())
    return BuildSpec(recipe, "key", "a.onnx", None, target, (), None, gate, None, (), ())


@pytest.mark.parametrize(
    ("want", "seen", "expected"),
    [
        (spec(), {}, Build),
        (spec(), {"settles_at": NOW + 1}, Build),
        (spec(), {"candidate": NEW}, Publish),
        (spec(), {"candidate": NEW, "settles_at": NOW + 1}, Wait),
        (spec(), {"candidate": NEW, "published": NEW, "settles_at": NOW + 1}, NoOp),
        (spec(), {"failures": {"key": Failure("bad")}}, Fail),
        (spec(), {"failures": {"key": Failure("bad")}, "settles_at": NOW + 1}, Wait),
        (spec(), {"failures": {"key": Failure("bad")}, "candidate": NEW, "published": NEW}, NoOp),
        (spec(), {"failures": {"key": Failure("full", retry_at=NOW + 1)}}, Wait),
        (spec(), {"failures": {"key": Failure("full", retry_at=NOW)}}, Build),
        (spec(), {"cancelled": True}, Fail),
        (spec(), {"window": "01:00-05:00"}, Wait),
        (spec(), {"window": "01:00-05:00", "candidate": NEW}, Publish),
        (spec(gate=GATE), {"candidate": NEW}, Check),
        (spec(gate=GATE), {"candidate": NEW, "verdict": Verdict()}, Publish),
        (spec(gate=GATE), {"candidate": NEW, "verdict": Verdict("wrong")}, Fail),
        (spec(gate=GATE), {**SERVED, "verdict": Verdict("too far"), "published": OLD}, Publish),
        (spec(gate=GATE), {**SERVED, "verdict": Verdict("too far"), "published": NEW}, Fail),
        (spec(gate=GATE), {**SERVED, "verdict": Verdict("wrong", fails_here=True)}, Fail),
        (spec(gpu_problem="lost"), {}, Wait),
        (spec(gpu_problem="lost"), {"candidate": NEW}, Wait),
        (spec(gpu=L4, incompatibility="old"), {"candidate": NEW, "published": NEW}, Wait),
        (spec("tensorrt", gpu_problem="lost"), {}, Wait),
        (spec("tensorrt", gpu=L4, gpu_problem="lost"), {"candidate": NEW}, Publish),
        (spec(library_problem="gone"), {"candidate": NEW}, Wait),
        (spec(library_problem="gone"), {"candidate": NEW, "published": NEW}, NoOp),
        (spec(), {"pin": OLD, "published": NEW, "settles_at": NOW + 1}, Publish),
        (Unbuildable("bad"), {"pin": OLD, "published": OLD}, NoOp),
        (spec(), {"pin": Damaged("old", "damaged")}, Fail),
        (Unbuildable("bad"), {}, Fail),
        (Unbuildable("bad"), {"settles_at": NOW + 1}, Wait),
        (BeingWritten("open"), {}, Wait),
        (Incomplete("missing"), {}, Wait),
    ],
)
def test_the_next_step(want, seen, expected):
    assert type(decide(want, Observation(Slot("default", "a", "default"), **seen), NOW)) is expected


@pytest.mark.parametrize(
    ("kind", "delays"),
    [
        (Rejected, [None]),
        (Crashed, [1, 2, None]),
        (TryLater, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]),
        (Superseded, [0.25] * 12),
    ],
)
def test_the_type_of_a_failure_decides_when_it_is_retried(kind, delays):
    failure, seen = None, []
    for _ in delays:
        failure = failures.after(kind("why"), failure, now=0.0)
        seen.append(failure.retry_at)
    assert seen == delays


@pytest.mark.parametrize(
    ("max_size", "kept", "grace", "evicted", "again"),
    [
        (30, "", 0, "", None),
        (20, "", 0, "a", None),
        (10, "a", 0, "bc", None),
        (0, "abc", 0, "", None),
        (0, "", 85, "a", 105),
    ],
)
def test_eviction_takes_the_least_recently_used_that_it_may(max_size, kept, grace, evicted, again):
    stored = [eviction.StoredEntry(name, 10, at) for name, at in (("c", 30), ("a", 10), ("b", 20))]
    choice = eviction.choose(stored, set(kept), Storage(max_size, grace), NOW)
    assert ("".join(entry.id for entry in choice.evict), choice.try_again_at) == (evicted, again)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ({}, Build),
        ({"candidate": NEW, "published": OLD}, Wait),
        ({"candidate": NEW, "published": NEW}, Wait),
        ({"candidate": NEW, "cancelled": True}, Fail),
        ({"pin": OLD, "published": NEW}, Publish),
    ],
)
def test_unfinished_pieces_hold_back_their_model_but_not_a_rollback(seen, expected):
    view = Observation(Slot("default", "a", "default"), **seen)
    assert type(decide(spec(partition=True), view, NOW, Wait("its pieces"))) is expected
