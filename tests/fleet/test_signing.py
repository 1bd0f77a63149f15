"""Signed engines: in the remote and in archives. The pool's are in test_pool.py."""

import json
import shutil
import stat

import msgspec
import pytest

from tests.fleet.keys import Key
from tests.harness.models import scale_model
from tests.harness.site import Site, sha256
from trtd.base.errors import ConfigError
from trtd.config.fleet import Remote
from trtd.config.loader import Origin, load, require_extra
from trtd.fleet.errors import Unusable
from trtd.fleet.signatures import Keyring
from trtd.store.manifest import Manifest

NAMES = ["ours", "unsigned", "strangers", "altered"]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    return Key(folder / "ours"), Key(folder / "strangers")


@pytest.fixture(scope="module")
def origin(tmp_path_factory, keys):
    """It uploaded its engines unsigned, and then got a key."""
    site = Site(tmp_path_factory.mktemp("origin"))
    (remote := site.root / "remote").mkdir()
    for factor, name in enumerate(NAMES, 2):
        site.drop(f"{name}.onnx", scale_model(factor))
    site.configure(f'[remote]\nurl = "file://{remote}"')
    assert site.once() == len(NAMES)
    assert "signature" not in stored(remote, site, "ours")
    site.configure(f'[remote]\nurl = "file://{remote}"\n{keys[0].signs}')
    assert site.once() == 0
    return site


def place(remote, origin, name):
    return remote / f"manifests/{origin.manifest(name)['key']}.json"


def stored(remote, origin, name):
    return json.loads(place(remote, origin, name).read_bytes())


def signers(remote, origin):
    return [stored(remote, origin, n).get("signature", {}).get("public_key") for n in NAMES]


@pytest.fixture
def tampered(fleet, shared, origin, keys):
    fleet.use_keys()
    shutil.copytree(origin.root / "remote", shared, dirs_exist_ok=True)
    engine = origin.engine("ours").read_bytes()
    altered = stored(shared, origin, "altered")
    altered["files"]["model.engine"] = {"size": len(engine), "sha256": sha256(engine)}
    for name, manifest in {
        "unsigned": origin.manifest("unsigned"),
        "strangers": keys[1].sign(origin.manifest("strangers")),
        "altered": altered,
    }.items():
        place(shared, origin, name).write_text(json.dumps(manifest))
    return shared


def test_a_host_takes_only_what_a_trusted_key_signed(fleet, tampered, origin, keys):
    host, before = fleet.host(keys[0].trusted), signers(tampered, origin)
    shutil.copytree(origin.models, host.models, dirs_exist_ok=True)

    assert host.once() == 3

    assert host.manifest("ours") == origin.manifest("ours")
    assert host.engine("altered").read_bytes() != origin.engine("ours").read_bytes()
    notes = "\n".join(host.stored_report()["notes"])
    assert "unsigned.onnx was not used: it is not signed" in notes
    assert f"strangers.onnx was not used: it is signed by {keys[1].public}, which" in notes
    assert "altered.onnx was not used: its signature does not match" in notes
    assert signers(tampered, origin) == before

    host.configure(fleet.tables + keys[0].trusted + keys[0].signs)
    assert host.once() == 0
    assert signers(tampered, origin) == [keys[0].public] * 4
    assert stored(tampered, origin, "altered")["files"] == host.manifest("altered")["files"]


def test_a_host_with_no_keys_builds_for_itself_and_then_trusts_its_own(
    fleet, tampered, origin, keys
):
    host, before = fleet.host(), signers(tampered, origin)
    host.drop("altered.onnx", origin.models / "altered.onnx")
    assert host.once() == 1
    assert host.engine("altered").read_bytes() != origin.engine("ours").read_bytes()
    assert "`trtd keygen -o FILE`" in " ".join(host.trtd("status").stdout.split())
    assert signers(tampered, origin) == before

    host.configure(fleet.tables + keys[0].signs)
    for name in ("ours", "unsigned", "strangers"):
        host.drop(f"{name}.onnx", origin.models / f"{name}.onnx")
    assert host.once() == 2
    assert host.manifest("ours") == origin.manifest("ours")
    assert "keygen" not in str(host.stored_report()["notes"])
    assert signers(tampered, origin) == [keys[0].public] * 4


def test_a_host_that_allows_unsigned_refuses_a_false_signature_and_signs_nothing_it_took(
    fleet, tampered, origin, keys
):
    host = fleet.host("allow_unsigned = true")
    shutil.copytree(origin.models, host.models, dirs_exist_ok=True)
    assert host.once() == 1
    assert "altered.onnx was not used: its signature" in str(host.stored_report()["notes"])
    assert stored(tampered, origin, "altered") == host.manifest("altered")
    host.configure(fleet.tables + keys[1].signs)
    assert host.once() == 0
    assert signers(tampered, origin)[:2] == [keys[0].public, None]
    assert "will not sign it" in host.trtd("export", "unsigned", "-o", "out", expect=1).stderr


