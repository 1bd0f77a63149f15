"""Who may read a file, so that nothing made from a model is more open than the model."""

import contextlib
import functools
import grp
import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

_ACL = "system.posix_acl_access"
_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP = 2, 4, 8  # Tags of an ACL's entries.


class Audience(NamedTuple):
    """Besides the owner: everyone, one group, or nobody."""

    is_everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Audience") -> "Audience":
        if self.is_everyone or other.is_everyone:
            return other if self.is_everyone else self
        return self if self == other else PRIVATE

    def __str__(self) -> str:
        if self.group is None:
            return "everyone" if self.is_everyone else "trtd's user"
        with contextlib.suppress(KeyError):
            return f'trtd\'s user and the group "{grp.getgrgid(self.group).gr_name}"'
        return f"trtd's user and group {self.group}"


EVERYONE, PRIVATE = Audience(is_everyone=True), Audience()
HOW_TO_OPEN = (
    "To let others read it, give the model to a group that they and trtd's user are in, "
    "or let everyone read the model and enter its folders."
)


def not_allowed(subject: object) -> str:
    return f"This user may not read {subject}: an engine is as private as its model. {HOW_TO_OPEN}"


def is_refused(path: str | Path) -> bool:
    """Whether a folder keeps this user from a file, which may then be there or not."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def widest(audiences: Iterable[Audience]) -> Audience:
    """A file has one group, so of several groups one is chosen."""
    return max(audiences, key=lambda each: (each.is_everyone, each.group is not None, each.group))


def narrowest(audiences: Iterable[Audience]) -> Audience:
    result = EVERYONE
    for each in audiences:
        result &= each
    return result


def of(path: str | Path, found: os.stat_result | None = None) -> Audience:
    """Who may read this file, or enter this folder. The folders above it are not considered."""
    found = found or os.stat(path)
    right = os.X_OK if stat.S_ISDIR(found.st_mode) else os.R_OK
    rights, acl = [found.st_mode >> 3], b""
    with contextlib.suppress(OSError):  # Most files have none.
        acl = os.getxattr(path, _ACL)
    # With an ACL, the mode's group bits are only a limit. A named entry can also shut someone out.
    entries = struct.iter_unpack("<HHI", acl[4:])
    rights += [
        bits for tag, bits, _ in entries if tag in (_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP)
    ]
    if not all(bits & right for bits in rights):
        return PRIVATE
    if found.st_mode & right:
        return EVERYONE
    # Only root can give a file to a group that it is not in.
    is_ours = not os.geteuid() or found.st_gid in (os.getegid(), *os.getgroups())
    return Audience(group=found.st_gid) if is_ours else PRIVATE


def of_folder(folder: str) -> Audience:
    """One that cannot be examined is behind another, which then decides."""
    try:
        return of(folder)
    except OSError:
        return EVERYONE


def folders_to(path: str | Path) -> set[str]:
    """Itself and each folder above it, with links resolved."""
    return set(_down_to(os.path.realpath(path)))


def folders_above(files: Iterable[str | Path], place: Path) -> set[str]:
    """Those that guard the files, but would not guard a copy in the folder `place`."""
    above = (_down_to(os.path.dirname(os.path.realpath(file))) for file in files)
    return set[str]().union(*above) - folders_to(place)


@functools.lru_cache  # A thousand models are in a few folders, and pathlib is slow.
def _down_to(real_path: str) -> tuple[str, ...]:
    return (real_path, *map(str, Path(real_path).parents))


def for_copy(files: Iterable[str | Path], place: Path) -> Audience:
    """For what is made from these files, and put in the folder `place`."""
    files = list(files)
    try:
        return narrowest((*map(of, files), *map(of_folder, folders_above(files, place))))
    except OSError:
        return PRIVATE


def give(path: str | Path, audience: Audience) -> None:
    """At no step is it open to anyone who is in neither the old audience nor the new."""
    found = os.stat(path)
    if of(path, found) == audience and (audience != PRIVATE or not found.st_mode & 0o077):
        return
    mask = 0o777 if stat.S_ISDIR(found.st_mode) else 0o666
    if audience.is_everyone:
        os.chmod(path, 0o755 & mask)
        return
    if audience.group != found.st_gid:
        os.chmod(path, 0o700 & mask)
    if audience.group is not None:
        with contextlib.suppress(OSError):  # A folder's default ACL could name other readers.
            os.removexattr(path, _ACL)
        # A user namespace or a file server may refuse the group. It then stays private.
        with contextlib.suppress(OSError):
            os.chown(path, -1, audience.group)
        if os.stat(path).st_gid == audience.group:
            os.chmod(path, 0o750 & mask)


def limit(path: str | Path, audience: Audience) -> None:
    """Only ever closes it further. It may be missing."""
    with contextlib.suppress(FileNotFoundError):
        give(path, of(path) & audience)


def widen(path: str | Path, audience: Audience) -> None:
    give(path, widest((audience, of(path))))


def create(path: Path, audience: Audience, *, heeds_umask: bool = False) -> BinaryIO:
    """A new file, which nobody outside the audience can have opened first."""
    is_ordinary = audience.is_everyone and heeds_umask
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666 if is_ordinary else 0o600)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(fd, "r+b"))
        if not is_ordinary:
            give(path, audience)
        stack.pop_all()
    return file
