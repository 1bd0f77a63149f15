"""The manual agrees with the product. `tests/manual` runs the commands of its guides."""

import re

import click
import pytest

from tests.harness.manual import ROOT
from trtd.cli.group import trtd

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = [ROOT / "README.md", ROOT / "docs/first-steps.md", *sorted(ROOT.glob("docs/guides/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            headings = [re.sub(r"\]\(.*\)", "", text) for text in headings]
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / file for file in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {index}


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_names_only_commands_and_flags_that_exist(page):
    text, context = page.read_text(), click.Context(trtd)
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
    uses = re.findall(r"`trtd ([a-z-]+)([^`]*)`", text)
    uses += re.findall(r"(?m)^(?:> )?(?:sudo )?trtd ([a-z-]+)(.*)", blocks)
    assert uses
    for name, arguments in uses:
        command = trtd.get_command(context, name)
        assert command, name
        flags = {flag for option in command.params for flag in option.opts}
        assert set(re.findall(r"(?<!\S)--?[a-z][\w-]*", arguments)) <= flags, (name, arguments)


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_block_that_the_tests_do_not_run_says_so(page):
    text = page.read_text()
    assert not re.search(r"(?m)^ +```", text), "an indented block would not be run"
    for quote in re.findall(r"(?m)(?:^>.*\n)+", text):
        assert "```" not in quote or quote.startswith("> Not run by the tests"), quote
