"""What a worker makes of TensorRT's and CUDA's failures, in the words of their published logs."""

import asyncio
import shutil
from dataclasses import replace

import msgspec
import pytest

from tests.harness.models import scale_model
from tests.harness.site import Site
from tests.standins import interpreter
from tests.standins.host import A100, GIB, L4, Host
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import Crashed, Rejected, TryLater
from trtd.launcher.folders import job_folder
from trtd.recipes.recipe import Recipe
from trtd.runtime import protocol

LIKE_A_CONTAINER = ("env", "-u", "CUDA_VISIBLE_DEVICES")
IDLE, SHARED = {"workspace": None, "most": 32 * GIB}, {"workspace": 4 * GIB, "most": 32 * GIB}
NO_MEMORY = (
    "ERROR",
    "[defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)",
)
SKIPPING = "Skipping tactic 0x0000000000000000 due to"
SHORTAGES = {
    "requested": ("WARNING", "Requested amount of GPU memory ({} bytes) could not be allocated."),
    "allocator": (
        "ERROR",
        f"{SKIPPING} exception autotuning: User allocator error allocating {{}}-byte buffer",
    ),
    "myelin": (
        "WARNING",
        f"{SKIPPING} Myelin error: autotuning: CUDA error 2 allocating {{}}-byte buffer: ",
    ),
    "tactic": ("WARNING", f"{SKIPPING} insufficient memory on requested size of {{}} detected"),
}


def shortage(kind, size):
    severity, text = SHORTAGES[kind]
    return severity, text.format(size)


class Worker:
    """Runs single tasks for a model that has been built once."""

    def __init__(self, folder, libraries):
        self.host = Host(folder / "host", libraries)
        self.target = interpreter.Interpreter(folder / "env")
        self.site = site = Site(folder / "site")
        site.env = {k: v for k, v in site.env.items() if "CUDA_" not in k} | self.host.env
        site.configure(self.target.target())
        site.drop("a.onnx", scale_model())
        site.once()
        self.recipe = msgspec.convert(site.manifest("a")["recipe"], Recipe).with_defaults()

    def build(self, memory=IDLE, gpu=A100, command=(), **faults):
        request = {"model": "a.onnx", "gpu_memory": memory}
        return self._run("build", request, faults, gpu, command)

    def run(self, **faults):
        request = {"engine": "model.engine", "library": self.recipe["library"], "run": "bounds"}
        request["runtime_cache"] = None
        return self._run("run_engine", request, faults, A100, ())

    def _run(self, task, request, faults, gpu, command):
        async def run():
            async with job_folder(self.site.state / "jobs") as folder, asyncio.timeout(90):
                (folder / protocol.OUT).mkdir()
                for file in (self.site.models / "a.onnx", self.site.engine("a")):
                    shutil.copy(file, folder)
                child = Child(folder, Interpreter(str(self.target.python), command), gpu.uuid)
                return await child.run(
                    task, {"recipe": self.recipe, "plugins": [], **request}, dict
                )

        self.target.misbehave(**faults)
        return asyncio.run(run())


@pytest.fixture(scope="module")
def built(tmp_path_factory, driver_libraries):
    return Worker(tmp_path_factory.mktemp("worker"), driver_libraries)


@pytest.fixture
def worker(built, monkeypatch):
    built.host.set(gpus=[A100, L4])
    for name, value in built.host.env.items():
        monkeypatch.setenv(name, value)
    return built


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"kernel_fault": 717}, "global/shared address space"),
        ({"kernel_fault": 718}, "invalid program counter"),
        ({"kernel_fault": 719}, "unspecified launch failure"),
        ({"enqueue_error": "invalid configuration argument"}, "invalid configuration argument"),
        ({"enqueue_error": "an error of tomorrow"}, "an error of tomorrow"),
    ],
)
def test_an_engine_that_crashes_is_refused(worker, fault, words):
    with pytest.raises(Rejected, match=f"does not run on its min shapes: .*{words}"):
        worker.run(**fault)


def test_only_lack_of_memory_puts_the_run_off(worker):
    with pytest.raises(TryLater, match=r"lack of GPU memory: .*out of memory"):
        worker.run(enqueue_error="out of memory")


def test_a_worker_selects_its_gpu_where_the_runner_passes_them_all(worker):
    worker.build(gpu=L4, command=LIKE_A_CONTAINER)
    assert worker.target.calls("build")[-1].gpu == L4.name


