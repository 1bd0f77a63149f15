"""`/metrics`, `/healthz` and `/readyz` on a running daemon, and the example rules."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from urllib.parse import quote, urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.models import scale_model
from tests.production.software import CHECKOUT
from trtd.config.metrics import parse_address

RULES = CHECKOUT / "examples/alerts.yml"

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is missing")


def occupy_a_port():
    return socket.create_server(("127.0.0.1", 0))


def free_port():
    with occupy_a_port() as listener:
        return listener.getsockname()[1]


def listen(port):
    return f'[metrics]\nlisten = "127.0.0.1:{port}"\n'


def get(port, page):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", page)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def samples(port, name, **labels):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    found = (sample for family in families for sample in family.samples if sample.name == name)
    return [sample for sample in found if labels.items() <= sample.labels.items()]


def value(port, name, **labels):
    (sample,) = samples(port, name, **labels)
    return sample.value


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    return done.returncode, done.stdout + done.stderr


@needs_promtool
def test_metrics_tell_what_happened_since_the_start_with_names_as_text(site):
    odd, port = 'odd"} 1\ntrtd_forged{x="\\', free_port()
    site.drop("a.onnx", scale_model())
    site.start().until("a", state="ready")
    site.configure(f'{listen(port)}[targets.default]\n[targets.lost]\npython = "/missing"')
    site.trtd("reload")
    site.drop("copy.onnx", scale_model())
    site.drop(f"{odd}.onnx", "not a model")
    site.until("copy", state="ready")
    site.drop("a.onnx", "no longer a model")
    site.until("a", state="failed", serving="stale")
    site.until(odd, state="failed")
    site.eventually(lambda: value(port, "trtd_store_bytes") > 0)

    ours = {"target": "default"}
    slots = {s.labels["state"]: s.value for s in samples(port, "trtd_slots", **ours) if s.value}
    assert slots == {"ready": 1, "failed": 2}
    for name, expected in {
        "trtd_stale_slots": 1,
        "trtd_unusable_slots": 1,
        "trtd_queue_length": 0,
        "trtd_cache_hits_total": 1,
        "trtd_failures_total": 2,
        "trtd_build_duration_seconds_count": 1,
        "trtd_target_problem": 0,
    }.items():
        assert value(port, name, **ours) == expected, name
    seconds = value(port, "trtd_build_duration_seconds_sum", **ours)
    assert seconds > site.manifest("copy")["build_seconds"]
    assert time.time() - 600 < value(port, "trtd_last_audit_timestamp_seconds") <= time.time()
    assert value(port, "trtd_target_info", library_version=site.target()["library_version"]) == 1
    assert value(port, "trtd_target_problem", target="lost") == 1
    assert "/missing" in samples(port, "trtd_problem_info", target="lost")[0].labels["message"]
    assert value(port, "trtd_slot_failed", model=odd, **ours) == 1
    assert not samples(port, "trtd_forged")

    page = get(port, "/metrics")[1]
    assert promtool("check", "metrics", input=page) == (0, "")
    for name in re.findall(r"trtd_\w+", RULES.read_text()):
        assert samples(port, name), name
    manual = (CHECKOUT / "docs/metrics.md").read_text()
    for name in re.findall(r"^# TYPE (\w+)", page, re.M):
        assert f"`{name}`" in manual


def test_the_port_follows_reloads_and_one_in_use_is_a_problem_until_it_is_free(site):
    with occupy_a_port() as rival:
        first = rival.getsockname()[1]
        site.configure(listen(first))
        site.start()
        assert f"127.0.0.1:{first}: Address already in use" in str(site.status()["problems"])
    site.eventually(lambda: "metrics" not in str(site.status()["problems"]))
    assert get(first, "/healthz") == (200, "ok\n")
    assert get(first, "/")[0] == 404

    site.configure(listen(second := free_port()))
    site.trtd("reload")
    assert get(second, "/metrics")[0] == 200
    site.configure()
    site.trtd("reload")
    for port in (first, second):
        with pytest.raises(ConnectionRefusedError):
            get(port, "/metrics")


def test_health_fails_while_the_loop_is_stuck(site):
    site.configure(listen(port := free_port()))
    site.start()
    text = site.config.read_text()
    # Reading a pipe that stays empty blocks the loop, as a file system that hangs would.
    site.config.unlink()
    os.mkfifo(site.config)
    site.process.send_signal(signal.SIGHUP)
    with site.config.open("w") as pipe:
        status, reason = get(port, "/healthz")
        pipe.write(text)
    assert (status, "reconcile loop" in reason) == (503, True)
    site.eventually(lambda: get(port, "/healthz")[0] == 200)


def test_readiness_and_the_page_follow_the_slots(site):
    odd, port = "é <img src=x>", free_port()
    site.configure(listen(port))
    site.start()
    assert get(port, "/readyz") == (503, f"{site.status()['problems'][0]}\n")
    site.drop("a.toml", "[profiles.default]\nbatch = [1, 2, 8]")
    site.drop("a.onnx", scale_model())
    site.until("a", state="ready")
    assert get(port, "/readyz") == (200, "ok\n")
    site.drop("a.onnx", "no longer a model")
    site.drop(f"{odd}.onnx", "not a model")
    site.until("a", state="failed", serving="stale")
    site.until(odd, state="failed")

    for query, status in {
        "": 200,
        "model=a": 200,
        "model=a@default&target=default": 200,
        f"model=a&model={quote(odd)}": 503,
        "model=*": 503,
        "model=missing": 503,
        "model=": 400,
        "models=a": 400,
    }.items():
        assert get(port, f"/readyz?{query}")[0] == status, query
    assert get(port, f"/readyz?model={quote(odd)}")[1].startswith(f"default/{odd}")
    status, said = get(port, "/page.json")
    assert (status, "turned off" in said) == (404, True)

    site.configure(f"{listen(port)}page = true")
    site.trtd("reload")
    page = get(port, "/")[1]
    assert "<img" not in page
    assert [get(port, f"/{name}")[0] for name in re.findall(r'"(page\.\w+)"', page)] == [200] * 2
    a, other = json.loads(get(port, "/page.json")[1])["slots"]
    assert (a["precision"], other["name"]) == ("fp32", f"{odd}@default")

    def details():
        return json.loads(get(port, f"/slot.json?{urlencode(a['slot'])}")[1])

    assert dict(details()["sections"])["Inputs"] == ["x float32: 1..8 x 64, tuned for 2 x 64"]
    assert [version["state"] for version in details()["history"]] == ["failed", "serving"]
    (site.models / "a.onnx").chmod(0o600)
    site.eventually(lambda: details()["history"] == [])
    assert get(port, "/slot.json?model=missing")[0] == 404


def test_a_daemon_without_metrics_exports_or_a_fleet_does_not_import_them(site):
    site.start(prefix=[sys.executable, "-X", "importtime"])
    assert "trtd.metrics.endpoint" in site.log()
    assert not re.search(r"cryptography|huggingface_hub|obstore", site.log())
    assert not re.search(r"prometheus_client|http\.server|trtd\.(exports|fleet)", site.log())


@needs_promtool
def test_the_example_rules_pass_their_own_tests():
    for arguments in (("check", RULES), ("test", RULES.with_name("alerts_test.yml"))):
        code, said = promtool(arguments[0], "rules", arguments[1])
        assert code == 0, said


@pytest.mark.parametrize("text", ["127.0.0.1:9464", "[::1]:9464", "gpu-7.example.org:80"])
def test_an_address_reads_back_as_it_was_written(text):
    assert str(parse_address(text)) == text


@pytest.mark.parametrize("text", [9464, ":9464", "localhost", "a:0", "a:65536", "::1:80", "a..b:1"])
def test_an_address_needs_a_host_and_a_real_port(text):
    with pytest.raises(ValueError, match="not a host and port"):
        parse_address(text)
