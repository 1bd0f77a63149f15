"""One poll of one source, in a process of its own: `python -m trtd.sources.child`."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import msgspec

from trtd.base import disk
from trtd.base.errors import describe
from trtd.config.sources import Source
from trtd.models.copies import Copy
from trtd.sources.messages import MARK, Finished, Message, Request, Working
from trtd.sources.origin import Changed, Origin, RateLimited, SourceError
from trtd.sources.revision import Update

TRIES = 3
REPORT_GAP = 0.25


def poll(request: Request, report: Callable[[Working], None]) -> Finished:
    source, copy = request.source, Copy(Path(request.folder))
    try:
        disk.make_folder(copy.folder)
        (copy.folder / MARK).touch()
        origin = _origin_of(source)
        for _ in range(TRIES - 1):
            with contextlib.suppress(Changed):
                return Update(source, origin, copy, report).run()
        return Update(source, origin, copy, report).run()
    except RateLimited as error:
        return Finished(str(error), retry_after=error.seconds)
    except SourceError as error:
        return Finished(str(error))
    except OSError as error:
        return Finished(describe(error))
    except Exception as error:  # Its text is left out, since it could quote a token.
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        return Finished(f"its download met {type(error).__name__} in {where}. Report this bug.")


def _origin_of(source: Source) -> Origin:
    if repository := source.repository:
        from trtd.sources.hub import Hub

        return Hub(*repository, source.endpoint, source.token_env)
    from trtd.sources.folder import BucketFolder

    return BucketFolder(source.url, source.endpoint)


def _exit_with_the_daemon() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.readline(), type=Request)
    threading.Thread(target=_exit_with_the_daemon, daemon=True).start()
    # What a library prints goes with standard error, which the daemon discards.
    channel = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    reported_at = 0.0

    def send(message: Message) -> None:
        channel.write(msgspec.json.encode(message) + b"\n")

    def report(working: Working) -> None:
        nonlocal reported_at
        if not working.fraction or time.monotonic() > reported_at + REPORT_GAP:
            reported_at = time.monotonic()
            send(working)

    send(poll(request, report))


if __name__ == "__main__":
    main()
