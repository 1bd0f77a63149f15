"""The operator's own test of a new version."""

import json
import sys

from tests.harness.models import scale_model
from tests.operating.steps import publish, serves

# Records each call, and then does what the file `verdict` says for the profile.
SCRIPT = """
import json, os, pathlib, sys, time
facts = {name[5:].lower(): value for name, value in os.environ.items() if name.startswith("TRTD_")}
assert os.path.isfile(facts["path"])
print(json.dumps(facts), file=open("calls", "a"), flush=True)
verdict = pathlib.Path("verdict").read_text()
if verdict == "hang":
    time.sleep(600)
if verdict == facts["profile"]:
    print("loading")
    sys.exit("recall is 0.61")
"""


def configure(site, timeout="60s"):
    command = json.dumps([sys.executable, "-S", "-c", SCRIPT])
    site.configure(f'[hooks]\nbefore_publish = {command}\ntimeout = "{timeout}"')


def calls(site):
    return [json.loads(line) for line in (site.root / "calls").read_text().splitlines()]


def test_a_version_that_fails_the_hook_in_one_profile_is_held_in_all(site):
    configure(site)
    (verdict := site.root / "verdict").write_text("pass")
    site.drop("a.toml", "[profiles.default]\nbatch = 1\n[profiles.large]\nbatch = 8")
    site.drop("a.onnx", scale_model(1))
    site.start().wait()
    first = site.entry("a@large")
    assert calls(site)[0]["serving_entry"] == ""

    verdict.write_text("large")
    site.drop("a.onnx", scale_model(2))
    assert "recall is 0.61" in " ".join(site.wait(expect=1).stderr.split())
    site.restart()
    for slot in ("a@default", "a@large"):
        assert "recall is 0.61" in site.until(slot, held_for=["hook"])["reason"]
        assert serves(site, slot, scale_model(1))
    site.trtd("accept", "a")
    assert all(serves(site, slot, scale_model(2)) for slot in ("a@default", "a@large"))
    assert {
        "event": "before_publish",
        "target": "default",
        "model": "a",
        "profile": "large",
        "key": site.manifest("a@large")["key"],
        "path": str(site.engine("a@large").resolve()),
        "entry": str(site.entry("a@large")),
        "rollback": "0",
        "serving_entry": str(first),
        "serving_path": str(first / site.manifest("a@large")["main"]),
    } in calls(site)

    site.trtd("rebuild", "a@large", "--wait")
    site.trtd("rollback", "a")
    assert len(calls(site)) == 4


def test_a_hook_that_times_out_holds_until_it_is_given_longer(site):
    publish(site.start(), 1)
    (verdict := site.root / "verdict").write_text("hang")
    configure(site, timeout="0.3s")
    site.trtd("reload")
    site.drop("a.onnx", scale_model(2))
    assert "was stopped after" in site.until("a", held=True)["reason"]

    site.drop("new.onnx", scale_model(1))  # Its first version must not stop the others' server.
    site.until("new", held=True)
    site.wait("--usable")
    site.wait("--usable", "a", "new", expect=1)

    verdict.write_text("pass")
    configure(site)
    site.trtd("reload")
    site.wait()
    assert serves(site, "a", scale_model(2))
