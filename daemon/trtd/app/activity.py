"""What a command with no daemon is doing to one model, as the rows that `status` would show."""

from trtd.builds.job_status import JobStatus
from trtd.builds.stopwatch import Stopwatch, forecast
from trtd.config.schema import Config
from trtd.status.report import Row
from trtd.store.build_times import BuildKind, BuildTimes
from trtd.store.layout import Layout


class Activity:
    def __init__(self, config: Config, model: str) -> None:
        self._times, self._model = BuildTimes(Layout.of(config), config.models_dir), model
        self._target = next(iter(config.targets))
        self._shown: dict[str, JobStatus] = {}  # By profile.
        self._stopwatches: dict[JobStatus, Stopwatch] = {}
        self._earlier: set[JobStatus] = set()

    def new_job(self, profile: str = "", precision: str | None = None) -> JobStatus:
        """Its time counts from that of the earlier stages."""
        job = self._shown[profile] = JobStatus()
        kind = BuildKind(self._target, profile, precision)
        stopwatch = self._stopwatches[job] = Stopwatch(self._times, self._model, kind)
        stopwatch.jobs = {job, *self._earlier}
        return job

    def next_stage(self) -> None:
        self._earlier, self._shown = set(self._stopwatches), {}

    def stopwatch(self, job: JobStatus) -> Stopwatch:
        return self._stopwatches[job]

    def rows(self) -> list[Row]:
        ends = forecast({job: self._stopwatches[job] for job in self._shown.values()})
        return [
            Row("", self._model, profile, "ready")
            if job.ended_at
            else self._stopwatches[job].shown_in(
                Row("", self._model, profile, "queued"), job, ends.get(job)
            )
            for profile, job in self._shown.items()
        ]