def test_a_host_signs_an_unchecked_import_only_after_a_rebuild(fleet, shared, origin, keys):
    host = fleet.host("allow_unsigned = true")
    origin.trtd("export", "ours", "-o", host.root / "in")
    host.trtd("import", "in")
    host.drop("a.onnx", origin.models / "ours.onnx")
    assert (host.once(), list(shared.glob("manifests/*"))) == (0, [])
    assert "`trtd rebuild a@default`" in host.trtd("export", "a", "-o", "out", expect=1).stderr
    host.start().trtd("rebuild", "a@default", "--wait")
    host.trtd("export", "a", "-o", "out")


def test_archives_are_signed_and_checked_with_no_remote(origin, site, keys):
    for name, table in (("signed", f"[remote]\n{keys[0].signs}"), ("plain", "")):
        origin.configure(table)
        origin.trtd("export", "ours", "-o", site.root / name)
    signed = (site.root / "signed").read_bytes()
    (site.root / "altered").write_bytes(signed.replace(b'"built_at":"2', b'"built_at":"3'))
    assert "signature does not match" in site.trtd("import", "altered", expect=1).stdout
    site.configure(f"[remote]\n{keys[0].signs}")
    assert "it is not signed" in site.trtd("import", "plain", expect=1).stdout
    site.configure(f'[remote]\ntrusted_keys = ["{keys[1].public}", "{keys[0].public}"]')

    assert "it is not signed" in site.trtd("import", "plain", expect=1).stdout
    assert list((site.engines / ".store/entries").iterdir()) == []
    assert site.trtd("import", "signed").stdout.startswith("imported")
    site.drop("a.onnx", origin.models / "ours.onnx")
    assert site.once() == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda manifest: manifest["files"]["model.engine"].update(sha256="0" * 64),
        lambda manifest: manifest["outputs"][0].update(name="other"),
        lambda manifest: manifest.update(later_field=1),
        lambda manifest: manifest.update(signature=None),
        lambda manifest: manifest.update(signature=[1]),
        lambda manifest: manifest["signature"].update(value="é"),
        lambda manifest: manifest["signature"].update(value=""),
        lambda manifest: manifest["signature"].update(public_key="x"),
    ],
)
def test_any_change_to_a_signed_manifest_is_refused_but_its_layout_is_free(origin, keys, spoil):
    manifest, keyring = keys[0].sign(origin.manifest("ours")), trusting(keys[0])
    text = json.dumps(manifest, indent=1, sort_keys=True).encode()
    assert keyring.decode(text, manifest["key"]) == msgspec.convert(manifest, Manifest)
    spoil(manifest)
    for each in (keyring, Keyring(Remote(allow_unsigned=True))):
        with pytest.raises(Unusable, match="signature does not match"):
            each.decode(json.dumps(manifest).encode(), manifest["key"])


def trusting(key):
    return Keyring(Remote(trusted_keys=(key.public,)))


def test_a_signed_manifest_under_another_key_is_refused(origin, keys):
    text = json.dumps(keys[0].sign(origin.manifest("ours"))).encode()
    with pytest.raises(Unusable, match="does not match its key"):
        trusting(keys[0]).decode(text, origin.manifest("unsigned")["key"])


def test_keygen_prints_the_public_key_alone_and_overwrites_nothing(site):
    done = site.trtd("keygen", "-o", "key", umask=0o277)
    private = (path := site.root / "key").read_bytes()

    assert done.stdout == f"{Keyring(Remote(signing_key=path)).public_key}\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert site.trtd("keygen", "-o", "key", expect=1).stdout == ""
    assert path.read_bytes() == private


def test_a_key_file_that_is_missing_or_public_is_refused_at_the_start(site, keys):
    site.configure('[remote]\nurl = "file:///mnt"\nsigning_key = "key"')
    config = load(Origin(str(site.config)))
    with pytest.raises(ConfigError, match="No such file"):
        require_extra(config)
    (site.root / "key").write_text(keys[0].public)
    with pytest.raises(ConfigError, match="not an Ed25519 private key"):
        require_extra(config)
    windows = b"\xef\xbb\xbf" + keys[0].path.read_bytes().replace(b"\n", b"\r\n")
    (site.root / "key").write_bytes(windows)
    assert Keyring(config.remote).public_key == keys[0].public
