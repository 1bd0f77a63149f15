"""A model's versions: their history, their kept sources, and which one a rollback takes."""

import json
import shutil

import numpy as np
import onnx

from tests.harness.models import scale_model, unsupported_model
from tests.harness.site import sha256
from tests.operating.steps import publish, serves, stored


def labelled(factor):
    onnx.helper.set_model_props(model := scale_model(factor), {"version": f"v{factor}"})
    return model


def short(model):
    return sha256(model)[:12]


def history(site, name="a"):
    return json.loads(site.trtd("history", name, "--json").stdout)["versions"]


def states(site, name="a"):
    return [(each["label"], each["state"]) for each in history(site, name)]


def kept(site):
    return {path.stem for path in site.engines.glob(".store/sources/*.model")}


def test_a_rejected_version_returns_only_when_it_is_named(site):
    v1, v2, v3 = map(labelled, (1, 2, 3))
    publish(site.start(), v1, v2)
    site.trtd("rollback", "a")
    site.drop("a.onnx", v3)
    site.wait(expect=None)
    site.trtd("unpin", "a")
    site.wait()

    site.trtd("rollback", "a")
    assert serves(site, "a", v1)
    assert "--to" in site.trtd("rollback", "a", expect=1).stderr
    assert states(site) == [("v3", "rejected"), ("v2", "rejected"), ("v1", "serving")]

    plan = site.trtd("rollback", "a", "--to", short(v2)[:6], "--dry-run").stdout
    assert f"would leave {short(v1)} (v1) and would take {short(v2)} (v2)" in plan
    assert serves(site, "a", v1)
    assert "no version" in site.trtd("rollback", "a", "--to", "v9", expect=1).stderr
    site.trtd("rollback", "a", "--to", "v2")
    assert serves(site, "a", v2)

    site.drop("a.onnx", v1)
    site.wait(expect=1)
    site.trtd("unpin", "a")
    site.wait()
    site.drop("a.onnx", v3)  # As a job that copies every model again would.
    assert "rejected" in site.wait(expect=1).stderr
    site.trtd("accept", "a")
    assert serves(site, "a", v3)


def test_a_rejection_outlasts_unpin_and_other_settings(site):
    v1, v2, v3 = map(labelled, (1, 2, 3))
    publish(site.start(), v1, v2)
    site.trtd("rollback", "a")
    assert f"still hold the rejected {short(v2)}" in site.trtd("unpin", "a").stderr
    site.eventually(lambda: serves(site, "a", v2))
    site.trtd("rollback", "a")

    site.drop("a.toml", "[profiles.default]\nbatch = [1, 1, 99]")
    site.wait()
    assert "is held" in site.trtd("unpin", "a").stderr
    site.until("a", held_for=["rejected"])
    site.trtd("rollback", "a", "--to", "v1")

    site.drop("a.onnx", v3)
    assert "rejected" not in site.trtd("unpin", "a").stderr
    site.wait()
    assert f"would take {short(v1)}" in site.trtd("rollback", "a", "--dry-run").stdout
    assert states(site)[1:] == [("v2", "rejected"), ("v2", "rejected"), ("v1", "replaced")]


def test_a_rollback_follows_the_order_of_serving_across_a_renamed_profile(site):
    v1, v2, v3, v4 = map(labelled, (1, 2, 3, 4))
    publish(site.start(), v1, v2, v3)
    site.drop("a.toml", "[profiles.renamed]\nbatch = [1, 1, 99]")
    site.wait()
    site.trtd("rollback", "a@renamed", "--to", "v1")
    site.drop("a.onnx", v4)
    site.trtd("unpin", "a")
    site.wait()

    site.trtd("rollback", "a@renamed")
    assert serves(site, "a@renamed", v1)
    assert "is not known" in site.trtd("rollback", "a@renamed", expect=1).stderr


def test_a_pinned_slot_has_no_notes_on_the_version_that_it_left(site):
    site.drop("a.toml", "[profiles.default]\nbatch = [1, 1, 4]")
    publish(site.start(), 1)
    notes = site.row("a")["notes"]
    (site.models / "a.toml").unlink()  # A range that trtd chooses has a note.
    site.wait()
    assert site.row("a")["notes"] != notes
    site.trtd("rollback", "a")
    assert site.row("a")["notes"] == notes


def test_a_fix_that_comes_while_pinned_is_built_and_kept_back(site):
    publish(site.start(), 1, 2)
    site.trtd("rollback", "a")
    site.wait()
    site.drop("a.toml", "[profiles.default]\nbatch = [1, 1, 8]\n[profiles.added]\nbatch = 9")
    site.drop("a.onnx", scale_model(3))

    assert "the pin keeps it back" in site.wait(expect=1).stderr
    site.until("a@added", kept_back=True, state="waiting", reason=lambda why: "built" in why)
    site.until("a@default", reason=lambda why: "is built" in why)
    assert "the pin keeps it back" in site.trtd("status", "--check", expect=1).stdout
    site.wait("--usable")
    site.trtd("path", "a", "--usable")
    assert (serves(site, "a", scale_model(1)), site.link("a@added").exists()) == (True, False)

    site.restart().trtd("unpin", "a")
    site.wait()
    assert (serves(site, "a", scale_model(3)), site.builds_started) == (True, 0)


