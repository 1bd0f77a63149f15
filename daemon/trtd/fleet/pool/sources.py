"""Sends a model's files to the remote, where builders fetch them."""

from pathlib import Path

from trtd.builds.folders import job_folder
from trtd.builds.outcomes import Superseded, TryLater
from trtd.concurrency import in_thread
from trtd.fleet.remote import RemoteLink
from trtd.models import snapshots
from trtd.models.reading import SourceFile
from trtd.recipes.orders import Order
from trtd.store.manifest import StoredFile


def sources_of(order: Order) -> list[SourceFile]:
    model = order.model
    return [model.graph, *model.external.values(), *filter(None, [order.calibration])]


async def send_sources(link: RemoteLink, order: Order, jobs_dir: Path) -> None:
    """Each goes from a private copy, so that what is sent is what its name says."""
    try:
        async with link.cache() as cache, job_folder(jobs_dir) as folder:
            for source in sources_of(order):
                file, copy = StoredFile(source.stamp.size, source.sha256), folder / "source"
                if not await cache.has_source(file):
                    await in_thread(snapshots.copy_file, source, order.model.bounds, copy)
                    await cache.upload_source(file, copy)
    except snapshots.SourceChanged as changed:
        raise Superseded(f"{changed} changed") from None
    except OSError as error:
        raise TryLater(f"cannot copy the model: {error.strerror}") from None
