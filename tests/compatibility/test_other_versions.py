"""A command of another version is told so, and has no effect. A reader is still answered."""

import json
import socket

from tests.harness.models import scale_model
from trtd.control.messages import VERSION, socket_address


def send(site, message):
    with socket.socket(socket.AF_UNIX) as connection, socket_address(site.state) as address:
        connection.connect(address)
        connection.sendall(f"{json.dumps(message)}\n".encode())
        with connection.makefile("rb") as stream:
            return json.loads(stream.readline())


def test_the_daemon_refuses_another_versions_command_and_answers_its_reader(site):
    site.drop("a.onnx", scale_model())
    site.start().wait()
    pause = {"type": "Pause", "paused": True}

    for message in (pause, {"type": "Command", "version": VERSION + 1, "request": pause}):
        reply = send(site, message)
        assert reply["exit_code"] == 2
        assert "install the daemon's version" in reply["error"]

    selection = {"selectors": ["a"], "target": None}
    report = send(site, {"type": "Status", "selection": selection, "refresh": True})["value"]
    assert (report["daemon"]["paused"], report["engines"][0]["state"]) == (False, "ready")
