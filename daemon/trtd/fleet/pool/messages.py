"""What a host asks of a builder and hears back, and the task queue on which they meet."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Literal, get_args

import msgspec
from msgspec import Raw, Struct

from trtd.backends import backend_named
from trtd.backends.readings import Target
from trtd.base.precisions import PRECISIONS
from trtd.config.build import HardwareCompatibility
from trtd.fleet.errors import Unusable
from trtd.fleet.validation import NO_DRIVER
from trtd.recipes.recipe import Recipe
from trtd.recipes.settings import Settings
from trtd.runtime.protocol import Cure
from trtd.store.manifest import StoredFile

WORKFLOW = "trtd-build-1"
ACTIVITY = "build"
VERSION = 2  # Raise it when a message changes.
OTHER_VERSION = "its trtd is another version than the host's. Give hosts and builders the same one"

# What may stand in for a build: an entry in the remote or the builder's store, or in the latter.
Reuse = Literal["any", "own", "none"]


class Proof(Struct, frozen=True):
    """What the host's `verify` says of a repair's proof."""

    data: str | None = None  # The digest of its samples.
    min_cosine: float | None = None


class _Envelope(Struct):
    version: int
    request: Raw


class PoolBuildRequest(Struct, frozen=True, kw_only=True):
    key: str  # Shows whether the builder's trtd has understood the whole recipe.
    recipe: Recipe
    label: str
    sizes: dict[str, int]  # Of each source, by digest.
    driver: str | None  # Set if only an engine built with this driver will do.
    reuse: Reuse
    retune: bool
    proof: Proof = Proof()  # Empty unless samples may be sent.
    # The samples that are the index of a set. A list of their members could be too long to send.
    sets: tuple[str, ...] = ()

    @classmethod
    def decode(cls, text: str) -> "PoolBuildRequest":
        with contextlib.suppress(msgspec.DecodeError):
            sent = msgspec.json.decode(text, type=_Envelope)
            if sent.version == VERSION:
                return msgspec.json.decode(sent.request, type=cls)
        raise Unusable(OTHER_VERSION)

    def encode(self) -> str:
        return msgspec.json.encode(_Envelope(VERSION, Raw(msgspec.json.encode(self)))).decode()

    @property
    def samples(self) -> set[str]:
        """The digests of those that are sent with it."""
        return set(filter(None, (self.recipe.settings.calibration_data, self.proof.data)))

    @property
    def workflow_id(self) -> str:
        """Hosts share a failure too, so they must agree on the proof."""
        name = f"{self.key}@{self.driver}" if self.driver else self.key
        proof = hashlib.sha256(msgspec.json.encode(self.proof)).hexdigest()
        return name if self.proof == Proof() else f"{name}+{proof[:16]}"

    @property
    def samples_folder(self) -> str:
        """A digest, since a builder does not trust a request with a path."""
        return hashlib.sha256(self.workflow_id.encode()).hexdigest()

    @property
    def queue(self) -> str:
        recipe = self.recipe
        return _queue(recipe.backend, recipe.library, recipe.cuda, recipe.host, self.driver)

    def source(self, sha256: str) -> StoredFile:
        return StoredFile(self.sizes.get(sha256, 0), sha256)


class PoolBuildResult(Struct, frozen=True):
    """Without a rejection, the entry is in the remote."""

    rejection: str | None = None
    cure: Cure | None = None


class Heartbeat(Struct, frozen=True):
    builder: str
    phase: str
    fraction: float | None


def queues_of(target: Target) -> set[str]:
    """Those whose recipes this target can build."""
    if not (library := target.library) or target.problem:
        return set()
    backend = backend_named(library.backend)
    # A precision can tie an engine to this GPU, where others would build for any.
    choices = (
        Settings(hardware_compatibility=level, precision=precision)
        for level in get_args(HardwareCompatibility)
        for precision in PRECISIONS
    )
    hosts = (backend.host_facts(settings, library, target.gpu) for settings in choices)
    return {
        _queue(backend.name, library.version, library.cuda, host, driver)
        for host in hosts
        for driver in (None, target.driver or NO_DRIVER)
    }


def _queue(
    backend: str, library: str, cuda: int | None, host: Mapping[str, str | int], driver: str | None
) -> str:
    # A backend that can be told which GPUs to build for does so on any machine.
    can_be_told = "compute_capabilities" in backend_named(backend).honours
    builds_anywhere = can_be_told and "capability" not in host
    words = ["trtd", backend, library]
    if cuda:
        words.append(f"cuda{cuda}")
    words.append("any" if builds_anywhere else _host_kind(host))
    if driver:
        words.append(f"driver-{driver}")
    return "/".join(words)


def _host_kind(host: Mapping[str, str | int]) -> str:
    """A word for people to read, and a digest that tells any two kinds apart."""
    word = re.sub(r"\W+", "-", str(host.get("gpu") or host.get("cpu") or host.get("capability")))
    digest = hashlib.sha256(json.dumps(host, sort_keys=True).encode()).hexdigest()
    return f"{word}-{digest[:8]}"
