"""What the real command asks of Triton, and what it makes of the answers."""

import signal
import socket
import time

from tests.exports.repository import complaint, no_problem, problem
from tests.harness.models import scale_model


def test_the_last_accepted_version_outlasts_refusals(site, repository, triton):
    site.configure(repository.table(url=triton.url, keep=1))
    site.drop("é+b.onnx", scale_model(2))
    site.start()
    site.eventually(lambda: triton.loaded == {"é+b": 1})

    triton.refusal = "unable to create TensorRT engine"
    site.drop("é+b.onnx", scale_model(3))
    problem(site, "version 2 of é+b", "Triton refused to load it", triton.refusal)
    site.drop("é+b.onnx", scale_model(4))
    problem(site, "version 3 of é+b")
    assert repository.versions("é+b") == [1, 3]

    triton.refusal = None
    no_problem(site)
    assert (triton.loaded, repository.versions("é+b")) == ({"é+b": 3}, [3])

    (site.models / "é+b.onnx").unlink()
    site.trtd("gc", "--retire")
    site.eventually(lambda: repository.models() == [])
    assert triton.requests[-1] == ("unload", "é+b", 3)


def test_a_silent_triton_holds_up_nothing_and_is_asked_again(site, repository, triton):
    site.configure(repository.table(url=triton.url))
    site.drop("a.onnx", scale_model(2))
    triton.answering.clear()
    site.start()
    site.eventually(lambda: len(triton.requests) == 1)
    site.stop(signal.SIGKILL)

    site.start()
    site.eventually(lambda: len(triton.requests) == 2)
    site.drop("b.onnx", scale_model(3))
    site.until("b", state="ready")
    began = time.monotonic()
    assert site.stop() == 0
    assert time.monotonic() - began < 5

    triton.answering.set()
    site.trtd("run", "--once")
    site.trtd("run", "--once")
    assert sorted(triton.requests) == [*[("load", "a", 1)] * 3, ("load", "b", 1)]


def test_once_fails_while_triton_is_down_and_uses_no_proxy(site, repository, triton):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        site.env |= {"http_proxy": nowhere, "HTTP_PROXY": nowhere, "no_proxy": "", "NO_PROXY": ""}
        site.configure(repository.table(url=nowhere))
        site.drop("a.onnx", scale_model())
        assert f"cannot reach Triton at {nowhere}" in complaint(site)

        site.configure(repository.table(url=triton.url))
        site.trtd("run", "--once")
    assert triton.requests == [("load", "a", 1)]


def test_a_name_that_no_route_can_carry_is_refused_until_it_is_given_another(
    site, repository, triton
):
    site.configure(repository.table())
    site.drop("a b.onnx", scale_model())
    site.start()
    repository.until("a b", [1])

    site.configure(repository.table(url=triton.url))
    site.trtd("reload")
    problem(site, "cannot take a name with ' ' in it", "export's names")

    site.configure(repository.table('names = { "a b" = "ab" }', url=triton.url))
    site.trtd("reload")
    site.eventually(lambda: repository.models() == ["ab"])
    assert triton.requests == [("load", "ab", 1), ("unload", "a%20b", None)]
