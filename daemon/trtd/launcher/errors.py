"""The ways in which a job can fail. The type decides what happens next."""

ATTEMPTS = 3


class JobError(Exception):
    pass


class Rejected(JobError):
    """A bad model or setting. Remembered, and not retried until the recipe changes."""


class TryLater(JobError):
    """The host is short of something. Retried, ever more slowly, for as long as it takes."""


class Killed(TryLater):
    """The worker was killed, so it did not find out whether the host can do its task."""


class Crashed(JobError):
    """The worker died or timed out. Retried a few times, then remembered."""

    def is_final(self, attempts: int) -> bool:
        return attempts >= ATTEMPTS


class Faulted(Crashed):
    """The worker died of a fault in native code, which a graph can cause."""


class Overran(Crashed):
    """The worker used up its processor time. It would again, so this is remembered at once."""

    def is_final(self, attempts: int) -> bool:
        return True


class Superseded(JobError):
    """The model's files changed. Nobody is at fault."""
