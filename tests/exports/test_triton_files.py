"""The steps on a repository's files, without a daemon, so that each can be cut short."""

import itertools
import os
import shutil
import sys

import pytest

from tests.exports.repository import Repository as AsTritonReads
from tests.harness.models import scale_model
from tests.harness.site import Site
from trtd.base.errors import TrtdError
from trtd.config.exports import TritonExport
from trtd.controller.published import Publication
from trtd.exports.triton.exporter import TritonExporter
from trtd.store.entries import Entries
from trtd.store.layout import Layout, Slot
from trtd.store.slots import entry_at

SLOT = Slot("default", "a", "default")
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod"}


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("built") / "site")
    site.drop("a.onnx", scale_model())
    site.trtd("run", "--once")
    layout = Layout(site.engines, site.state)
    return Entries(layout).open(entry_at(layout, SLOT))


def started(root):
    layout = Layout(root / "engines", root / "state")
    layout.prepare()
    repository = TritonExporter(TritonExport("triton", root / "triton", keep=1), layout)
    repository.prepare()
    return repository


def dies_at(step, work):
    """Run `work` in a child that dies before that change to a file. False if it got through."""
    if not (pid := os.fork()):
        count = itertools.count()
        sys.addaudithook(lambda event, _: event in CHANGES and next(count) == step and os._exit(9))
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.parametrize("earlier", [0, 1], ids=["first version", "later version"])
def test_a_crash_at_any_step_shows_triton_only_whole_versions(tmp_path, entry, earlier):
    started(tmp_path / "whole").place("a", Publication(SLOT, entry, "new"))
    whole = AsTritonReads(None, tmp_path / "whole/triton").config("a")
    assert [each.name for each in whole.output] == ["y"]
    for step in itertools.count():
        root, publish = tmp_path / str(step), Publication(SLOT, entry, "new")
        repository, seen = started(root), AsTritonReads(None, root / "triton")
        if earlier:
            repository.place("a", Publication(SLOT, entry, "old"))
        died = dies_at(step, lambda: repository.place("a", publish))  # noqa: B023

        assert seen.models() in (["a"], ["a"] * earlier)
        for name in seen.models():
            assert seen.config(name) == whole
            assert {seen.plan(name, n) for n in seen.versions(name)} == {entry.main.read_bytes()}
        newest = max(seen.versions("a"), default=0)
        started(root).place("a", publish)
        number = max(seen.versions("a"))
        assert number == newest if newest > earlier else number > earlier
        assert sorted(os.listdir(seen.path / "a")) == [str(number), "config.pbtxt"]
        if not died:
            break
    assert step > 5


def test_a_withdrawal_cut_short_is_finished_and_the_number_is_not_reused(tmp_path, entry):
    for step in itertools.count():
        root = tmp_path / str(step)
        repository, seen = started(root), AsTritonReads(None, root / "triton")
        repository.place("a", Publication(SLOT, entry, "old"))
        died = dies_at(step, lambda: repository.withdraw("a"))  # noqa: B023

        assert seen.models() == [] or seen.plan("a", 1) == entry.main.read_bytes()
        for name in started(root).exported():
            started(root).withdraw(name)
        assert seen.models() == []
        started(root).place("a", Publication(SLOT, entry, "new"))
        assert seen.versions("a") == [2]
        if not died:
            break
    assert step > 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("1/notes.txt", "mine"),
        ("1/model.plan", "mine"),
        ("config.pbtxt", "version_policy: { specific: { versions: [1] } }"),
    ],
)
def test_a_version_that_a_user_has_made_their_own_is_not_pruned(tmp_path, entry, name, text):
    repository = started(tmp_path)
    repository.place("a", Publication(SLOT, entry, "old"))
    (tmp_path / "triton/a" / name).write_text(text)
    repository.place("a", Publication(SLOT, entry, "new"))
    assert sorted(os.listdir(tmp_path / "triton/a")) == ["1", "2", "config.pbtxt"]
    assert (tmp_path / "triton/a" / name).read_text() == text


def test_a_link_in_a_models_place_is_not_followed(tmp_path, entry):
    repository = started(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "triton/a").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(TrtdError, match="a link or a file is in the way"):
        repository.place("a", Publication(SLOT, entry, "new"))
    assert os.listdir(tmp_path / "elsewhere") == []


def test_a_damaged_engine_is_not_exported(tmp_path, entry):
    damaged = type(entry)(entry.id, shutil.copytree(entry.folder, tmp_path / "e"), entry.manifest)
    damaged.main.write_bytes(damaged.main.read_bytes()[::-1])
    with pytest.raises(TrtdError, match="does not match its digest"):
        started(tmp_path).place("a", Publication(SLOT, damaged, "new"))
    assert os.listdir(tmp_path / "triton") == []


def test_a_record_of_a_newer_format_is_refused_and_left_alone(tmp_path, entry):
    started(tmp_path).place("a", Publication(SLOT, entry, "old"))
    (record,) = (tmp_path / "engines").rglob("triton.*.json")
    record.write_text('{"format": 2}')
    with pytest.raises(TrtdError, match="has format 2"):
        started(tmp_path)
    assert record.read_text() == '{"format": 2}'