def test_a_worker_that_is_not_given_its_gpu_builds_nothing(worker, tmp_path):
    builds = len(worker.target.calls("build"))
    # CUDA reads the variable only once, so whatever starts it first has chosen the GPU.
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    )
    with pytest.raises(TryLater, match=f"is for {L4.uuid}, but CUDA gives its worker {A100.uuid}"):
        worker.build(gpu=L4, command=(*LIKE_A_CONTAINER, f"PYTHONPATH={tmp_path}"))

    worker.host.set(gpus=[A100, replace(L4, denied=True)])
    with pytest.raises(TryLater, match="gives its worker no GPU"):
        worker.build(gpu=L4, command=LIKE_A_CONTAINER)
    assert len(worker.target.calls("build")) == builds


@pytest.mark.parametrize("kind", ["requested", "allocator", "myelin"])
def test_lack_of_memory_is_seen_however_it_is_worded(worker, kind):
    said = [shortage(kind, 6 * GIB)]
    assert worker.build(builder_says=said)["starved"]
    with pytest.raises(TryLater, match="lack of GPU memory"):
        worker.build(builder_says=said, no_implementation=True)


def test_another_cuda_error_in_a_tactic_is_not_lack_of_memory(worker):
    said = [("WARNING", f"{SKIPPING} Myelin error: CUDA error 3 allocating 0-byte buffer: ")]
    with pytest.raises(Rejected, match="Could not find any implementation"):
        worker.build(builder_says=said, no_implementation=True)


def test_an_assertion_inside_the_builder_is_not_the_first_line(worker):
    said = "Myelin ([myelin_graph.h:1259] MyelinCheckException: CHECK(dtype == shape) failed"
    with pytest.raises(Rejected) as refusal:
        worker.build(builder_says=[("ERROR", said)], no_implementation=True)
    first, rest = str(refusal.value).split("\n", 1)
    assert ("Myelin" in first, "pip install -U tensorrt" in first, said in rest) == (0, 1, 1)


def test_a_tactic_that_the_gpu_could_never_fit_is_not_waited_for(worker):
    request = "Tactic Device request: 81920MB Available: 40339MB."
    said = [NO_MEMORY, ("WARNING", f"{request} Device memory is insufficient to use tactic.")]
    said += [shortage(kind, 80 * GIB) for kind in SHORTAGES]
    assert not worker.build(builder_says=said)["starved"]
    assert worker.build(builder_says=[*said, shortage("tactic", GIB)])["starved"]
    with pytest.raises(Rejected, match=r"asks for 81920 MiB at once.*Lower the profile's max"):
        worker.build(builder_says=said, no_implementation=True)


def test_what_a_shared_gpus_workspace_limit_costs_counts_as_lack_of_memory(worker):
    assert not worker.build(SHARED, tactic_scratch=GIB)["starved"]
    assert worker.target.calls("build")[-1].workspace == 4 * GIB
    assert worker.build(SHARED, tactic_scratch=6 * GIB)["starved"]
    with pytest.raises(TryLater, match="lack of GPU memory"):
        worker.build(SHARED, tactic_scratch=6 * GIB, no_implementation=True)


NO_DRIVER = 'docker: Error response from daemon: could not select device driver "" [[gpu]]'
HOOK = "docker: Error response from daemon: error running hook #0\nGPU-1: unknown device"
HELP = "\n\nRun 'docker run --help' for more information\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    f()\nOops: no\n'


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (NO_DRIVER + HELP, NO_DRIVER),
        (f"{NO_DRIVER}\r\nSee 'docker run --help'.\r\n", NO_DRIVER),
        (f"Pulling\n{HOOK}{HELP}", HOOK.replace("\n", " ")),
        (f"unknown flag: --gpu\n\nUsage:  docker run [OPTIONS] IMAGE{HELP}", "unknown flag: --gpu"),
        (f"an error that was survived\n{TRACEBACK}", "Oops: no"),
        ("a banner\nlast words", "last words"),
    ],
)
def test_a_commands_failure_keeps_its_cause(tmp_path, output, cause):
    command = ("sh", "-c", 'printf %s "$0" >&2; exit 125', output)
    with pytest.raises(Crashed) as crash:
        asyncio.run(Child(tmp_path, Interpreter("python3", command)).run("read_gpus", {}, dict))
    assert str(crash.value) == f"the worker crashed (exit code 125): {cause}"
