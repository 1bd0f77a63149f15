"""How much memory it takes to move a large entry: to the remote and back, and by archive.

Run from the checkout, after .ci/install-fleet-servers:

    .venv/bin/python -m benchmarks.transfer [MEGABYTES]
"""

import asyncio
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.fleet.servers import Seaweed, with_dummy_credentials
from trtd.config.fleet import Remote
from trtd.fleet.archive import open_archive, write_archive
from trtd.fleet.cache import SharedCache
from trtd.recipes.recipe import Recipe
from trtd.store.entries import Entries, Entry
from trtd.store.layout import Layout
from trtd.store.manifest import Manifest

MB = 10**6
METHOD = """\
Method: an entry of random bytes goes through the code that the daemon and the commands use, with
SeaweedFS on loopback as the remote. Each move runs in a fresh process. "Added" is that process's
peak resident memory (VmHWM) less what it had just before the move, with obstore already loaded.
Download and import include checking the digest and committing to a store."""


def new_store(root: Path) -> Entries:
    layout = Layout(root / "engines", root / "state")
    layout.prepare()
    return Entries(layout)


def make_entry(root: Path, megabytes: int) -> Entry:
    (made := root / "made").mkdir()
    with (made / "model.engine").open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(MB))
    recipe = Recipe(format=1, model="0" * 64, backend="tensorrt-rtx", library="1")
    draft = Manifest(
        key=recipe.key,
        recipe=recipe,
        kind="plan",
        main="model.engine",
        built_at="",
        build_seconds=0,
    )
    return new_store(root).commit(made, draft)


async def move(how: str, cache: SharedCache, entry: Entry, archive: Path, folder: Path) -> None:
    key = entry.manifest.key
    (files := folder / "files").mkdir()
    match how:
        case "upload":
            await cache.upload(entry)
        case "export":
            write_archive(archive, [entry])
        case "download":
            manifest = await cache.manifest(key)
            assert manifest
            await cache.download(manifest, files, lambda fraction: None)
            assert new_store(folder).commit(files, manifest).manifest == entry.manifest
        case "import":
            with open_archive(archive) as opened:
                opened.unpack(manifest := opened.manifest(key), files)
            assert new_store(folder).commit(files, manifest).manifest == entry.manifest


def memory(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / MB


def measure(how: str, remote: Remote, entry: Entry, root: Path) -> str:
    cache = SharedCache(remote)
    with tempfile.TemporaryDirectory(dir=root) as folder:
        before, began = memory("VmRSS"), time.monotonic()
        asyncio.run(move(how, cache, entry, root / "entry.tar", Path(folder)))
        seconds = time.monotonic() - began
    return f"{how:10}{memory('VmHWM') - before:5.0f} MB added to {before:.0f} MB{seconds:7.1f} s"


def main(megabytes: int = 1024) -> None:
    environment = with_dummy_credentials(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    print(f"{METHOD}\n\n{megabytes} MB entry, {len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary, "seaweed")).mkdir()
        server, root = Seaweed(folder), Path(temporary)
        try:
            remote = Remote("s3://engines/benchmark", server.ready().endpoint, allow_unsigned=True)
            entry = make_entry(root, megabytes)
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
                for how in ("upload", "download", "export", "import"):
                    print(fresh.submit(measure, how, remote, entry, root).result(), flush=True)
        finally:
            server.stop()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
