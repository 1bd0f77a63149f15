"""An export's folder belongs to one trtd, wherever that one's store goes."""

import json
import re
import shutil

import pytest

from tests.exports.consumers import entry_of, exporter_of, yolo_model
from tests.exports.repository import complaint
from tests.harness.site import Site
from trtd.base.errors import TrtdError
from trtd.controller.published import Publication
from trtd.store.layout import Slot

each_layout = pytest.mark.parametrize("kind", ["triton", "ultralytics"])


class Shared:
    def __init__(self, kind, root):
        self.kind, self.root, self.path = kind, root, root / "shared"
        entry = entry_of(root / "first/engines/.store/entries/key")
        (entry.folder / "manifest.json").write_text(str(entry.manifest))
        slot = Slot("default", "a", "default")
        self.start("first").place("a", Publication(slot, entry, f"{entry.id}@0"))

    def start(self, site, **keys):
        folder = {"repository" if self.kind == "triton" else "directory": str(self.path)}
        return exporter_of(self.kind, self.root / site, **folder, **keys)

    def cure_for(self, site, **keys):
        with pytest.raises(TrtdError, match="another trtd") as refusal:
            self.start(site, **keys)
        return {"take_over": re.search('take_over = "(.+)"', str(refusal.value))[1]}


@pytest.fixture
def shared(kind, tmp_path):
    return Shared(kind, tmp_path)


def test_a_second_trtd_with_a_copied_configuration_touches_nothing(site, repository):
    def files():
        found = (*repository.path.rglob("*"), *directory.rglob("*"))
        return {path: path.read_bytes() for path in found if path.is_file()}

    directory = site.root / "ort"
    table = f'[[exports]]\nkind = "onnxruntime"\ndirectory = "{directory}"\n{repository.table()}'
    for each, model in ((site, "a"), (second := Site(site.root / "second"), "b")):
        each.configure(table, retire_after="0s")
        each.drop(f"{model}.onnx", yolo_model())
    site.once()
    before = files()
    assert complaint(second).count("it belongs to another trtd") == 2
    assert files() == before


@each_layout
def test_a_store_may_move_or_be_lost_and_a_copy_of_it_is_another_trtd(shared, monkeypatch):
    shutil.rmtree(shared.root / "first/engines")
    shared.start("first")
    (shared.root / "first").rename(shared.root / "moved")
    monkeypatch.setenv("TRTD_HOST_NAME", "another pod")
    shared.start("moved")

    shutil.copytree(shared.root / "moved", shared.root / "copy")
    shared.cure_for("copy")
    shared.path = shutil.copytree(shared.path, shared.root / "its own")
    shared.start("copy")


@each_layout
def test_a_new_pod_takes_over_as_the_refusal_says_and_only_once(shared, monkeypatch):
    shutil.rmtree(shared.root / "first")
    monkeypatch.setenv("TRTD_HOST_NAME", "another pod")
    shared.start("first", **(cure := shared.cure_for("first")))
    shared.start("first")
    assert shared.cure_for("second", **cure) != cure


@each_layout
@pytest.mark.parametrize("has_its_store", [True, False])
def test_a_folder_from_before_owners_goes_to_the_store_that_made_it(shared, has_its_store):
    for path in shared.path.rglob("*.json"):
        record = json.loads(path.read_text())
        del record["owner"]
        path.write_text(json.dumps(record))
    cure = shared.cure_for("second")
    if not has_its_store:
        shutil.rmtree(shared.root / "first")
    shared.start("first", **({} if has_its_store else cure))
    assert shared.cure_for("second", **cure) != cure
