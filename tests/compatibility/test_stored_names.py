"""Digests that name stored things, and the small files that a release wrote beside its engines."""

import asyncio
import json

import msgspec
import pytest

from trtd.base.disk import Stamp
from trtd.config.fleet import Remote
from trtd.config.profiles import Range
from trtd.exports.hooks.ledger import Ledger
from trtd.exports.triton.folder import Receipt
from trtd.exports.triton.records import ModelRecord
from trtd.fleet.validation import why_unshared
from trtd.models.results import SourceFile
from trtd.recipes.gates import Gate
from trtd.recipes.recipe import Partition, Recipe, fingerprint
from trtd.recipes.settings import Settings
from trtd.shapes.misses import Learned
from trtd.store.layout import Slot
from trtd.store.manifest import Manifest
from trtd.store.records import LearnedRecord

RANGE = Range((1, 3), (2, 3), (4, 3))
EVERY_SETTING = Settings(
    "int8",
    ("Mul",),
    "entropy",
    "a" * 64,
    1024,
    5,
    False,
    True,
    ("+cudnn",),
    (86,),
    "ampere_plus",
    True,
)
PLAIN = {"format": 1, "model": "0" * 64, "backend": "tensorrt", "library": "10.13.3.9"}
SLOT = ["default", "a", "small"]


@pytest.mark.parametrize(
    ("value", "digest"),
    [
        (Recipe(**PLAIN), "ba7d7fa9c0691fe6"),
        (Recipe(**PLAIN, settings=EVERY_SETTING), "67fc1a38343508cd"),
        (Recipe(**PLAIN, values={"n": RANGE}, plugins=("2" * 64,)), "cabc73c3f62eee7f"),
        (Recipe(**PLAIN, partition=Partition(1, ("Mul",), "3" * 64)), "72e72e67080b6dd7"),
        (Gate(1, "fp16", "4" * 64, 0.5), "98ef0ab74d123163"),
        (Learned({"x": RANGE}, {"n": RANGE}, "y"), "451af8632e31eb11"),
        (Remote("s3://bucket", "http://127.0.0.1"), "022c569c4c838bbd"),
    ],
)
def test_a_hashed_value_keeps_its_digest(value, digest):
    assert fingerprint(value)[:16] == digest


@pytest.mark.parametrize(
    ("schema", "stored"),
    [
        (Receipt, {"slot": SLOT, "key": "k", "mark": "m", "plan": [1, 2], "format": 1}),
        (ModelRecord, {"name": "a", "slot": SLOT, "highest": 3, "accepted": 2, "refused": [3]}),
        (LearnedRecord, {"target": "default", "model": "a", "profiles": [], "format": 1}),
        (SourceFile, {"path": "/a", "stamp": [*Stamp(1, 2, 3, 4)], "sha256": "0", "outline": None}),
    ],
)
def test_a_record_keeps_its_fields(schema, stored):
    again = json.loads(msgspec.json.encode(msgspec.convert(stored, schema)))
    assert stored.items() <= again.items()


def test_a_hooks_calls_that_are_still_to_be_made_are_read(tmp_path):
    call = [SLOT, "mark", {"TRTD_EVENT": "publish"}]
    path = tmp_path / "on_publish.json"
    path.write_text(json.dumps({"latest": [[SLOT, "mark"]], "owed": [call], "format": 1}))
    ledger = Ledger(path, tmp_path)
    asyncio.run(ledger.open())

    assert ledger.latest == {Slot(*SLOT): "mark"}
    assert list(ledger.pending.values()) == [(Slot(*SLOT), "mark", {"TRTD_EVENT": "publish"})]


@pytest.mark.parametrize(
    "note",
    [
        "built while another process used the GPU, so its kernels may not be the fastest",
        "tactics were skipped for lack of GPU memory, so it may be slower than it could be",
    ],
)
def test_an_engine_stored_with_a_doubt_is_still_not_shared(note):
    stored = {"key": "k", "kind": "plan", "main": "model.engine", "recipe": PLAIN}
    stored |= {"built_at": "2026-01-01T00:00:00Z", "build_seconds": 1.0}

    assert why_unshared(msgspec.convert(stored | {"notes": ["other", note]}, Manifest)) == note
    assert why_unshared(msgspec.convert(stored | {"notes": ["other"]}, Manifest)) is None
