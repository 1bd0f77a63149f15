"""What counts as removed."""

import json

import pytest

from tests.harness.models import scale_model
from trtd.config.loader import Origin, load
from trtd.models.discovery import find_models


@pytest.mark.parametrize(
    ("link", "slot", "is_kept"),
    [
        ("llama", "llama/model", True),
        ("llama-3.1", "llama-3.1/model", True),
        ("llama.onnx", "llama.onnx/model", True),
        ("aliased.v2", "latest", True),
        ("notes.txt", "llama/model", False),
    ],
)
def test_a_link_whose_share_is_gone_removes_no_model(site, link, slot, is_kept):
    site.configure('[[overrides]]\nmatch = "aliased.v2/*"\nname = "latest"')
    site.link(slot).mkdir(parents=True)
    (site.models / link).symlink_to(site.root / "share/gone")

    listing = find_models(load(Origin(str(site.config))))

    assert (bool(listing.why_unseen(f"{link}/model")), listing.models) == (is_kept, {})


def test_a_removed_source_retires_while_models_dir_is_empty(site, hub):
    hub.push({"a.onnx": scale_model(), "b.onnx": scale_model()})
    local = site.drop("acme/local.onnx", scale_model())
    alias = '[[overrides]]\nmatch = "acme/b"\nname = "best"\n'
    site.configure(hub.table() + alias)
    site.once()

    local.unlink()
    site.configure()
    site.once(expect=1)  # It deletes the copy.
    site.configure(retire_after="0s")
    report = json.loads(site.trtd("run", "--once", "--json", expect=1).stdout)

    assert [row["model"] for row in report["engines"]] == ["acme/local"]
    assert [site.link(name).exists() for name in ("acme/a", "best")] == [False, False]
