"""Sources through the real command. Those in buckets are in tests/fleet."""

import json
import subprocess

from PIL import Image

from tests.harness import downloads
from tests.harness.models import scale_model
from tests.harness.site import TRTD
from tests.production.test_metrics import free_port, get, listen
from tests.sources.hub import URL

TOKEN = "hf_dummyTokenForTests"


def test_a_hub_url_alone_gives_an_engine_for_512_tokens(site):
    downloads.download("Xenova/all-MiniLM-L6-v2", "config.json")  # Skips without a hub.
    url = "hf://Xenova/all-MiniLM-L6-v2"
    site.configure(f'[[sources]]\nname = "minilm"\nurl = "{url}"\ninclude = ["onnx/model.onnx"]')

    assert site.once() == 1

    ids = site.manifest("minilm/onnx/model")["inputs"][0]
    assert (ids["name"], ids["range"]["min"][0], ids["range"]["max"][1]) == ("input_ids", 1, 512)
    assert list(site.models.iterdir()) == []
    revision = site.stored_report()["sources"][0]["revision"]
    assert f"{url}, revision {revision[:12]}" in site.trtd("status").stdout
    assert f"{url}, revision {revision}" in site.trtd("explain", "minilm/*").stdout


def test_a_private_repository_is_waited_for_and_its_token_goes_nowhere_else(site, hub):
    hub.push({"a.onnx": scale_model(2)})
    hub.token, site.env["HF_TOKEN"] = "another", TOKEN
    spy = f'["sh", "-c", "env >> {site.root}/seen; exec \\"$@\\"", "sh"]'
    settings = f"{listen(port := free_port())}[targets.default]\ncommand = {spy}\n"
    settings += f'python = "{TRTD.removesuffix("trtd")}python"\n[hooks]\non_publish = {spy}\n'
    site.configure(settings + hub.table('token_env = "HF_TOKEN"'), retire_after="0s")
    site.drop("local.onnx", scale_model(2))
    site.start().wait("local")
    assert "HF_TOKEN" in site.wait(expect=1).stderr
    reader = site.trtd("wait", "--engines", site.engines, "--timeout", 0, expect=1, cwd="/")
    assert 'Timed out. The source "acme" has not been fetched' in reader.stderr
    assert [get(port, f"/readyz{query}")[0] for query in ("", "?model=local")] == [503, 200]

    hub.token = TOKEN
    hub.open.clear()
    with subprocess.Popen([TRTD, "wait", "acme/a"], cwd=site.root, env=site.env) as waiting:
        progress = site.eventually(lambda: site.status()["sources"][0]["progress"])
        assert (progress["phase"], waiting.poll()) == ("downloading a.onnx", None)
        hub.open.set()
    assert waiting.returncode == 0
    assert (site.status()["problems"], get(port, "/readyz")[0]) == ([], 200)
    site.eventually(lambda: "acme/a" in (site.root / "seen").read_text())
    assert TOKEN not in (site.root / "seen").read_text() + site.describe()

    # models_dir may only be unmounted, and a source's models do not show that it is there.
    (site.models / "local.onnx").unlink()
    site.until("local", reason=lambda reason: "models_dir is empty" in (reason or ""))
    site.drop("other.onnx", scale_model(2))
    site.configure(settings, retire_after="0s")
    site.trtd("reload")
    site.eventually(lambda: not site.row("acme/a") and not any(site.state.glob("downloads/*")))


def test_a_model_from_a_source_takes_its_images_from_an_override_and_is_compared(site, hub):
    hub.push({"a.onnx": scale_model(2, (1, 3, 8, 8))})
    override = (
        '[[overrides]]\nmatch = "acme/a"\nbuild = { precision = "fp16", verify.data = "p" }\n'
    )
    site.configure(hub.table() + override)
    plan = json.loads(site.trtd("run", "--once", "--dry-run", "--json").stdout)
    assert (plan["ok"], plan["steps"], plan["fetch"]) == (True, [], [{"name": "acme", "url": URL}])
    assert hub.downloads == []
    assert 'needs the data file "' in site.trtd("compare", "acme/a", expect=1).stderr
    assert hub.downloads == ["a.onnx"]
    (site.root / "p").mkdir()
    Image.new("RGB", (8, 8), "red").save(site.root / "p/red.png")
    site.start().until("acme/a", error=lambda error: "[overrides.images]" in (error or ""))

    site.configure(f'{hub.table()}{override}[overrides.images]\nscale = "1/255"')
    site.trtd("reload")
    site.wait()
    assert "images are prepared, by [[overrides]]" in str(site.row("acme/a")["notes"])
    assert "not built" not in site.trtd("compare", "acme/a", "--precision", "fp16").stdout

    sidecar = site.drop("acme/a.toml", "[build]\ntf32 = false")
    site.until("acme/a", error=lambda error: 'match = "acme/a"' in (error or ""))
    sidecar.unlink()
    site.until("acme/a", state="ready")
    (site.root / "p/red.png").write_text("junk")
    assert f'"{site.root}/p/red.png"' in site.wait(expect=1).stderr
