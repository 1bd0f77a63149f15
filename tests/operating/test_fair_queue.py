"""Models share the queue."""

import asyncio
import contextlib
import itertools

import pytest

from tests.harness.models import scale_model, sequence_model
from tests.operating.steps import publish, serves
from trtd.builds import capacity
from trtd.builds.capacity import ResourceRequest
from trtd.builds.job_status import JobStatus, Priority
from trtd.builds.queue import Queue
from trtd.client import Client, NoEngine

PRIORITIES = {"!": Priority.ASKED_FOR, "+": Priority.NOTHING_LOADABLE, "-": Priority.STALE}


def test_a_stream_of_new_shapes_does_not_hold_up_another_models_update(site):
    site.configure("[workers]\njobs = 1")
    site.drop("busy.toml", "[build]\non_demand = true")
    site.drop("busy.onnx", sequence_model())
    publish(site.start(), 1)
    client, sizes = Client(site.config), itertools.product(range(7), repeat=2)
    shapes = itertools.cycle([{"x": (1 << b, 1 << s, 64)} for b, s in sizes])

    def ask():
        with contextlib.suppress(NoEngine):
            client.engine("busy", shapes=next(shapes))

    site.eventually(lambda: ask() or site.builds_started > 1)
    site.drop("a.onnx", scale_model(2))
    site.eventually(
        lambda: ask() or site.row("a")["state"] != "ready" or serves(site, "a", scale_model(2))
    )
    before = site.builds_started
    site.eventually(
        lambda: ask() or serves(site, "a", scale_model(2)) or site.builds_started > before + 6
    )
    assert serves(site, "a", scale_model(2))


def order_of(jobs, at_once=1, memory=lambda job: 0):
    """Each job is a model's letter and a priority. All are queued before the first starts."""

    async def run():
        queue, started = Queue(at_once, read_gpus=None), []

        async def build(job, turns):
            status = JobStatus(PRIORITIES[job[1]], model=job[0])
            async with queue.allocate(status, ResourceRequest(memory(job))):
                started.append(job[0])
                for _ in range(turns):
                    await asyncio.sleep(0)

        # The first is shorter, so that builds which run side by side never end together.
        work = [asyncio.create_task(build(j, 40 if n else 20)) for n, j in enumerate(jobs.split())]
        await asyncio.sleep(0)
        scheduling = asyncio.create_task(queue.run())
        await asyncio.gather(*work)
        scheduling.cancel()
        return "".join(started)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("jobs", "order"),
    [
        ("a- b+ c!", "cba"),
        ("b- a+ a+ a+", "abaa"),
        ("c- a+ a+ b+ b+", "acabb"),
        ("b- c- d- e- a+ a+ a+", "abacade"),
        ("b- a! a! a!", "aaab"),
    ],
)
def test_urgent_builds_go_first_but_models_take_turns(jobs, order):
    assert order_of(jobs) == order


def test_small_builds_side_by_side_do_not_keep_a_large_one_out(monkeypatch):
    monkeypatch.setattr(capacity, "cores", lambda: 2)
    monkeypatch.setattr(capacity, "free_memory", lambda: 10)

    order = order_of("b- a+ a+ a+ a+", None, lambda job: 10 if job == "b-" else 1)
    assert order == "abaaa"


@pytest.mark.parametrize(
    ("models", "limit", "memory", "at_once"),
    [("aaa", None, 9, 3), ("aab", None, 9, 2), ("aaaa", None, 9, 2), ("aaa", None, 2, 2),
     ("aaa", 2, 9, 2)],
)  # fmt: skip
def test_three_profiles_share_two_cores_instead_of_leaving_one_idle(
    monkeypatch, models, limit, memory, at_once
):
    monkeypatch.setattr(capacity, "cores", lambda: 2)
    monkeypatch.setattr(capacity, "free_memory", lambda: memory)

    async def run():
        queue, jobs = Queue(limit, read_gpus=None), [JobStatus(model=each) for each in models]

        async def build(status):
            async with queue.allocate(status, ResourceRequest(1)):
                await asyncio.Event().wait()

        tasks = [*map(asyncio.create_task, (*map(build, jobs), queue.run()))]
        await asyncio.sleep(0)
        started = sum(job.is_running for job in jobs)
        for task in tasks:
            task.cancel()
        return started

    assert asyncio.run(run()) == at_once
