"""What counts as removed."""

import json

import pytest

from tests.harness.models import scale_model
from trtd.config.loader import Origin, load
from trtd.models.discovery import find_models


def listing_with_lost_link(site, link, target="gone"):
    site.configure()
    (site.models / link).symlink_to(site.root / "share" / target)
    return find_models(load(Origin(str(site.config))))


@pytest.mark.parametrize("has_engines", [True, False])
@pytest.mark.parametrize("link", ["llama", "llama-3.1", "llama.onnx", "a.v2", "b.data", "a.onnx.d"])
def test_a_link_whose_share_is_gone_removes_no_model(site, link, has_engines):
    site.drop("a.onnx", b"")
    if has_engines:
        site.link(f"{link}/model").mkdir(parents=True)

    listing = listing_with_lost_link(site, link)

    assert "leads nowhere" in listing.why_unseen(f"{link}/model")
    assert ("llama" in listing.models) == (link == "llama.onnx" and not has_engines)


@pytest.mark.parametrize("link", ["b.onnx", "a.toml", "a.onnx_data", "a.onnx.sha256", "a.data"])
def test_a_lost_link_to_a_models_own_file_is_no_folder(site, link):
    site.drop("a.onnx", b"")
    listing = listing_with_lost_link(site, link, target=link)
    assert (listing.unseen, "b" in listing.models) == ({}, link == "b.onnx")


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
