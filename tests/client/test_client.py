"""Finding published engines, by name and by shape."""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trtd.client
from tests.client.targets import PATIENCE, batch, ones
from tests.harness.models import scale_model, sequence_model
from trtd.client import Client, Engine, NoEngine, Pending, Session, TrtdError

PROFILES = """
[profiles]
wide = { batch = [1, 8, 64] }
small = { batch = [1, 2, 4] }
middle = { batch = [3, 8, 16] }
"""


def test_the_client_imports_nothing_heavy():
    script = (
        "import sys; old = set(sys.modules); import trtd.client; print(*set(sys.modules) - old)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"trtd"}
    assert "asyncio" not in loaded


def public_names_of(instance):
    return {name for name in dir(instance) if not name.startswith("_")}


def call_of(function):
    """Its signature, without `self` or types."""
    _, *parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_an_engine_whose_file_was_deleted_is_not_given(site):
    site.drop("a.onnx", scale_model())
    site.once()
    client = Client(site.config)
    client.engine("a").path.unlink()
    for options in ({}, {"shapes": {"x": (1, 64)}}):
        with pytest.raises(NoEngine, match="has been deleted"):
            client.engine("a", **options)
    site.start()
    assert client.engine("a", wait=60).path.exists()


def test_the_public_surface_is_this_and_all_of_it_is_in_the_manual(tmp_path):
    names, client = trtd.client.__all__, Client(engines_dir=tmp_path)
    calls = {
        "Client(config=None, *, engines_dir=None)": Client.__init__,
        "engine(model, profile=None, *, shapes=None, values=None, target=None, wait=0.0)": (
            Client.engine
        ),
        "session(model, *, target=None, device=0)": Client.session,
        "run(inputs)": Session.run,
    }
    manual = (Path(__file__).parents[2] / "docs/client.md").read_text()

    assert names == ["Client", "Engine", "NoEngine", "Pending", "Session", "TrtdError"]
    assert public_names_of(trtd.client) == set(names)
    assert public_names_of(client) == {"engine", "session"}
    assert public_names_of(client.session("a")) == {"run", "ran"}
    fields = {"path", "profile", "manifest", "profile_index", "runtime_cache"}
    assert public_names_of(Engine(tmp_path, "default", {})) == fields
    for name in names:
        assert getattr(trtd.client, name).__doc__
        assert f"`{name}" in manual
    for call, function in calls.items():
        assert call.endswith(call_of(function))
        assert call in manual


def test_the_tightest_engine_is_found_in_a_copy_of_engines_dir_alone(site, tmp_path):
    site.configure("[targets.rtx]" + PROFILES)
    site.drop("vision/a.onnx", scale_model())
    site.once()
    mounted = shutil.copytree(site.engines, tmp_path / "mounted", symlinks=True)
    client = Client(engines_dir=mounted)

    chosen = {size: client.engine("vision/a", shapes=batch(size)) for size in (1, 4, 5, 16, 17)}

    assert [e.profile for e in chosen.values()] == ["small", "small", "middle", "middle", "wide"]
    assert chosen[17] == client.engine("vision/a", "wide", target="rtx")
    assert chosen[17].path == (mounted / "rtx/vision/a@wide/model.engine").resolve()
    assert chosen[17].manifest == site.manifest("vision/a@wide", "rtx")
    with pytest.raises(NoEngine, match=r"x=65x64.*small \(x=1..4x64\); middle.*wide"):
        client.engine("vision/a", shapes=batch(65))
    with pytest.raises(NoEngine, match='"vision/a@small" has no engine for those shapes'):
        client.engine("vision/a", "small", shapes=batch(5))
    with pytest.raises(NoEngine, match="several profiles"):
        client.engine("vision/a")
    with pytest.raises(NoEngine, match='Did you mean "vision/a"'):
        client.engine("vison/a")
    with pytest.raises(NoEngine, match="not a model name"):
        client.engine("../rtx/vision/a")
    with pytest.raises(NoEngine, match="not a target name"):
        client.engine("a", "wide", target="rtx/vision")
    with pytest.raises(NoEngine, match='no target "gpu", only "rtx"'):
        client.engine("vision/a", "wide", target="gpu")
    with pytest.raises(TrtdError, match="sizes as whole numbers"):
        client.engine("vision/a", shapes={"x": "4x64"})
    with pytest.raises(TrtdError, match="inputs by name"):
        client.session("vision/a").run(ones(1)["x"])
    with pytest.raises(TrtdError, match=r'"x" is a list. Pass a NumPy array'):
        client.session("vision/a").run({"x": [[1.0] * 64]})

    printed = site.trtd("path", "vision/a", "--shape", "x=5x64").stdout
    assert printed == f"{site.engine('vision/a@middle', 'rtx')}\n"
    assert "x=1..64x64" in site.trtd("path", "vision/a", "--shape", "x=99x64", expect=1).stderr
    assert "names no input" in site.trtd("path", "vision/a", "--shape", "5x64", expect=2).stderr


def test_one_client_follows_a_model_from_before_it_exists_and_to_another_target(site):
    client = Client(site.config)
    site.start().drop("a.onnx", scale_model(2))
    first = client.engine("a", wait=PATIENCE)

    site.drop("a.onnx", scale_model(3))
    site.wait()

    assert first.path != client.engine("a").path == site.engine("a").resolve()

    site.configure("[targets.renamed]")
    site.trtd("reload")
    site.drop("a.onnx", scale_model(2))  # The retiring target keeps the other weights.
    site.eventually(lambda: client.engine("a", wait=PATIENCE) == first)


def test_without_on_demand_a_miss_lists_the_ranges_and_builds_nothing(site):
    client = Client(site.config)
    site.drop("a.onnx", scale_model())
    site.drop("b.toml", "[build]\nauto_shapes = false")
    site.drop("b.onnx", sequence_model())
    site.start().wait("a")
    site.until("b", state="failed")

    with pytest.raises(NoEngine, match=r"default \(x=1..8x64\).*on_demand = true"):
        client.engine("a", shapes=batch(9), wait=PATIENCE)
    with pytest.raises(NoEngine, match=r"default \(x=1..8x64\)"):
        client.session("a").run(ones(9))
    assert (site.row("b")["state"], site.builds_started) == ("failed", 1)


def test_no_other_profile_answers_for_a_default_that_is_pending_or_has_failed(site):
    small = "[profiles.small]\nbatch = 1\n"
    site.drop("a.toml", small)
    site.drop("a.onnx", scale_model())
    site.start().wait()
    site.trtd("pause")
    client = Client(engines_dir=site.engines)

    site.drop("a.toml", small + "[profiles.default]\nbatch = 2")
    site.until("a@default", state="queued")
    site.trtd("pause")  # Answers only once the report is saved.
    with pytest.raises(Pending, match='"a@default" has no engine'):
        client.engine("a")

    site.drop("a.toml", small + "[profiles.default]")
    with pytest.raises(NoEngine, match=r"It failed: .* no profile covers it"):
        client.engine("a", wait=PATIENCE)
