"""The manual's lists of commands and keys, made from their definitions. `make docs` writes them."""

from collections.abc import Iterator
from pathlib import Path

from tests.harness.manual import ROOT
from tests.manual.references import commands, keys

MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def pages() -> Iterator[tuple[Path, str]]:
    """Each page that ends in such a list, and the text that it should have."""
    for name, lines in (("commands.md", commands.lines), ("configuration.md", keys.lines)):
        page = ROOT / "docs" / name
        written, _ = page.read_text().split(MARK)
        yield page, written + MARK + "\n".join(lines()) + "\n"
