"""The row whose profile covers some shapes, for `path --shape`."""

import time

from msgspec import structs

from trtd.base.names import composed, is_model_file
from trtd.client._lookup import find
from trtd.client._site import Site
from trtd.config.schema import Config
from trtd.control.messages import Selection
from trtd.status.folder import EnginesFolder
from trtd.status.reader import fetch
from trtd.status.report import Row
from trtd.status.selection import only

POLL = 0.1
PUBLISH_POLLS = 20


def covering(
    config: Config | EnginesFolder,
    rows: list[Row],
    selector: str,
    shapes: dict[str, tuple[int, ...]],
    wait: float | None,
) -> Row:
    """The client makes the choice, so that the two cannot differ."""
    one_each = {(row.target, row.model): structs.replace(row, profile=None) for row in rows}
    target, model, _ = only(list(one_each.values()), selector).slot
    named, _, last = composed(selector).rpartition("@")
    profile = last if named == composed(model) or is_model_file(named) else None
    state_dir = config.state_dir if isinstance(config, Config) else None
    engine = find(Site(config.engines_dir, state_dir), model, profile, shapes, target, wait)
    selection = Selection((f"{model}@{engine.profile}",), target)
    # A link appears a moment before the daemon's row says so.
    for _ in range(PUBLISH_POLLS):
        row = fetch(config, selection, recheck=True).engines[0]
        if row.path:
            break
        time.sleep(POLL)
    return row
