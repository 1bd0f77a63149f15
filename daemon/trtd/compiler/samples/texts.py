"""A .txt file with one text, or two with a tab between them, on each line."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from trtd.base.sample_index import MOST_SAMPLES, TextPreparation
from trtd.base.text import NotText, decode_text, load_json
from trtd.compiler.graph.inputs import Input
from trtd.compiler.samples.source import Case, Fitting, Shapes
from trtd.compiler.samples.text_inputs import TextInputs, Tokens
from trtd.runtime.failures import Refused

_MOST_TOKENS = 512  # where nothing states the model's limit
_MOST_SPECIAL_TOKENS = 3
_MOST_VALUES = 3_000_000  # in tokenizer.json: room for 400,000 tokens and 800,000 merges
_TABS = re.compile(r"\t\s*")

_Line = str | tuple[str, ...]


@dataclass(frozen=True)
class Texts:
    lines: dict[str, _Line]  # by what errors call each
    saved: dict[str, Any]  # tokenizer.json
    inputs: TextInputs
    most_tokens: int
    pad_id: int

    @classmethod
    def open(
        cls,
        path: Path,
        title: str,
        tokenizer_file: Path,
        preparation: TextPreparation,
        inputs: Sequence[Input],
    ) -> "Texts":
        roles, lines = TextInputs.of(inputs, title), _paired(read_lines(path, title))
        with _loading():
            saved = load_json(tokenizer_file.read_bytes(), _MOST_VALUES)
            most = (saved.get("truncation") or {}).get("max_length", _MOST_TOKENS)
            pad_id = (saved.get("padding") or {}).get("pad_id", preparation["pad_id"] or 0)
        return cls(lines, saved, roles, preparation["most_tokens"] or most, max(pad_id, 0))

    def __len__(self) -> int:
        return len(self.lines)

    def shapes(self) -> Iterator[Shapes]:
        name = self.inputs.ids.name
        return ({name: case[name].shape} for case in self.cases(Fitting({}, {})))

    def cases(self, fitting: Fitting) -> Iterator[Case]:
        titles, step = list(self.lines), self.inputs.batch_size(fitting)
        least, most = self.inputs.lengths(fitting, self.most_tokens)
        tokenizer = self._tokenizer(most)
        for start in range(0, len(titles), step):
            rows = [self._tokens(tokenizer, title, most) for title in titles[start : start + step]]
            batch = [rows[index % len(rows)] for index in range(step)]
            yield self.inputs.case(batch, least, self.pad_id, fitting)

    def _tokenizer(self, most: int) -> Any:
        """Set up through its JSON, which versions 0 and 1 of the library read alike."""
        # It keeps the special tokens, and refuses a length with no room for them.
        cut = {"max_length": most, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
        settings = {"padding": None, "truncation": cut if most > _MOST_SPECIAL_TOKENS else None}
        with _loading():
            tokenizer = Tokenizer.from_str(json.dumps(self.saved | settings))
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def _tokens(self, tokenizer: Any, title: str, most: int) -> Tokens:
        try:
            # Versions 0 and 1 of the library take a pair alike only in a batch.
            (encoding,) = tokenizer.encode_batch([self.lines[title]])
        except Exception as error:
            raise Refused(f"{title} cannot be tokenised: {error}. Remove that line.") from None
        if not encoding.ids:
            raise Refused(f"{title} gives no tokens. Remove that line.")
        return Tokens(encoding.ids[:most], encoding.type_ids[:most])


def read_lines(path: Path, title: str) -> dict[str, str]:
    try:
        text = decode_text(path.read_bytes())
    except NotText as error:
        raise Refused(
            f"line {error.line} of {title} is not UTF-8. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise Refused(f"{title} is not text. Save one text on each line, as UTF-8.")
    lines = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line:
            lines[f"line {number} of {title}"] = line
        if len(lines) > MOST_SAMPLES:
            raise Refused(f"{title} has over {MOST_SAMPLES} texts. Keep a few hundred of them.")
    if not lines:
        raise Refused(f"{title} has no samples. Write one text on each line.")
    return lines


def _paired(lines: dict[str, str]) -> dict[str, _Line]:
    """Where few lines have tabs, several in one line are part of its text."""
    is_table = 2 * sum("\t" in line for line in lines.values()) > len(lines)
    found: dict[str, _Line] = {}
    for title, line in lines.items():
        texts = tuple(map(str.rstrip, _TABS.split(line)))
        if is_table and len(texts) > 2:
            raise Refused(
                f"{title} has {len(texts)} columns, and a line may hold one text or a pair. "
                "Remove the other columns, or the tabs within a text."
            )
        found[title] = tuple(map(_unquoted, texts)) if len(texts) == 2 else line
    return found


def _unquoted(cell: str) -> str:
    """As a spreadsheet saves it."""
    inner = cell[1:-1]
    is_quoted = inner and cell == f'"{inner}"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if is_quoted else cell


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The library raises no narrower type.
        raise Refused(f'"tokenizer.json" cannot be loaded: {error}. Copy it again.') from None
