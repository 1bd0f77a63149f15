"""The whole time that the work on a slot takes, and when it is expected to end."""

import heapq
import math
from collections.abc import Mapping

from msgspec import structs

from trtd.builds.job_status import JobStatus
from trtd.status.report import Estimate, Progress, Row
from trtd.store.build_times import BuildKind, BuildTimes


class Stopwatch:
    """Runs while any of its jobs does, and so not in the queue or during a hold."""

    def __init__(self, times: BuildTimes, model: str, kind: BuildKind, subject: object = None):
        self.subject = subject  # What the work is on. Its owner starts anew when that changes.
        self.jobs: set[JobStatus] = set()
        self._times, self._model, self._kind = times, model, kind
        self._expected = times.latest(model, kind)

    def expect(self, kind: BuildKind) -> None:
        if kind != self._kind:
            self._kind, self._expected = kind, self._times.latest(self._model, kind)

    @property
    def seconds(self) -> float:
        total, reached = 0.0, -math.inf
        for began, ended in sorted(span for job in self.jobs for span in job.spans()):
            total += max(ended - max(began, reached), 0)
            reached = max(reached, ended)
        return round(total, 3)

    @property
    def seconds_left(self) -> float:
        """Infinite if that is unknown, as it is once the expected time is over."""
        left = (self._expected or 0) - self.seconds
        return left if left > 0 else math.inf

    def shown_in(self, row: Row, job: JobStatus, ends_in: float | None) -> Row:
        """Progress changes too often to reconcile on, so it is added when a report is made."""
        has_started = job.started_at is not None
        elapsed = round(max(self.seconds, job.elapsed), 1)  # It goes on during a wait for a GPU.
        left = None if ends_in is None else round(ends_in, 1)
        return structs.replace(
            row,
            # Choosing shapes is no build, so that stays "waiting".
            state="building" if row.state == "queued" and has_started else row.state,
            reason="; ".join(filter(None, (row.reason, job.held_by))) or None,
            progress=Progress(job.phase, job.fraction, elapsed) if has_started else None,
            queue_position=job.position,
            estimate=Estimate(round(self._expected, 1), left) if self._expected else None,
        )

    def save(self) -> None:
        """For a build that has come to its end."""
        self._times.note(self._model, self._kind, self.seconds)


def forecast(
    builds: Mapping[JobStatus, Stopwatch], is_paused: bool = False
) -> dict[JobStatus, float]:
    """In how many seconds each ends, where that is known, if as many run at once as do now."""
    ends = {job: watch.seconds_left for job, watch in builds.items() if job.is_running}
    if (turns := sorted(ends.values())) and not is_paused:
        for job in sorted((job for job in builds if job.position), key=lambda j: j.position or 0):
            ends[job] = turns[0] + builds[job].seconds_left
            heapq.heapreplace(turns, ends[job])
    return {job: seconds for job, seconds in ends.items() if seconds < math.inf}
