"""Builds on a miss."""

import random
import subprocess
import sys

import numpy as np
import pytest

from tests.client.targets import ON_CPU, ON_DEMAND_ONLY, PATIENCE, batch, ones, range_of
from tests.harness.models import scale_model, sequence_model
from trtd.client import Client, NoEngine, Pending, TrtdError

MISS = """
import sys
from trtd.client import Client
client = Client()
print(flush=True)
sys.stdin.read()
print(client.engine("a", shapes={"x": (int(sys.argv[1]), 64)}, wait=90).path)
"""


def profiles(site):
    return {link.name.partition("@")[2] for link in (site.engines / "default").iterdir()}


def test_200_requests_cause_seven_builds_and_after_a_restart_none(site):
    site.configure(ON_DEMAND_ONLY)
    site.drop("a.onnx", scale_model())
    client = Client(site.config)
    sizes = [*range(1, 65), *random.Random(0).choices(range(1, 65), k=136)]
    ranges = [(1, 1, 1), (2, 2, 2), (3, 4, 4), (5, 8, 8), (9, 16, 16), (17, 32, 32), (33, 64, 64)]
    expected = [next(limits for limits in ranges if size <= limits[2]) for size in sizes]

    def ask():
        return [range_of(client.engine("a", shapes=batch(size), wait=PATIENCE)) for size in sizes]

    site.start()
    assert (ask(), site.builds_started) == (expected, 7)

    site.stop()
    (site.state / "history.sqlite").unlink()
    site.start().wait()
    assert (ask(), site.builds_started) == (expected, 0)
    assert [row["state"] for row in site.status()["engines"] if row["profile"]] == ["ready"] * 7


def test_sixteen_processes_that_miss_at_once_cause_one_build(site):
    site.configure(ON_DEMAND_ONLY)
    site.drop("a.onnx", scale_model())
    site.start()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", MISS, str(n)], cwd=site.root, env=site.env, **pipes)
        for n in range(17, 33)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()

    paths = {process.stdout.read() for process in processes}

    assert [process.wait() for process in processes] == [0] * 16
    assert (len(paths), site.builds_started) == (1, 1)


def test_a_model_with_an_uncovered_axis_waits_for_requests_and_is_no_failure(site):
    site.configure("[build]\non_demand = true")
    site.drop("a.onnx", sequence_model())
    assert site.once() == 0
    site.trtd("status", "--check")
    site.start().wait("--usable")
    assert (
        'waits for requests: the profile "default" has no range for axis "sequence"'
        in (site.row("a")["reason"])
    )

    printed = site.trtd("path", "a", "--shape", "x=2x100x64", "--wait", PATIENCE).stdout

    (profile,) = profiles(site)
    assert printed == f"{site.engine(f'a@{profile}')}\n" == site.trtd("path", "a").stdout
    limits = site.manifest(f"a@{profile}")["inputs"][0]["range"]
    assert limits == {"min": [2, 65, 64], "opt": [2, 128, 64], "max": [2, 128, 64]}
    site.trtd("status", "--check")


def test_a_session_carries_on_through_a_miss_and_its_profile_follows_the_model(site, client):
    site.configure(ON_CPU + ON_DEMAND_ONLY)
    site.drop("a.onnx", scale_model(2))
    site.start().trtd("pause")
    session = client.session("a")

    assert (session.run(ones(20))["y"].sum(), session.ran) == (2 * 20 * 64, (None,))
    with pytest.raises(Pending, match=r'"auto-\w+" will, once it is built'):
        client.engine("a", shapes=batch(20), wait=0.05)

    site.trtd("resume")
    first = client.engine("a", shapes=batch(20), wait=PATIENCE)
    assert (session.run(ones(20))["y"].sum(), session.ran) == (2 * 20 * 64, (first,))

    site.drop("a.onnx", scale_model(3))
    site.wait()
    assert session.run(ones(30))["y"].sum() == 3 * 30 * 64
    assert range_of(session.ran[0]) == (17, 32, 32)
    with pytest.raises(TrtdError, match='takes "x", but was given none'):
        session.run({})
    with pytest.raises(TrtdError, match=r"double.*Give each input the type that the model"):
        session.run({"x": np.ones((30, 64), np.float64)})

    site.drop("a.onnx", scale_model(3, ("batch", 32)))
    site.wait(expect=1)
    site.trtd("accept", "a")
    site.eventually(lambda: not profiles(site))


