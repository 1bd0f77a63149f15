"""Works out a target from today's probes and what the target was before. Pure."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec import Struct, structs

from trtd.backends import AUTO, backend_named
from trtd.backends.base import Backend
from trtd.backends.readings import Gpu, GpuKind, Gpus, Library, Target, version_numbers
from trtd.config.schema import TargetConfig


@dataclass(frozen=True)
class ProbeFailed:
    message: str


class TargetRecord(Struct, frozen=True):
    """What a target was. Stored from its first publish on."""

    library: Library
    gpu: GpuKind | None = None
    driver: str | None = None
    gpu_source: str = "none"
    format: int = 1


def backends_to_try(config: TargetConfig, published_with: TargetRecord | None) -> tuple[str, ...]:
    if config.backend != "auto":
        return (config.backend,)
    # A library is briefly gone during an upgrade, which must not look like a change of backend.
    return (published_with.library.backend,) if published_with else AUTO


def assess(
    name: str,
    config: TargetConfig,
    before: TargetRecord | None,
    library: Library | ProbeFailed,
    gpus: Gpus | ProbeFailed,
    capabilities: Collection[int] = (),
) -> tuple[Target, TargetRecord | None]:
    """The target, and what to remember of it. `capabilities` are those that its settings name."""
    if before and config.backend not in ("auto", before.library.backend):
        before = None
    target = _with_library(Target(name, config), before, library)
    if not (last_good := target.library):
        return target, None
    backend = backend_named(last_good.backend)
    source = before.gpu_source if before else "none"
    if not backend.uses_gpu or config.gpus == ():
        target, source = structs.replace(target, gpu_known=True), "none"
    elif isinstance(gpus, ProbeFailed):
        target = _as_before(target, before, gpus.message)
    elif problem := _gpu_trouble(target, before, gpus):
        target = _as_before(target, before, problem)
    else:
        target, source = _with_gpus(target, last_good, before, gpus), gpus.source
    if target.gpu_known and not target.gpu:
        target = structs.replace(target, gpu_problem=backend.without_gpu())
    elif target.gpu_known and target.gpu:
        for_others = is_for_others(backend, capabilities, target.gpu)
        target = structs.replace(
            target,
            gpu_problem=None if for_others else backend.cannot_check(last_good),
            incompatibility=backend.incompatibility(last_good, target.gpu),
            builds_for_others=for_others,
        )
    return target, TargetRecord(last_good, target.gpu, target.driver, source)


def is_for_others(backend: Backend, capabilities: Collection[int], gpu: GpuKind | None) -> bool:
    """Whether settings that name these compute capabilities mean other hosts' GPUs alone."""
    is_named = bool(capabilities) and "compute_capabilities" in backend.honours
    return is_named and not (gpu and gpu.capability in capabilities)


def eligible(config: TargetConfig, gpus: Gpus) -> list[Gpu]:
    return [g for g in gpus.gpus if config.gpus is None or {g.id, str(g.index)} & {*config.gpus}]


def _with_library(
    target: Target, before: TargetRecord | None, found: Library | ProbeFailed
) -> Target:
    if isinstance(found, ProbeFailed):
        library = before.library if before else None
        return structs.replace(target, library=library, library_problem=found.message)
    if before and _install(before.library) == _install(found):
        passed = {number: t for number, t in before.library.trials.items() if t.capabilities}
        found = structs.replace(found, trials=passed | found.trials)
    backend = backend_named(found.backend)
    problem = backend.library_problem(found)
    expected = version_numbers(target.config.expect_version or "")
    if not problem and found.release[: len(expected)] != expected:
        problem = (
            f"{found.backend} is {found.version}, but expect_version is "
            f'"{target.config.expect_version}". Install that version, or change expect_version.'
        )
    notes = backend.auto_notes if target.config.backend == "auto" else ()
    if target.config.gpus and not backend.uses_gpu:
        notes = (*notes, f"gpus has no effect: {found.backend} runs on the CPU")
    return structs.replace(
        target, library=found, library_known=True, library_problem=problem, notes=notes
    )


def _install(library: Library) -> tuple[str, str, int | None]:
    return library.backend, library.version, library.cuda


def _gpu_trouble(target: Target, before: TargetRecord | None, gpus: Gpus) -> str | None:
    kinds = [gpu.kind for gpu in eligible(target.config, gpus)]
    # Its own GPU may be the lost one, and moving to another kind would rebuild every engine.
    if gpus.faults and (before.gpu not in kinds if before and before.gpu else not kinds):
        return gpus.faults[0]
    # PyCUDA names the driver another way, so going on with it would look like a new driver.
    lost_nvml = before and before.gpu_source == "nvml" and gpus.source != "nvml"
    if before and before.gpu and (lost_nvml or not gpus.gpus):
        return (
            f"The NVIDIA driver ({before.driver}) or its {before.gpu} is gone. Reinstall the "
            f"driver; if this host no longer has a GPU, set gpus = [] in [targets.{target.name}]."
        )
    if target.config.gpus and not eligible(target.config, gpus):
        present = ", ".join(f"{gpu.index}: {gpu.id}" for gpu in gpus.gpus) or "none"
        return (
            f"None of the GPUs in [targets.{target.name}] is present (found: {present}). "
            "Correct its gpus."
        )
    return None


def _as_before(target: Target, before: TargetRecord | None, problem: str) -> Target:
    gpu, driver = (before.gpu, before.driver) if before else (None, None)
    return structs.replace(target, gpu=gpu, driver=driver, gpu_problem=problem)


def _with_gpus(target: Target, library: Library, before: TargetRecord | None, gpus: Gpus) -> Target:
    choice = eligible(target.config, gpus)
    kinds = [gpu.kind for gpu in choice]
    backend = backend_named(library.backend)
    runnable = [kind for kind in kinds if not backend.incompatibility(library, kind)]
    kind = before.gpu if before and before.gpu in kinds else next(iter(runnable or kinds), None)
    notes = [*target.notes, *gpus.faults]
    if target.config.gpus:
        names = {name for gpu in choice if gpu.kind == kind for name in (gpu.id, str(gpu.index))}
        notes += [
            f'GPU "{name}" is not used: it is absent, or not a {kind}'
            for name in target.config.gpus
            if name not in names
        ]
    ids = tuple(sorted(gpu.id for gpu in choice if gpu.kind == kind))
    return structs.replace(
        target, gpu=kind, gpu_ids=ids, driver=gpus.driver, gpu_known=True, notes=tuple(notes)
    )
