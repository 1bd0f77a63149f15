"""The shipped unit, as `trtd install` leaves it, under a real systemd."""

import json
import os
import re
import time

from tests.harness.models import scale_model, unsupported_model
from tests.harness.site import sha256
from tests.production.software import CHECKOUT

CONFIG = "/etc/trtd/config.toml"
SLOT = "/var/lib/trtd/engines/default/a@default"


def install(machine, unit="", config=""):
    """`unit` is more of [Service], and `config` more of the configuration."""
    machine.run("/opt/trtd/bin/trtd", "install", "--no-start")
    machine.write(CONFIG, f'{machine.path(CONFIG).read_text()}\n[watch]\nsettle = "0s"\n{config}')
    machine.write("/etc/systemd/system/trtd.service.d/test.conf", f"[Service]\n{unit}\n")
    machine.run("systemctl", "daemon-reload")


def drop(machine, name, model):
    machine.write(f"/srv/{name}", model.SerializeToString())
    machine.path(f"/srv/{name}").rename(machine.path(f"/srv/models/{name}"))


def row(machine, model):
    report = machine.path("/var/lib/trtd/engines/.store/report.json")
    rows = json.loads(report.read_text())["engines"] if report.exists() else []
    return next((row for row in rows if row["model"] == model), {})


def examples(page, language):
    """The manual's code blocks, in order."""
    return re.findall(f"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.S)


def until_status(machine, pattern):
    machine.until(lambda: re.search(pattern, machine.show()["StatusText"]))


def until_restarted(machine):
    wanted = {"NRestarts": "1", "ActiveState": "active"}
    machine.until(lambda: wanted.items() <= machine.show().items())


def test_one_command_gives_a_service_that_builds_another_users_model_once_it_is_closed(machine):
    machine.run("/opt/trtd/bin/trtd", "install")
    unit = machine.show()
    assert (unit["ActiveState"], unit["UnitFileState"]) == ("active", "enabled")
    assert "No models in /srv/models" in unit["StatusText"]
    process = machine.run("cat", f"/proc/{unit['MainPID']}/status").stdout
    assert re.search(r"^Uid:\t[1-9]", process, re.M)
    assert "CapEff:\t0000000010000000\n" in process  # CAP_LEASE, and nothing else.
    assert "Seccomp:\t2\n" in process

    model = scale_model()
    machine.write("/srv/a.onnx", model.SerializeToString())
    machine.run("chown", "ada", "/srv/models")
    copy = "exec >/srv/models/a.onnx; cat /srv/a.onnx; read -r _"
    with machine.start("sh", "-c", copy, user="ada") as writer:
        machine.until(lambda: "open for writing" in str(row(machine, "a")))
        assert not machine.path(SLOT).is_symlink()
        drop(machine, "b.onnx", unsupported_model())  # Now, so that the two settle together.
        writer.stdin.close()
    until_status(machine, "^2 slots: 1 failed, 1 ready$")
    assert sha256(model) in machine.path(f"{SLOT}/manifest.json").read_text()
    assert machine.priority_of('"published"') == 6
    assert machine.priority_of('"failed"') == 3
    assert machine.priority_of("No models in") == 4
    machine.run("systemctl", "stop", "trtd")
    assert (machine.show()["Result"], machine.show()["StatusText"]) == ("success", "Stopping")


def test_reload_applies_a_good_configuration_and_fails_on_a_bad_one(machine):
    install(machine)
    drop(machine, "a.onnx", scale_model())
    machine.run("systemctl", "start", "trtd")
    pid, good = machine.show()["MainPID"], machine.path(CONFIG).read_text()

    machine.write(CONFIG, f"{good}\n[metrix]\n")
    machine.run("systemctl", "reload", "trtd", expect=1)
    assert machine.priority_of('"metrics"? The daemon keeps its old configuration') == 3
    until_status(machine, "The last reload was refused")

    machine.write(CONFIG, f'{good}\n[metrics]\nlisten = "127.0.0.1:9464"\n')
    machine.run("systemctl", "reload", "trtd")
    fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9464/healthz').read())"
    assert "ok" in machine.run("/opt/trtd/bin/python", "-c", fetch).stdout
    assert machine.show()["MainPID"] == pid


def test_a_bad_configuration_fails_the_start_with_an_error_and_no_restart(machine):
    install(machine, config="setle = 1")
    machine.run("systemctl", "start", "trtd", expect=1)
    assert machine.priority_of('unknown key "watch.setle"') == 3
    assert machine.show()["ActiveState"] == "failed"


def test_a_dependent_unit_is_held_until_its_engine_is_usable_and_outlives_a_killed_daemon(machine):
    install(machine)
    machine.write("/var/lib/trtd/state/paused", "")
    drop(machine, "a.onnx", scale_model())
    machine.write(
        "/etc/systemd/system/serve.service",
        f"[Service]\nType=oneshot\nRemainAfterExit=yes\nUser=ada\n"
        f"ExecStart=test -r {SLOT}/model.engine\n",
    )
    example = machine.path("/etc/trtd/wait-for-engines.conf").read_text()
    machine.write("/etc/systemd/system/serve.service.d/trtd.conf", example)
    machine.run("systemctl", "start", "--no-block", "serve")
    machine.until(lambda: machine.show("serve")["SubState"] == "start-pre")
    until_status(machine, "1 queued; paused")
    assert machine.show("serve")["SubState"] == "start-pre"
    machine.run("trtd", "resume")
    machine.until(lambda: machine.show("serve")["ActiveState"] == "active")

    entry = machine.path(SLOT).readlink()
    machine.run("systemctl", "kill", "--signal=KILL", "trtd")
    until_restarted(machine)
    until_status(machine, "1 ready")
    assert machine.path(SLOT).readlink() == entry
    assert machine.show("serve")["ActiveState"] == "active"


def test_exports_write_where_the_manual_says_and_elsewhere_give_the_cure(machine):
    table = '[[exports]]\nkind = "triton"\nallow_rtx = true\nrepository = "{}"\n'
    usual, other = "/var/lib/trtd/triton", "/srv/triton/models"
    install(machine, config=table.format(usual) + table.format(other))
    machine.run("install", "-d", "-o", "trtd", "-g", "trtd", "/srv/triton")
    drop(machine, "a.onnx", scale_model())
    machine.run("systemctl", "start", "trtd")
    until_status(machine, f"Export to {other}: .*Read-only .* add its parent to ReadWritePaths")
    machine.until(machine.path(f"{usual}/a").exists)

    (drop_in,) = examples("triton.md", "ini")
    machine.write("/etc/systemd/system/trtd.service.d/triton.conf", drop_in)
    machine.run("systemctl", "daemon-reload")
    machine.run("systemctl", "restart", "trtd")
    machine.until(machine.path(f"{other}/a").exists)
    for repository in (usual, other):
        machine.run("cmp", f"{SLOT}/model.engine", f"{repository}/a/1/model.plan", user="ada")


def test_the_manuals_hook_reloads_a_service_from_inside_the_sandbox(machine):
    for unit in examples("hooks.md", "ini"):
        machine.write(unit.split()[1], unit)  # Its first line names its place.
    machine.write(
        "/etc/systemd/system/serve.service",
        f"[Service]\nExecStart=sleep infinity\nExecReload=cp {SLOT}/model.engine /srv/loaded\n",
    )
    install(machine, config=examples("hooks.md", "toml")[-1])
    machine.run("systemctl", "enable", "--now", "reload-serve.path")
    drop(machine, "a.onnx", scale_model())
    machine.run("systemctl", "start", "serve", "trtd")
    machine.until(machine.path("/srv/loaded").exists)


def test_the_watchdog_spares_an_idle_daemon_and_restarts_a_stuck_one(machine):
    install(machine, "WatchdogSec=3s\nRestartSec=0")
    machine.run("systemctl", "start", "trtd")

    def seconds_fed():
        unit = machine.show()
        assert unit["NRestarts"] == "0", machine.describe()
        fed, began = unit["WatchdogTimestampMonotonic"], unit["ActiveEnterTimestampMonotonic"]
        return (int(fed) - int(began)) / 1e6

    machine.until(lambda: seconds_fed() > 3)

    # Reading a pipe that stays empty blocks the loop, as a file system that hangs would.
    config, kept = machine.path(CONFIG), machine.path("/etc/trtd/kept")
    config.rename(kept)
    os.mkfifo(config)
    machine.run("systemctl", "kill", "--kill-who=main", "--signal=HUP", "trtd")
    with config.open("wb"):
        kept.replace(config)
        until_restarted(machine)
    assert "Watchdog timeout" in machine.run("journalctl", "--unit=trtd").stdout
    assert any("in _reread" in line for _, line in machine.journal())


def test_a_first_probe_may_take_longer_than_the_start_time_out(machine):
    machine.write(
        "/opt/slow",
        '#!/bin/sh\nuntil [ -e /srv/go ]; do sleep 0.05; done\nexec /opt/trtd/bin/python "$@"\n',
    )
    machine.path("/opt/slow").chmod(0o755)
    install(machine, "TimeoutStartSec=4s", '[targets.default]\npython = "/opt/slow"')
    machine.run("systemctl", "start", "--no-block", "trtd")
    until_status(machine, "^Starting")
    times_out_at = int(machine.show()["ExecMainStartTimestampMonotonic"]) / 1e6 + 4
    machine.until(lambda: time.monotonic() > times_out_at + 0.5)
    machine.write("/srv/go", "")
    machine.until(lambda: machine.show()["ActiveState"] == "active")
    assert machine.show()["NRestarts"] == "0"


def test_others_may_read_and_only_the_group_may_command_whatever_the_umask(machine):
    install(machine, "UMask=0077")
    for name in ("engines", "state"):  # So that the daemon has to make them, under that umask.
        machine.path(f"/var/lib/trtd/{name}").rmdir()
    drop(machine, "a.onnx", scale_model())
    machine.run("systemctl", "start", "trtd")
    machine.until(lambda: row(machine, "a").get("state") == "ready")

    report = json.loads(machine.run("trtd", "status", "--json", "--check", user="ada").stdout)
    assert report["daemon"]["running"]
    engine = machine.run("trtd", "path", "a", user="ada").stdout.strip()
    machine.run("sha256sum", engine, f"{SLOT}/manifest.json", user="ada")
    refusal = machine.run("trtd", "pause", user="ada", expect=1).stderr
    assert 'Use sudo, or join the group "trtd"' in refusal

    machine.path("/var/lib/trtd/state").chmod(0o755)  # The socket's own mode is enough.
    machine.run("trtd", "pause", user="ada", expect=1)
    machine.run("systemd-sysusers", "--inline", "m ada trtd")
    machine.run("trtd", "pause", user="ada")

    machine.run("systemctl", "stop", "trtd")
    machine.run("trtd", "explain", "a")  # Opens the database, which makes files beside it.
    assert "sudo -u trtd" in machine.run("trtd", "run", "--once", user="ada", expect=2).stderr
    assert machine.run("find", "/var/lib/trtd", "!", "-user", "trtd").stdout == ""


def test_root_may_not_build_in_the_services_folders_even_before_its_first_start(machine):
    install(machine)
    drop(machine, "a.onnx", scale_model())
    for command in (["run", "--once"], ["build", "/srv/models/a.onnx", "--config", CONFIG]):
        assert "sudo -u trtd" in machine.run("trtd", *command, expect=2).stderr
    assert machine.run("find", "/var/lib/trtd", "!", "-user", "trtd").stdout == ""
