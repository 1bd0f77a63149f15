"""What to do next about one slot: a pure function of what was seen, and the time."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trtd.builds.spec import BuildSpec, ChoosingShapes, HostNotReady, Unbuildable
from trtd.config.units import format_duration
from trtd.controller.desired import DesiredState, Held, Idle, Outgoing, Removed, Unread
from trtd.controller.review import Review
from trtd.models.results import BeingWritten, Incomplete
from trtd.store.entries import Damaged, Entry, Verdict
from trtd.store.layout import Slot

SETTLING = "waiting for its files to settle"
_UNPIN = "Run `trtd rollback` or `trtd unpin`."


@dataclass(frozen=True)
class Failure:
    message: str
    attempts: int = 1
    retry_at: float | None = None  # None when it is final.
    stuck: bool = False


@dataclass(frozen=True)
class Observation:
    slot: Slot
    published: Entry | Damaged | None = None
    pin: Entry | Damaged | None = None
    # The entry that would do for the order: the published one, else the newest in the store.
    candidate: Entry | None = None
    verdict: Verdict | None = None  # Of the accuracy gate, on the candidate.
    load_test_due: bool = False  # Of the pin, if there is one, or else of the candidate.
    pin_fault: str | None = None  # What it did when it was run on this host.
    has_served: bool = False  # The candidate's very graph has, so only this host can fault it.
    settles_at: float = 0.0
    cancelled: bool = False
    window: str | None = None  # Set while builds of this slot must wait for the window.
    failures: Mapping[str, Failure] = field(default_factory=dict)  # By step.


@dataclass(frozen=True)
class Build:
    id: str


@dataclass(frozen=True)
class Check:
    id: str
    entry: Entry


@dataclass(frozen=True)
class LoadTest:
    id: str
    entry: Entry
    is_pin: bool = False  # Its source is not kept, so it can be neither compared nor built again.
    is_published: bool = False


@dataclass(frozen=True)
class Trial:
    """Measure a new version's drift, and run the operator's test of it."""

    id: str
    review: Review = field(compare=False)


@dataclass(frozen=True)
class Publish:
    id: str
    entry: Entry


@dataclass(frozen=True)
class Wait:
    reason: str
    until: float | None = None
    stuck: bool = False


@dataclass(frozen=True, kw_only=True)
class Hold(Wait):
    held: Held


@dataclass(frozen=True)
class KeptBack(Wait):
    """By a pin."""


@dataclass(frozen=True)
class Fail:
    message: str
    step: str | None = None  # The step to remember it against.


@dataclass(frozen=True)
class NoOp:
    pass


Step = Build | Check | LoadTest | Trial | Publish
Action = Step | Wait | Fail | NoOp


def decide(
    desired: DesiredState,
    observed: Observation,
    now: float,
    pieces: Wait | Fail | None = None,
    obstacle: Held | Trial | None = None,
) -> Action:
    """`pieces` is set while a partitioned entry's engines are still to come, or if it gets none.

    `obstacle` is set if the candidate must be accepted, or tried, before it is published.
    """
    action = (
        _for_pin(observed.pin, observed) if observed.pin else _for_desired(desired, observed, now)
    )
    # A rollback is urgent, and its pieces can run on ONNX Runtime meanwhile.
    if pieces and isinstance(action, Publish | NoOp) and not observed.pin:
        return pieces
    if isinstance(action, Step) and (failure := observed.failures.get(action.id)):
        action = _after_failure(action, failure, desired, now)
    awaits_proof = isinstance(desired, BuildSpec) and desired.awaits_proof
    if awaits_proof and isinstance(action, Publish | Fail | NoOp) and not observed.pin:
        return Wait("checking that the graph runs at its shapes")
    # A file may still be growing until it has settled: build from it, but say and show nothing.
    if isinstance(action, Publish | Fail) and not observed.pin and now < observed.settles_at:
        return Wait(SETTLING, until=observed.settles_at)
    if not obstacle or not isinstance(action, Publish) or observed.pin:
        return action
    if isinstance(obstacle, Held):
        return hold(obstacle, observed.slot)
    failure = observed.failures.get(obstacle.id)
    return _after_failure(obstacle, failure, desired, now) if failure else obstacle


def hold(held: Held, slot: Slot) -> Hold:
    reason = f"held, since {held.reason}. Run `trtd accept {slot.model}` to publish it"
    return Hold(reason, stuck=True, held=held)


def _for_pin(pin: Entry | Damaged, observed: Observation) -> Action:
    if isinstance(pin, Damaged):
        return Fail(f"its pinned entry cannot be used: {pin.reason}. {_UNPIN}")
    if fault := observed.pin_fault:
        return Fail(f"its pinned entry fails on this host: {fault.rstrip('.')}. {_UNPIN}")
    if observed.load_test_due:
        return LoadTest(f"load {pin.id}", pin, is_pin=True)
    return NoOp() if observed.published == pin else _publish(pin, observed)


def _for_desired(desired: DesiredState, observed: Observation, now: float) -> Action:
    match desired:
        case BuildSpec():
            return _for_spec(desired, observed)
        case Unbuildable():
            return Fail(desired.message)
        case Incomplete() if now < observed.settles_at:
            return Wait(desired.reason, until=observed.settles_at)
        case Incomplete() | HostNotReady() | Removed() | Outgoing():
            return Wait(desired.reason, stuck=True)
        case Unread() | ChoosingShapes():
            return Wait(desired.reason, stuck=desired.stuck)
        case BeingWritten() | Idle():
            return Wait(desired.reason)
        case Held():
            return hold(desired, observed.slot)


def _for_spec(spec: BuildSpec, observed: Observation) -> Action:
    if spec.incompatibility:
        return Wait(spec.gpu_problem or spec.incompatibility, stuck=True)
    step = _next_step(spec, observed)
    if not isinstance(step, Step):
        return step
    # A partitioned entry whose pieces were cancelled must not replace one that has its engines.
    if observed.cancelled and (isinstance(step, Build | Check) or spec.recipe.partition):
        label = observed.slot.owner if observed.slot.is_piece else observed.slot.label
        return Fail(f"cancelled. Run `trtd rebuild {label}` to build it.")
    # On a GPU that has never been read, no stored engine has been run.
    is_serving = isinstance(step, LoadTest) and step.is_published
    needs_gpu = not (is_serving or isinstance(step, Publish)) or not spec.target.gpu
    if problem := spec.target.library_problem or (needs_gpu and spec.gpu_problem):
        return NoOp() if is_serving else Wait(problem, stuck=True)
    if isinstance(step, Build) and observed.window:
        return Wait(f"held until the build window, {observed.window}")
    return step


def _next_step(spec: BuildSpec, observed: Observation) -> Action:
    entry = observed.candidate
    if not entry:
        return Build(spec.key)
    if observed.load_test_due:
        return LoadTest(f"load {entry.id}", entry, is_published=entry == observed.published)
    if spec.gate and not observed.verdict:
        return Check(f"check {entry.id} {spec.gate.id}", entry)
    if (verdict := observed.verdict) and verdict.error:
        # A stricter gate is reported, but takes no answers away that consumers already get.
        is_owed = observed.has_served and not verdict.fails_here and observed.published != entry
        return _publish(entry, observed) if is_owed else Fail(f"{spec.label}: {verdict.error}")
    return NoOp() if observed.published == entry else _publish(entry, observed)


def _publish(entry: Entry, observed: Observation) -> Publish:
    return Publish(f"publish {observed.slot} {entry.id}", entry)


def _after_failure(step: Step, failure: Failure, desired: DesiredState, now: float) -> Action:
    if failure.retry_at is None:
        if isinstance(desired, BuildSpec):
            return Fail(desired.failure(failure.message), step.id)
        return Fail(failure.message, step.id)
    if now < failure.retry_at:
        delay = format_duration(max(1, round(failure.retry_at - now)))
        reason = f"{failure.message.rstrip('.')}; trying again in {delay}"
        return Wait(reason, failure.retry_at, failure.stuck)
    return step
