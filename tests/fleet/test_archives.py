"""`export` and `import`."""

import io
import json
import subprocess
import tarfile

import pytest

from tests.fleet.hosts import counts
from tests.harness.models import scale_model
from tests.harness.site import TRTD, Site, sha256
from trtd.base.errors import TrtdError
from trtd.fleet.archive import open_archive
from trtd.fleet.errors import Unusable
from trtd.fleet.validation import read_manifest


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("origin"))
    site.drop("a.onnx", scale_model(2))
    site.drop("b.onnx", scale_model(3))
    site.trtd("run", "--once")
    site.trtd("export", "*", "-o", "both.tar")
    return site


def pack(path, members):
    """A member is bytes, or the text of a link."""
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def test_imported_engines_are_published_with_no_build_before_or_after_their_models(origin, site):
    site.drop("a.onnx", scale_model(2))
    site.configure("[workers]\nlocal_builds = false")
    site.start().until("a", state="waiting")

    assert site.trtd("import", origin.root / "both.tar").stdout.split()[::2] == ["imported"] * 2
    site.drop("renamed.onnx", scale_model(3))

    for here, there in (("a", "a"), ("renamed", "b")):
        site.until(here, state="ready")
        assert site.manifest(here) == origin.manifest(there)
        assert site.engine(here).read_bytes() == origin.engine(there).read_bytes()
    assert counts(site) == (0, 2)


def test_an_export_goes_through_a_link_to_a_pipe_and_leaves_the_link(origin, tmp_path):
    (link := tmp_path / "stdout").symlink_to("/proc/self/fd/1")  # As /dev/stdout is.

    piped = subprocess.check_output(
        [TRTD, "export", "*", "-o", link], cwd=origin.root, env=origin.env
    )

    assert piped == (origin.root / "both.tar").read_bytes()
    assert link.is_symlink()


def test_a_bad_archive_stores_nothing_and_writes_nowhere(origin, site, tmp_path):
    a, b, engine = origin.manifest("a"), origin.manifest("b"), origin.engine("a")
    stray = tmp_path / "stray"
    members = {
        str(stray): b"x",
        "../../../stray": b"x",
        f"{a['key']}/manifest.json": json.dumps(a).encode(),
        f"{a['key']}/model.engine": str(engine),
        f"{b['key']}/manifest.json": json.dumps(b).encode(),
        f"{b['key']}/model.engine": origin.engine("b").read_bytes()[::-1],
        f"{'0' * 64}/manifest.json": json.dumps(a).encode(),
    }

    said = site.trtd("import", pack(tmp_path / "bad.tar", members), expect=1).stdout

    assert [line.partition(": ")[2] for line in said.splitlines()] == [
        "model.engine is missing",
        "model.engine does not match its digest",
        "its manifest does not match its key",
    ]
    (cut := tmp_path / "cut.tar").write_bytes((origin.root / "both.tar").read_bytes()[:3000])
    assert "not a whole archive" in site.trtd("import", cut, expect=1).stderr
    site.configure('[targets.default]\nbackend = "onnxruntime"')
    assert "this host has onnx" in site.trtd("import", origin.root / "both.tar", expect=1).stdout
    assert list((site.engines / ".store/entries").iterdir()) == []
    assert list(tmp_path.rglob("stray")) == []


@pytest.mark.parametrize("past", [0, 100, 600])
def test_an_archive_that_is_cut_between_two_entries_is_refused(origin, tmp_path, past):
    with tarfile.open(whole := origin.root / "both.tar") as tar:
        second = tar.getmembers()[2].offset
    (cut := tmp_path / "cut.tar").write_bytes(whole.read_bytes()[: second + past])
    with pytest.raises(TrtdError, match="not a whole archive"), open_archive(cut):
        pass


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/b", "..", "", "manifest.json", "x\n"])
def test_a_manifest_may_name_only_plain_files(origin, name):
    manifest = origin.manifest("a")
    manifest["files"][name] = {"size": 0, "sha256": sha256(b"")}
    with pytest.raises(Unusable, match="no entry may have"):
        read_manifest(json.dumps(manifest).encode(), manifest["key"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda manifest: manifest["recipe"].update(library="1.0.0.0"),
        lambda manifest: manifest["files"]["model.engine"].update(sha256="../manifests/x"),
        lambda manifest: manifest["files"]["model.engine"].update(size=-1),
        lambda manifest: manifest.update(main="/etc/hostname"),
        lambda manifest: manifest.update(schema=2),
        lambda manifest: manifest.update(files=None),
    ],
)
def test_a_manifest_that_does_not_add_up_is_refused(origin, spoil):
    spoil(manifest := origin.manifest("a"))
    with pytest.raises(Unusable):
        read_manifest(json.dumps(manifest).encode(), manifest["key"])