def test_history_says_what_became_of_each_version_with_no_daemon(site):
    refused, changed = unsupported_model(), scale_model(3, ("batch", 32))
    site.drop("a.toml", '[build]\nprecision = "fp16"')
    for model, code in ((labelled(1), 0), (refused, 1), (changed, 1), (b"junk", 1)):
        site.drop("a.onnx", model)
        site.once(expect=code)

    junk, *versions = history(site)
    held, failed, serving = versions
    assert (junk["state"], junk["size"]) == ("failed", None)
    assert [each["version"] for each in versions] == [*map(short, (changed, refused, labelled(1)))]
    assert [each["state"] for each in versions] == ["held", "failed", "serving"]
    assert "interface" in held["reason"]
    assert "determinant" in failed["reason"]
    assert (serving["label"], serving["precision"]) == ("v1", "fp16")
    assert serving["size"] == site.engine("a").stat().st_size
    assert serving["memory"] == site.manifest("a")["memory"]
    assert serving["accuracy"] == site.row("a")["accuracy"] is not None
    assert f"{short(labelled(1))}  v1" in site.trtd("history", "a").stdout


def test_a_rollback_builds_an_engine_that_is_gone_with_its_own_settings_and_samples(site):
    (site.models / "samples").mkdir()
    np.savez(site.models / "samples/one.npz", x=np.ones((2, 64), np.float32))
    site.drop("a.toml", '[build]\nprecision = "fp16"\nverify.data = "samples"')
    publish(site.start(), 1)
    first, key = site.entry("a"), site.manifest("a")["key"]
    site.stop()
    shutil.rmtree(site.models)
    site.models.mkdir()
    publish(site.start(), 2)
    shutil.rmtree(first.parent)

    assert "its engine is gone" in site.trtd("rollback", "a").stdout
    assert site.manifest("a")["key"] == key
    assert history(site)[-1]["accuracy"]["inputs"] == "samples"


def test_a_target_that_came_later_is_rolled_back_too_but_a_profile_is_refused(site):
    publish(site.start(), 1, 2)
    site.configure("[targets.default]\n[targets.next]")
    site.trtd("reload")
    site.drop(
        "a.toml", "[profiles.default]\nbatch = [1, 1, 8]\n[profiles.added]\nbatch = [1, 1, 8]"
    )
    site.wait()

    assert "`trtd rollback a@default`" in site.trtd("rollback", "a", expect=1).stderr
    site.trtd("rollback", "a@default")
    assert site.entry("a", "next") == site.entry("a") != site.entry("a@added")
    assert [each["state"] for each in history(site)] == ["serving", "serving"]


def test_parts_that_are_rolled_back_together_come_from_one_delivery(site):
    def deliver(**factors):
        for part, factor in factors.items():
            site.drop(f"whisper/{part}_model.onnx", scale_model(factor))
        site.wait()

    def have(**factors):
        return all(serves(site, f"whisper/{p}_model", scale_model(f)) for p, f in factors.items())

    site.start()
    deliver(encoder=1, decoder=2)
    deliver(encoder=3, decoder=4)
    deliver(decoder=5)

    assert "encoder_model@default stays at" in site.trtd("rollback", "whisper/*").stdout
    assert have(encoder=3, decoder=4)
    site.trtd("rollback", "whisper/*")
    assert have(encoder=1, decoder=2)
    site.trtd("rollback", "whisper/*", "--to", short(scale_model(5)))
    assert have(encoder=3, decoder=5)


def test_sources_are_private_counted_and_collected(site):
    models = [scale_model(factor, ("batch", 1 << 16)) for factor in (1, 2)]
    publish(site.start(), *models)
    publish(site, 3, name="b")
    folder = site.engines / ".store/sources"
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert kept(site) == {*map(sha256, (*models, scale_model(3)))}
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *files))
    engines = sum(file.stat().st_size for entry in stored(site) for file in entry.iterdir())

    site.configure(f'[store]\nmax_size = "{engines}B"\ngrace = "0s"')
    site.trtd("reload")
    site.eventually(lambda: kept(site) == {sha256(models[1]), sha256(scale_model(3))})
    assert "no longer in the store" in site.trtd("rollback", "a", expect=1).stderr

    site.configure()
    site.trtd("reload")
    (site.models / "a.onnx").unlink()
    site.trtd("gc", "--retire")
    site.eventually(lambda: kept(site) == {sha256(scale_model(3))})
    assert len(list(folder.glob("*.json"))) == 1


def test_a_source_that_is_missing_or_damaged_is_kept_again_while_the_files_match(site):
    site.drop("a.onnx", model := scale_model())
    site.once()
    shutil.rmtree(site.engines / ".store/sources")  # As an earlier release leaves it.
    site.drop("a.toml", '[build]\nprecision = "int8"')  # Its settings no longer match, and fail.
    assert site.once(expect=1) == 0

    (copy,) = site.engines.glob(".store/sources/*.model/copy/*.onnx")
    copy.write_bytes(scale_model(3).SerializeToString())
    site.start().trtd("audit", "--deep", expect=1)
    site.eventually(
        lambda: kept(site) and copy.exists() and sha256(copy.read_bytes()) == sha256(model)
    )

    site.drop("a.onnx", b"not a model")
    shutil.rmtree(site.entry("a"))
    site.wait("--usable")
    assert serves(site, "a", model)
