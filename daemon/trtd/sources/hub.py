"""A model repository on Hugging Face. Every file is asked for by commit, so none can mix."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_url
from huggingface_hub.utils.tqdm import tqdm

from trtd.sources import hub_access
from trtd.sources.origin import RemoteFile, SourceError

ANSWER_TIMEOUT = 15.0
_HASHES = {40: hashlib.sha1, 64: hashlib.sha256}  # By the length of a digest.
# The more specific first.
_CAUSES: tuple[tuple[type[Exception], str], ...] = (
    (errors.GatedRepoError, "it is gated. Accept its terms on the hub, and {token}"),
    (errors.RevisionNotFoundError, "it has no such revision. Correct what follows @ in its url"),
    (errors.RepositoryNotFoundError, "it is missing or private. Correct its url, or {token}"),
    (errors.OfflineModeIsEnabled, "HF_HUB_OFFLINE is set. Remove that variable"),
    (errors.HFValidationError, "that is not a repository's name. Correct its url"),
)


class Hub:
    def __init__(
        self, repository: str, revision: str | None, endpoint: str | None, token_env: str | None
    ) -> None:
        endpoint = endpoint or constants.ENDPOINT
        token = hub_access.token_for(endpoint, token_env)
        hub_access.guard_requests(endpoint)
        self.has_credentials = bool(token)
        self._api = HfApi(endpoint, token=token or False, library_name="trtd")
        self._token_cure = hub_access.token_cure(endpoint, token_env)
        self._repository = repository
        self._wanted = revision
        self._commit = ""
        self._files: dict[str, RemoteFile | None] = {}

    def list(self) -> Collection[str]:
        with _errors(self._token_cure):
            info = self._api.model_info(
                self._repository, revision=self._wanted, files_metadata=True, timeout=ANSWER_TIMEOUT
            )
        if not info.sha or not re.fullmatch(r"[0-9a-f]{40,64}", info.sha):
            raise SourceError("the hub named no commit. Check its endpoint.")
        self._commit, self._files = info.sha, {}
        for file in info.siblings or ():
            version, size = file.lfs.sha256 if file.lfs else file.blob_id, file.size
            is_known = version and size is not None
            self._files[file.rfilename] = RemoteFile(str(version), size or 0) if is_known else None
        return self._files.keys()

    def describe(self, name: str) -> RemoteFile:
        if not (file := self._files[name]):  # A mirror may list names alone.
            url = hf_hub_url(
                self._repository, name, revision=self._commit, endpoint=self._api.endpoint
            )
            with _errors(self._token_cure):
                found = self._api.get_hf_file_metadata(url=url, timeout=ANSWER_TIMEOUT)
            if found.size is None:
                raise SourceError(f'the hub gave no size for "{name}". Check its endpoint.')
            file = self._files[name] = RemoteFile(found.etag or f"at {self._commit}", found.size)
        return file

    def download(self, name: str, path: Path, on_bytes: Callable[[int], None]) -> None:
        class Progress(tqdm):
            count = 0

            def update(self, n: Any = 1) -> None:
                self.count += int(n or 0)
                on_bytes(self.count)

        with _errors(self._token_cure):
            written = self._api.hf_hub_download(
                self._repository,
                name,
                revision=self._commit,
                local_dir=path.parent / "hub",
                tqdm_class=Progress,
            )
        Path(written).rename(path)
        if _is_damaged(path, self.describe(name).version):
            raise SourceError(f'"{name}" arrived damaged. Check any proxy or mirror.')

    def revision(self, files: Mapping[str, RemoteFile]) -> str:
        return self._commit


def _is_damaged(path: Path, version: str) -> bool:
    """An LFS file's version is the digest of its content, and any other's is Git's blob id.

    A mirror's ETag does not say which of them it is, and may be neither.
    """
    if len(version) not in _HASHES or not re.fullmatch(r"[0-9a-f]+", version):
        return False
    for header in (b"", b"blob %d\0" % path.stat().st_size):
        with path.open("rb") as file:
            start = partial(_HASHES[len(version)], header)
            if hashlib.file_digest(file, start).hexdigest() == version:
                return False
    return True


@contextlib.contextmanager
def _errors(token_cure: str) -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise  # This host's disk is at fault.
        raise SourceError(f"{_cause(error, token_cure)}.") from None


def _cause(error: BaseException, token_cure: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if known := next((cause for kind, cause in _CAUSES if isinstance(error, kind)), None):
        return known.format(token=token_cure)
    if isinstance(error, OSError) and error.errno:
        return f"{error.strerror}. Check the network, and the room in state_dir"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        return f"the hub refuses with status {status}. Correct its url, or {token_cure}"
    if status:
        return f"the hub answers with status {status}. Check its url and the hub"
    return f"the hub gave no usable answer ({type(error).__name__}). Check the network"
