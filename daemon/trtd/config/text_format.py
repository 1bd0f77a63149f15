"""Protobuf's text format, without a schema: Triton's is in no package that trtd depends on."""

import re
from collections.abc import Iterator
from typing import TypeAlias

Value: TypeAlias = "str | Message"  # A scalar is kept as it was written.
Message: TypeAlias = dict[str, list[Value]]

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
_WORD = r"[\w.+-]+"
_TOKEN = re.compile(rf"#.*|{_STRING}|{_WORD}|\S", re.ASCII)
_ESCAPE = re.compile(rb"\\([0-3]?[0-7]{1,2}|x[0-9a-fA-F]{1,2}|.)")
_CLOSERS = {"{": "}", "<": ">"}
_DEEPEST = 32


def parse(text: str) -> Message:
    """Raises ValueError, with the line."""
    return _Parser(text).message("", 0)


def lines(message: Message) -> Iterator[str]:
    for name, values in message.items():
        if scalars := [value for value in values if isinstance(value, str)]:
            listed = ", ".join(scalars)
            yield f"{name}: [{listed}]" if scalars[1:] else f"{name}: {listed}"
        for inner in messages(message, name):
            yield from (f"{name} {{", *(f"  {line}" for line in lines(inner)), "}")


def messages(message: Message, name: str) -> list[Message]:
    return [value for value in message.get(name, ()) if isinstance(value, dict)]


def texts(message: Message, name: str) -> list[str]:
    """Its scalars, with any strings unquoted."""
    return [_unquoted(value) for value in message.get(name, ()) if isinstance(value, str)]


def text(message: Message, name: str) -> str:
    return next(reversed(texts(message, name)), "")


def numbers(message: Message, name: str) -> list[int]:
    try:
        return [int(each, 16 if "x" in each else 10) for each in texts(message, name)]
    except ValueError:
        raise ValueError(f"{name} must hold whole numbers") from None


def _unquoted(scalar: str) -> str:
    def unescaped(found: re.Match[bytes]) -> bytes:
        is_code = re.match(rb"[0-7abfnrtv]|x.", found[1])
        return found[0].decode("unicode_escape").encode("latin-1") if is_code else found[1]

    if scalar[0] not in "\"'":
        return scalar
    joined = "".join(piece[1:-1] for piece in re.findall(_STRING, scalar))
    return _ESCAPE.sub(unescaped, joined.encode()).decode(errors="replace")


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = (found for found in _TOKEN.finditer(text) if found[0][0] != "#")
        self._token, self._at = "", 0
        self._take()

    def message(self, closer: str, depth: int) -> Message:
        message: Message = {}
        while not self._skip(closer):
            if not self._token.isidentifier() or depth > _DEEPEST:
                raise self._error(f'a field or "{closer}"' if closer else "a field")
            values = message.setdefault(self._take(), [])
            has_colon = self._skip(":")
            if not self._skip("["):
                values.append(self._value(has_colon, depth))
            elif not self._skip("]"):
                values.append(self._value(has_colon, depth))
                while not self._skip("]"):
                    if not self._skip(","):
                        raise self._error('"," or "]"')
                    values.append(self._value(has_colon, depth))
            if self._token in (",", ";"):
                self._take()
        return message

    def _value(self, has_colon: bool, depth: int) -> Value:
        if self._token in _CLOSERS:
            return self.message(_CLOSERS[self._take()], depth + 1)
        if not has_colon:
            raise self._error('":" or "{"')
        if re.fullmatch(_WORD, self._token, re.ASCII):
            return self._take()
        pieces = []
        while re.fullmatch(_STRING, self._token):
            pieces.append(self._take())
        if not pieces:
            raise self._error("a value")
        return " ".join(pieces)

    def _take(self) -> str:
        taken, found = self._token, next(self._tokens, None)
        self._token, self._at = (found[0], found.start()) if found else ("", self._at)
        return taken

    def _skip(self, token: str) -> bool:
        if is_there := self._token == token:
            self._take()
        return is_there

    def _error(self, expected: str) -> ValueError:
        line = self._text.count("\n", 0, self._at) + 1
        return ValueError(f"line {line} is not valid pbtxt: it needs {expected}")
