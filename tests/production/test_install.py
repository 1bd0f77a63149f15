"""`trtd install`: what it writes, what it leaves alone, and what it refuses."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.production import software
from trtd.cli.installation import files

UNIT = "etc/systemd/system/trtd.service"
OLD, NEW = Path("/opt/old/bin/trtd"), Path("/opt/new/bin/trtd")


def write(root, program):
    """What happened to each file."""
    changes = files.plan(root, program)
    for change in changes:
        change.apply()
    return {str(change.path.relative_to(root)): change.verb for change in changes}


def test_installing_again_changes_nothing(tmp_path):
    assert set(write(tmp_path, OLD).values()) == {"create"}
    assert set(write(tmp_path, OLD).values()) == {"unchanged"}


def test_an_unedited_file_of_an_earlier_install_is_updated(tmp_path):
    write(tmp_path, OLD)
    assert write(tmp_path, NEW)[UNIT] == "update"
    assert f"ExecStart={NEW} run" in (tmp_path / UNIT).read_text()


@pytest.mark.parametrize("edit", ["{}Nice=0\n", "# Ours.\n{}"])
def test_an_edited_file_is_kept_and_a_newer_version_goes_beside_it(tmp_path, edit):
    write(tmp_path, OLD)
    unit, beside = tmp_path / UNIT, tmp_path / f"{UNIT}.new"
    unit.write_text(edited := edit.format(unit.read_text()))
    assert write(tmp_path, OLD)[UNIT] == "keep"
    assert not beside.exists()
    assert write(tmp_path, NEW)[UNIT] == "keep"
    assert unit.read_text() == edited
    assert f"ExecStart={NEW} run" in beside.read_text()


def test_files_that_were_never_ours_are_kept(tmp_path):
    own = [tmp_path / name for name in ("etc/trtd/config.toml", "etc/trtd/config.toml.new")]
    own.append(tmp_path / files.COMMAND)
    for path in (*own, tmp_path / UNIT):
        path.parent.mkdir(parents=True, exist_ok=True)
    for path in own:
        path.write_text("mine")
    (tmp_path / UNIT).symlink_to("/dev/null")
    write(tmp_path, NEW)
    assert [path.read_text() for path in own] == ["mine"] * 3
    assert (tmp_path / UNIT).readlink() == Path("/dev/null")


def test_a_wheel_installs_a_unit_that_is_valid_and_hardened(machine, tmp_path):
    (wheel,) = WheelBuilder(str(software.CHECKOUT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(software.make_venv(machine.root, "/opt/wheel", editable=False))
    machine.path("/srv/models").mkdir(0o750)
    shutil.chown(machine.path("/srv/models"), 1000)

    machine.run("/opt/wheel/bin/trtd", "install", "--no-start", umask=0o077)

    assert "path=/opt/wheel/bin/trtd ;" in machine.show()["ExecStart"]
    assert machine.show()["ActiveState"] == "inactive"
    assert machine.run("stat", "--format=%U %a", "/srv/models").stdout == "ada 750\n"
    assert machine.run("stat", "--format=%a", "/etc/trtd/credentials.env").stdout == "600\n"
    example = machine.run("cat", "/etc/trtd/wait-for-engines.conf", user="ada").stdout
    assert "ExecStartPre=+/opt/wheel/bin/trtd wait --usable" in example
    machine.write("/etc/systemd/system/serve.service", f"{example}ExecStart=true\n")
    verdict = machine.run(
        "systemd-analyze", "verify", "--recursive-errors=no", "trtd.service", "serve.service"
    )
    assert verdict.stdout + verdict.stderr == ""
    report = machine.run("systemd-analyze", "security", "--offline=true", f"/{UNIT}").stdout
    assert float(re.search(r"exposure level for trtd.service: (\S+)", report)[1]) <= 2.5


def test_a_dry_run_and_another_root_leave_the_host_alone(machine):
    trtd = "/opt/trtd/bin/trtd"
    assert "Use sudo" in machine.run(trtd, "install", user="ada", expect=1).stderr
    assert f"create    /{UNIT}\n" in machine.run(trtd, "install", "--dry-run").stdout
    machine.run(trtd, "install", "--root", "/tmp/image", user="ada")
    assert f"ExecStart={trtd} run" in machine.path(f"/tmp/image/{UNIT}").read_text()
    assert not machine.path(UNIT).exists()
    assert "trtd" not in machine.path("/etc/passwd").read_text()


def test_an_installation_that_the_service_could_not_run_is_refused(machine):
    for prefix in ("/home/ada/venv", "/opt/pyenv-based", "/opt/private"):
        software.make_venv(machine.root, prefix)
    machine.path("/root").mkdir(exist_ok=True)
    python = machine.path("/opt/pyenv-based/bin/python")
    python.rename(machine.path("/root/python"))
    python.symlink_to("/root/python")
    machine.path("/opt/private").chmod(0o700)
    for prefix, cause, cure in (
        ("/home/ada/venv", "cannot see into /home", "-m venv /opt/trtd"),
        ("/opt/pyenv-based", "cannot see into /root", "-m venv /opt/trtd"),
        ("/opt/private", "may not open /opt/private", "chmod -R a+rX /opt/private"),
    ):
        refusal = machine.run(f"{prefix}/bin/trtd", "install", expect=1).stderr
        assert cause in refusal
        assert cure in refusal
    assert not machine.path(UNIT).exists()
