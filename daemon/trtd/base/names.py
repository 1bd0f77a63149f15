"""The names of models and profiles, and which a person means. Light: the client imports it."""

import hashlib
import os
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from trtd.base.errors import did_you_mean

LEARNED = "auto-"
# No model of the user's can have a hidden name, so these never collide.
PIECES = ".pieces"
_SUFFIX = ".onnx"


def piece_name(model: str, digests: Iterable[str]) -> str:
    """Named by its files' content, so that no session can pair it with another's engine."""
    return f"{PIECES}/{model}/{hashlib.sha256(' '.join(digests).encode()).hexdigest()[:16]}"


def composed(name: str) -> str:
    """For comparing names: macOS writes "é" as two code points, and a keyboard types one."""
    return unicodedata.normalize("NFC", name)


def spellings(name: str) -> list[str]:
    """The name as given, then in each Unicode normal form that differs."""
    return list(dict.fromkeys([name, composed(name), unicodedata.normalize("NFD", name)]))


def owner_of(name: str) -> str:
    """The model that a piece was cut from. Any other model is its own."""
    folder, _, rest = name.partition("/")
    return rest.rpartition("/")[0] if folder == PIECES else name


def is_model_file(text: str) -> bool:
    return text.lower().endswith(_SUFFIX)


def without_suffix(text: str) -> str:
    return text[: -len(_SUFFIX)] if is_model_file(text) else text


def absolute_forms(path: str) -> list[str]:
    """As typed, and with its folder's links resolved. The file may be a link to anywhere."""
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
    return [os.path.join(folder, name), os.path.join(os.path.realpath(folder), name)]


def models_with_file(typed: str, files: Mapping[str, Iterable[str]]) -> list[str]:
    """The models that `typed` could mean, given the absolute paths of each one's files."""
    bare = composed(without_suffix(typed))
    if named := [model for model in files if composed(model) == bare]:
        return named
    paths = [(model, composed(path)) for model, each in files.items() for path in each]
    whole, tail = set(map(composed, absolute_forms(typed))), composed(f"/{os.path.normpath(typed)}")
    exact = {model for model, path in paths if path in whole}
    return sorted(exact or {model for model, path in paths if path.endswith(tail)})


def suggest_model(typed: str, models: Collection[str]) -> str:
    """A sentence to append to a message. The case or the folder may be what is wrong."""
    bare = composed(without_suffix(typed))
    by_base = {composed(os.path.basename(model)).casefold(): model for model in sorted(models)}
    base = os.path.basename(bare).casefold()
    if base not in by_base and (hint := did_you_mean(bare, models)):
        return hint
    import difflib

    nearest = difflib.get_close_matches(base, by_base, n=1)
    return f' Did you mean "{by_base[nearest[0]]}"?' if nearest else ""
