"""The status page of a real daemon, in a real Chromium."""

import io
import re

import numpy as np
import pytest
from onnx import helper

from tests.harness.models import scale_model, sequence_model
from tests.page.locators import row
from tests.production.test_metrics import free_port, get, listen

# The templates that commands are forked from cannot start while Playwright's event loop runs.
pytestmark = [pytest.mark.page, pytest.mark.fresh]

MARKUP = "<img src=x onerror=document.title='run'>"


@pytest.fixture
def port():
    return free_port()


def labelled(model, label):
    helper.set_model_props(model, {"release": label})
    return model


def samples(count):
    file = io.BytesIO()
    np.savez(file, x=np.random.default_rng(0).normal(size=(count, 64)).astype(np.float32))
    return file.getvalue()


def test_a_row_shows_its_engine_and_opens_to_its_history(page, expect, site, port):
    site.configure(f"{listen(port)}page = true")
    site.drop("rows.npz", samples(12))
    site.drop("half.toml", '[build]\nprecision = "fp16"\nverify.data = "rows.npz"')
    site.drop("half.onnx", scale_model(2))
    site.drop("full.onnx", labelled(scale_model(3), MARKUP))
    site.start().wait()
    page.goto(f"http://127.0.0.1:{port}/")
    half, full = row(page, "half"), row(page, "full")
    first = site.manifest("full")["recipe"]["model"][:12]

    expect(half).to_contain_text(re.compile(r"fp16agreement [01]\.\d{4} on 12 samples[\d.]+ KiB"))
    expect(full).to_contain_text(re.compile(rf"fp32not compared[\d.]+ KiB{first}"))
    expect(full.locator(".ranges")).to_have_text(re.compile(r"1\.\.\d+x64"))
    full.get_by_role("button").click()
    history = full.locator(".history li")
    expect(history).to_have_text([re.compile(f"serving.*{first}{re.escape(MARKUP)}")])
    expect(full).to_contain_text("x float32: 1..")

    site.drop("full.onnx", sequence_model(3))
    expect(history.locator(".fate")).to_have_text(["held", "serving"])
    changes = full.locator("section", has_text="What the held version changes")
    expect(changes).to_contain_text('input "x" now has shape [?, ?, 64], not [?, 64]')
    expect(changes).to_contain_text(f"model: {first} -> ")
    expect(full.locator(".version").first).to_contain_text(first)

    site.trtd("accept", "full")
    expect(page.locator("#standings > :visible")).to_have_text(["1 warning", "1 ready"])
    site.trtd("rollback", "full")
    expect(history.locator(".fate")).to_have_text(["rejected", "serving"])
    expect(full.locator(".lines")).to_contain_text("trtd unpin")
    assert (page.locator("img").count(), page.title()[:4]) == (0, "trtd")


def test_a_private_versions_history_stays_off_the_page(page, expect, site, port):
    def served():
        paths = ("/page.json", "/slot.json?target=default&model=a&profile=default")
        return "".join(get(port, path)[1] for path in paths)

    site.configure(f"{listen(port)}page = true")
    site.drop("a.onnx", labelled(scale_model(2), "secret")).chmod(0o600)
    site.start().wait()
    page.goto(f"http://127.0.0.1:{port}/")
    row(page, "a").get_by_role("button").click()
    expect(row(page, "a")).to_contain_text("leaves out 1 version")
    assert "secret" not in served()
    assert str(site.models) not in served()

    site.drop("a.onnx", labelled(scale_model(3), "open"))
    expect(row(page, "a").locator(".history li")).to_have_text([re.compile("serving.*open")])
    assert "secret" not in served()

    (site.models / "a.onnx").chmod(0o600)
    expect(row(page, "a")).to_contain_text("leaves out 2 versions")
    assert '"open"' not in served()


def test_it_follows_a_build_and_tells_a_stop_from_being_turned_off(page, expect, site, valve, port):
    origin, requests = f"http://127.0.0.1:{port}/", []
    site.configure(on := f"{listen(port)}page = true\n{valve.target}")
    valve.hold()
    site.drop("a.onnx", scale_model(2))
    site.drop(f"{MARKUP}.onnx", "not a model")
    site.start()
    page.on("request", lambda request: requests.append(request.url))
    page.goto(origin)
    expect(row(page, "a").get_by_role("progressbar")).to_be_visible()
    expect(row(page, MARKUP).locator(".error")).to_contain_text(MARKUP)
    valve.release()
    expect(page.locator("#slots .state")).to_have_text(["failed", "ready"], use_inner_text=True)
    assert (page.locator("img").count(), page.title()[:4]) == (0, "trtd")
    assert all(url.startswith(origin) for url in requests)

    page.get_by_role("searchbox").fill(str(site.models / "a.onnx"))
    expect(page.locator("#slots .name:visible")).to_have_text(["a@default"])

    site.configure(listen(port) + valve.target)
    site.trtd("reload")
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("trtd is running, but its status page is turned off")
    site.stop()
    expect(alert).to_contain_text("trtd does not answer")
    site.configure(on)
    site.start()
    expect(alert).to_be_hidden()
