"""Runs a new version and the serving one on the same samples."""

from trtd.base.accuracy import DEFAULT_MAX_SAMPLES, Criteria
from trtd.builds import capacity, graphs
from trtd.builds.capacity import ResourceRequest
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import Job, Runner
from trtd.compiler.drift import MeasureDrift
from trtd.launcher.errors import Crashed, Rejected, Superseded
from trtd.models.results import SourceFile, SourceModel
from trtd.recipes.recipe import Recipe
from trtd.store.records import Drift


async def measure(
    runner: Runner, job: Job, serving: SourceModel, recipe: Recipe, samples: SourceFile
) -> Drift:
    """`recipe` is that of the serving engine."""
    spec = job.spec
    most = spec.admission.verify.max_samples or DEFAULT_MAX_SAMPLES
    memory = capacity.host_memory(spec.model.size + serving.size)
    try:
        async with (
            runner.turn(job, ResourceRequest(memory)) as turn,
            runner.analysis(serving, JobStatus()) as old,
        ):
            try:
                path = await old.copied(old.source)
            except Superseded:
                return Drift(None, "the serving version's source is damaged")
            step = MeasureDrift(
                serving=str(path),
                serving_fixed=recipe.settings.fixed,
                model=turn.source,
                fixed=spec.recipe.settings.fixed,
                profile=graphs.profiles_of(spec.recipe)[0],
                data=turn.samples(samples) or "",
                criteria=spec.gate.criteria if spec.gate else Criteria("fp32", max_samples=most),
            )
            return Drift(*await turn.run(step))
    except (Rejected, Crashed) as error:  # Without a limit, that must not keep a version back.
        return Drift(None, str(error))
