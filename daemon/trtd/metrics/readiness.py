"""`/readyz`: whether consumers could load their engines now."""

from collections.abc import Mapping, Sequence, Set
from http import HTTPStatus

from trtd.base.errors import TrtdError
from trtd.base.text import escape_controls
from trtd.metrics.server import PageUnavailable
from trtd.models.discovery import not_fetched
from trtd.status.report import Report, Row
from trtd.status.selection import may_be_under, select
from trtd.store.layout import Slot

_MOST_NAMED = 20


def served_slots(report: Report, before: Set[Slot]) -> set[Slot]:
    """Those that have an engine, or had one while their model has been here."""
    models = {(row.target, row.model) for row in report.wanted}
    served = {row.slot for row in report.wanted if row.serving != "none"}
    # A model that can no longer be read has one slot, with no profile.
    served |= {slot._replace(profile="") for slot in served}
    return served | {slot for slot in before if slot[:2] in models}


def readiness(
    report: Report, query: Mapping[str, Sequence[str]], served: Set[Slot], was_ready: bool
) -> bytes:
    """A stale engine counts while it loads: taking its host out of service would cure nothing.

    Once a host `was_ready`, a new model does not count, since every host may get it at once.
    """
    models, targets = query.get("model", ()), query.get("target", ())
    if query.keys() - {"model", "target"} or "" in (*models, *targets) or len(targets) > 1:
        raise PageUnavailable(
            "Write /readyz, or /readyz?model=NAME with any number of models and one target=NAME.",
            HTTPStatus.BAD_REQUEST,
        )
    try:
        chosen = select([row.slot for row in report.wanted], models, next(iter(targets), None))
    except TrtdError as error:
        raise PageUnavailable(escape_controls(str(error))) from None
    rows = [row for row in report.wanted if row.slot in chosen]
    rows = [row for row in report.offered if row.slot in chosen] or rows
    if not models and any(map(_is_usable, rows)):
        awaited = set() if was_ready else {r.slot for r in rows if not _is_bad_model(r, report)}
        rows = [row for row in rows if row.slot in served or row.slot in awaited]
    lacks = [_lack(row) for row in rows if not _is_usable(row)]
    lacks += [not_fetched(name) for name in report.unfetched if may_be_under(models, name)]
    if not chosen:
        lacks += report.problems or ["There are no slots yet."]
    if lacks:
        more = [f"and {len(lacks) - _MOST_NAMED} more"] if len(lacks) > _MOST_NAMED else []
        raise PageUnavailable(escape_controls("\n".join([*lacks[:_MOST_NAMED], *more])))
    return b"ok\n"


def _is_usable(row: Row) -> bool:
    return bool(row.loadable) or row.detail.idle


def _is_bad_model(row: Row, report: Report) -> bool:
    """It is held, has failed, is about to once its files have settled, or lacks one of them."""
    if row.held or row.state == "failed" or row.detail.unbuildable:
        return True
    has_bad_host = any(target.problem for target in report.targets if target.name == row.target)
    return row.detail.stuck and not row.key and not has_bad_host


def _lack(row: Row) -> str:
    why = (row.error or row.reason or "").partition("\n")[0]
    return ": ".join(filter(None, (str(row.slot), row.state, why)))
