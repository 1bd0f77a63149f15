"""Several hosts' copies of one job's samples, in a remote that is a folder."""

import asyncio

import pytest

from tests.harness.site import sha256
from trtd.config.fleet import Remote
from trtd.fleet.cache import SharedCache
from trtd.fleet.errors import Unusable
from trtd.store.manifest import StoredFile


def test_a_builder_uses_any_copy_that_is_left_and_deleting_leaves_no_trace(tmp_path):
    (remote := tmp_path / "remote").mkdir()
    (photo := tmp_path / "photo").write_bytes(b"private")
    cache, file = SharedCache(Remote(f"file://{remote}")), StoredFile(7, sha256(b"private"))

    async def scenario():
        assert await cache.sample_copies("job") == []
        for copy in ("job/a", "job/b"):
            await cache.upload_sample(copy, file, photo)
        copies = await cache.sample_copies("job")
        await cache.delete_samples(copies[0])
        await cache.download_sample(copies, file, tmp_path / "fetched")
        await cache.delete_samples("job")
        await cache.delete_samples(copies[1])  # Its host comes after the builder.
        with pytest.raises(Unusable, match="no longer in the remote"):
            await cache.download_sample(copies, file, tmp_path / "late")

    asyncio.run(scenario())
    assert (tmp_path / "fetched").read_bytes() == b"private"
    assert list(remote.iterdir()) == []
