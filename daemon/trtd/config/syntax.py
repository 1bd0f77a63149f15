"""From a file's bytes to TOML tables, with errors that name the place but never a value."""

import json
import re
import tomllib
from typing import Any

from trtd.base.errors import ConfigError
from trtd.base.text import NotText, decode_text

# tomllib's memory grows with the square of a key's parts, and by up to 1 KB for each table.
MOST_PARTS = 32
MOST_KEYS = 50_000
# An unclosed string matches too, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r"""\"{3}(?:[^"\\]|\\.|"(?!""))*+"{0,5}|'{3}(?:[^']|'(?!''))*+'{0,5}"""
    r"""|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MOST_PARTS}}}")
# Narrow, since a line that is not TOML may be a pasted secret that ends in "=".
_SETTING = re.compile(r"\s*([a-z][a-z0-9_.]{0,39})\s*=\s*[^\s=]")
_KEY_PART = re.compile(r"[.=]|^[ \t]*+\[", re.MULTILINE)


def parse_toml(content: bytes, label: str) -> dict[str, Any]:
    return _parse(_text(content, label), label)


def parse_keys(content: bytes, label: str, keys: tuple[str, ...]) -> dict[str, Any]:
    """Reads only the lines that set `keys`, past any fault in the rest."""
    setting = re.compile(rf"""\s*["']?({"|".join(keys)})["']?\s*=""")
    lines = _text(content, label, errors="replace").split("\n")
    return _parse("\n".join(line if setting.match(line) else "" for line in lines), label)


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)


def _text(content: bytes, label: str, errors: str = "strict") -> str:
    try:
        return decode_text(content, errors)
    except NotText as error:
        raise ConfigError(f"{label}: {error}. Save it as UTF-8.") from None


def _parse(text: str, label: str) -> dict[str, Any]:
    _check_size(text, label)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{label}: its values are nested too deeply. Flatten them.") from None
    except ValueError as error:
        raise ConfigError(f"{label}: not valid TOML: {error}.{_hint(text, error)}") from None


def _check_size(text: str, label: str) -> None:
    bare = _STRING_OR_COMMENT.sub(lambda match: "_" + "\n" * match[0].count("\n"), text)
    if long := _LONG_KEY.search(bare):
        line = bare.count("\n", 0, long.start()) + 1
        raise ConfigError(
            f"{label}: the key at line {line} has more than {MOST_PARTS} dotted parts. "
            "Shorten it, or put a name that has dots in double quotes."
        )
    if len(_KEY_PART.findall(bare)) > MOST_KEYS:
        raise ConfigError(
            f"{label}: it has more than {MOST_KEYS} keys, counting each dotted part. Remove some."
        )


def _hint(text: str, error: ValueError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    setting = _SETTING.match(line)
    what = f'the line that sets "{setting[1]}"' if setting else "that line"
    if odd := re.search(r"[^\t -~]", line.partition("#")[0]):
        return f" Retype {what}, which has the character U+{ord(odd[0]):04X}."
    if re.search("overwrite|twice|Duplicate", str(error)):
        return f" It is set earlier too. Remove that, or {what}."
    if "=" in line:
        return f" Put text, sizes and shapes in double quotes, and mend {what}."
    return f" Mend {what}."
