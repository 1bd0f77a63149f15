"""One poll at a time, in this process, with the real `huggingface_hub` against a stand-in hub."""

import os

import pytest

from tests.harness.models import scale_model, split_weights
from tests.harness.site import sha256
from tests.sources.hub import URL
from trtd.base.errors import ConfigError
from trtd.config.loader import Origin, load
from trtd.models.discovery import find_models
from trtd.models.reader import read_model

GRAPH, WEIGHTS = split_weights(scale_model(2), "./data/weights")
SIDECAR = '[build]\ncalibration.data = "../samples"\nverify.data = "é.txt"'


def held(copy):
    paths = (path for path in copy.files.rglob("*") if path.is_file())
    return {str(path.relative_to(copy.files)): path.read_bytes() for path in paths}


def test_a_model_comes_with_all_that_is_read_for_it_and_no_more(hub, fetch, copy):
    needed = {
        "onnx/decoder_model.onnx": GRAPH,
        "onnx/data/weights": WEIGHTS,
        "onnx/decoder_model.toml": SIDECAR,
        "onnx/decoder_model.onnx.sha256": f"{sha256(GRAPH)}  decoder_model.onnx\n{'0' * 64}  NOTE",
        "onnx/NOTE": "listed",
        "onnx/encoder_model.onnx": scale_model(3),
        "onnx/e\u0301.txt": "a sentence",
        "onnx/tokenizer_config.json": "{}",
        "samples/cats/1.png": "an image",
        "config.json": "{}",
        "preprocessor_config.json": "{}",
        "tokenizer.json": "{}",
    }
    others = ["README.md", "model.safetensors", "onnx/other.onnx", "x/config.json", "samples/.x"]
    others.append("samples/cats/1.xml")
    hub.push(needed | dict.fromkeys(others, "unwanted"))

    assert fetch(include=("onnx/decoder_model",)).problem is None

    assert held(copy) == {name: hub.files[name] for name in needed}
    assert sorted(hub.downloads) == sorted(needed)
    assert (copy.record().models, copy.record().revision) == (
        ("onnx/decoder_model.onnx",),
        hub.commit,
    )


def test_only_what_changed_there_or_here_is_downloaded(hub, fetch, copy):
    hub.push({"a.onnx": scale_model(2), "b.onnx": scale_model(3), "c.onnx": scale_model(4)})
    fetch()
    before = os.stat(copy.files / "a.onnx")
    hub.push({"README.md": "news"})
    fetch()
    assert (hub.downloads, copy.record().revision) == ([], hub.commit)
    assert os.stat(copy.files / "a.onnx").st_ctime_ns == before.st_ctime_ns

    hub.push({"b.onnx": scale_model(5), "c.onnx": None, "README.md": None})
    fetch()
    assert (hub.downloads, held(copy)) == (["b.onnx"], hub.files)

    (copy.files / "a.onnx").write_bytes(bytes(before.st_size))
    fetch()
    assert (hub.downloads, held(copy)) == (["b.onnx", "a.onnx"], hub.files)
    assert len(list(copy.folder.rglob("a.onnx"))) == 1


@pytest.mark.parametrize(
    ("weights", "broken", "cause"),
    [
        (WEIGHTS, 404, "status 404"),
        (WEIGHTS, WEIGHTS[::-1], "arrived damaged"),
        (None, None, 'needs "data/weights", which is not there'),
        (WEIGHTS[:8], None, "is too short"),
    ],
    ids=["refused", "damaged", "missing", "short"],
)
def test_a_revision_appears_whole_or_not_at_all(hub, fetch, copy, weights, broken, cause):
    hub.push({"a.onnx": scale_model(9)})
    fetch()
    before = (held(copy), copy.record())
    hub.push({"a.onnx": GRAPH, "data/weights": weights})
    hub.broken = {"data/weights": broken} if broken else {}

    assert cause in fetch().problem
    assert (held(copy), copy.record()) == before

    hub.broken = {}
    hub.push({"data/weights": WEIGHTS})
    assert fetch().problem is None
    assert (held(copy), hub.downloads) == (hub.files, ["data/weights"])