def test_the_least_recently_used_profile_makes_way(site, client):
    site.configure(ON_DEMAND_ONLY + "on_demand_profiles = 2")
    site.drop("a.onnx", scale_model())
    site.start()
    first, _ = (client.engine("a", shapes=batch(size), wait=PATIENCE) for size in (1, 2))
    script = "from trtd.client import Client; Client().engine('a', shapes={'x': (1, 64)})"
    subprocess.run([sys.executable, "-c", script], cwd=site.root, env=site.env, check=True)

    third = client.engine("a", shapes=batch(4), wait=PATIENCE)

    site.eventually(lambda: profiles(site) == {first.profile, third.profile})


def test_shapes_that_cannot_be_right_are_refused_at_once(site, client):
    site.configure(ON_DEMAND_ONLY + "on_demand_max_elements = 6400")
    site.drop("a.onnx", scale_model())
    site.start()
    refusals = {
        r"is \[batch, 64\], not \[2, 65\]": {"x": (2, 65)},
        r"not \[64\]": {"x": (64,)},
        r"not \[-1, 64\]": batch(-1),
        'no input "xx". Did you mean "x"': {"xx": (2, 64)},
        "6464 elements, and on_demand_max_elements is 6400": batch(101),
    }

    for message, shapes in refusals.items():
        with pytest.raises(NoEngine, match=message) as caught:
            client.engine("a", shapes=shapes, wait=PATIENCE)
        assert caught.type is NoEngine
    with pytest.raises(NoEngine, match='no model "b"'):
        client.engine("b", shapes=batch(1), wait=PATIENCE)
    assert site.builds_started == 0


def test_a_failed_build_ends_the_wait(site, client):
    site.configure(ON_DEMAND_ONLY)
    model = scale_model()
    model.graph.node[0].op_type = "Unheard"
    site.drop("a.onnx", model)
    site.start()

    with pytest.raises(NoEngine, match=r'"auto-\w+" failed.*Unheard'):
        client.engine("a", shapes={"x": np.array([3, 64])}, wait=PATIENCE)
    assert site.builds_started == 1


def test_old_weights_lose_to_a_current_engine_and_prompt_a_build_if_there_is_none(site):
    site.configure("[profiles]\nsmall.batch = [1, 1, 2]\nwide.batch = [1, 1, 8]")
    site.drop("a.onnx", scale_model(2))
    site.start().wait()
    client = Client(site.config)
    assert client.engine("a", shapes=batch(2)).profile == "small"

    site.drop("a.toml", "[profiles.wide]\nbatch = [1, 1, 8]")
    site.until("a@small", retiring=True)
    site.eventually(lambda: client.engine("a", shapes=batch(2)).profile == "wide")

    site.drop("a.toml", "[profiles.wide]\n[build]\non_demand = true")
    site.until("a@wide", retiring=True, reason=lambda reason: "every axis" in reason)
    site.eventually(lambda: client.engine("a", shapes=batch(2)).profile.startswith("auto-"))


def test_a_rollback_forgets_what_was_learned_since_and_learns_no_more(site):
    site.configure("[build]\non_demand = true")
    site.drop("a.onnx", scale_model(2))
    site.start().wait()
    site.drop("a.onnx", scale_model(3))
    site.wait()
    client = Client(site.config)
    client.engine("a", shapes=batch(20), wait=PATIENCE)

    site.trtd("rollback", "a")

    site.eventually(lambda: profiles(site) == {"default"})
    with pytest.raises(NoEngine, match="rolled back"):
        client.session("a").run(ones(20))


def test_with_io_precision_a_miss_takes_and_gives_the_types_of_a_hit(site):
    site.configure(f'{ON_CPU}\n[build]\non_demand = true\nio_precision = "fp16"')
    site.drop("a.onnx", scale_model())
    site.start().wait()
    site.trtd("pause")
    session = Client(site.config).session("a")
    for size in (1, 20):
        for dtype in (np.float16, np.float32):
            y = session.run({"x": np.ones((size, 64), dtype)})["y"]
            assert (y.dtype, y[0, 0], session.ran == (None,)) == (np.float16, 2, size == 20)