@pytest.mark.parametrize("git_hash", ["sha1", "sha256"])
def test_a_file_outside_lfs_is_checked_against_its_blob_id(hub, fetch, copy, git_hash):
    hub.git_hash = git_hash
    hub.push({"a.onnx": scale_model(2)})
    hub.broken = {"a.onnx": scale_model(3).SerializeToString()}
    assert (fetch().problem, copy.record()) == (
        '"a.onnx" arrived damaged. Check any proxy or mirror.',
        None,
    )

    hub.broken = {}
    assert (fetch().problem, held(copy)) == (None, hub.files)


def test_too_many_samples_are_refused_from_the_listing(hub, fetch):
    samples = {f"samples/{number}.png": "" for number in range(20_000)}
    sidecar = 'build.calibration.data = "samples"'
    hub.push({"a.onnx": scale_model(), "b.onnx": scale_model(), "b.toml": sidecar, **samples})
    hub.broken = dict.fromkeys(samples, 404)

    assert '"samples" holds over 10000 samples' in fetch().problem
    assert hub.downloads == ["b.toml"]


def test_a_source_with_nothing_to_give_leaves_the_copy_and_says_why(hub, fetch, copy):
    hub.push({"onnx/a.onnx": scale_model(), "README.md": "text"})
    fetch()
    before = held(copy)

    assert 'It has "onnx/a.onnx"' in fetch(include=("a.onnx",)).problem
    assert 'no model for "typo"' in fetch(include=("onnx/", "typo")).problem
    assert "no such revision" in fetch(f"{URL}@refs/pr/1").problem
    assert "missing or private" in fetch("hf://acme/other").problem
    hub.push({"onnx/a.onnx": None})
    assert "lists no .onnx file" in fetch().problem
    hub.close()
    assert "Check the network" in fetch().problem
    assert held(copy) == before


def test_no_name_leads_outside_the_folder(hub, fetch, copy, site, tmp_path):
    names = ["../../../../x.onnx", f"{tmp_path}/x.onnx", "a/../../x.onnx", "..\\x.onnx", "\0x.onnx"]
    site.drop("private.npz", "not the source's to read")
    hub.push(
        dict.fromkeys(names, GRAPH)
        | {"a.onnx": split_weights(scale_model(), "../x.data")[0], "../x.data": WEIGHTS}
        | {"b.onnx": scale_model(), "b.toml": f'build.verify.data = "{site.models}/private.npz"'}
    )

    outcome = fetch()

    assert (outcome.problem, outcome.notes[0].count("x.onnx")) == (None, len(names))
    assert sorted(hub.downloads) == ["a.onnx", "b.onnx", "b.toml"]
    assert list(tmp_path.rglob("*x.onnx")) == []
    site.configure(hub.table())
    config = load(Origin(str(site.config)))
    for found in (models := find_models(config).models).values():
        assert "outside" in read_model(config, found, {}).outcome.message
    assert list(models) == ["acme/a", "acme/b"]


def test_a_copy_of_another_url_gives_no_models(hub, fetch, site):
    hub.push({"a.onnx": scale_model()})
    fetch()
    site.configure(hub.table().replace(URL, f"{URL}@v2"))
    listing = find_models(load(Origin(str(site.config))))
    assert listing.models == {}
    assert "not been fetched" in listing.why_unseen("acme/a")


@pytest.mark.parametrize(
    ("keys", "cure"),
    [
        ('name = "../a"\nurl = "hf://a/b"', "sources[0].name: use up to"),
        ('name = "a"\nurl = "https://huggingface.co/a/b"', "hf://OWNER/REPO"),
        ('name = "a"\nurl = "hf://a/b/onnx/model.onnx"', "Name its files in include"),
        ('name = "a"\nurl = "hf://me:hunter2@a/b"', "HF_TOKEN"),
        ('name = "a"\nurl = "s3://id:hunter2@b"', "environment variables"),
        ('name = "a"\nurl = "hf://a/b"\ntoken_env = "hf_hunter2"', "HF_NAME_TOKEN"),
        ('name = "a"\nurl = "s3://b"\ntoken_env = "HF_TOKEN"', "for an hf:// source"),
        ('name = "a"\nurl = "s3://b"\ninclude = []', "Name a model"),
        ('name = "a"\nurl = "s3://b"\n[[sources]]\nname = "a"\nurl = "gs://c"', "of its own"),
    ],
)
def test_a_refusal_gives_the_cure_and_repeats_no_secret(site, keys, cure):
    site.configure(f"[[sources]]\n{keys}")
    with pytest.raises(ConfigError) as refusal:
        load(Origin(str(site.config)))
    assert cure in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
