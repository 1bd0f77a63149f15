"""Every command and flag, with the text of its `--help`."""

from collections import Counter
from collections.abc import Iterator

import click

from trtd.cli.group import GROUPS, trtd

CONTEXT = click.Context(trtd)
FEWEST_SHARING = 3  # A flag that this many commands have is explained once.


def lines() -> Iterator[str]:
    commands = dict(_commands_in(trtd))
    uses = Counter(flag for command in commands.values() for flag in _flags_of(command))
    shared = [flag for flag, count in uses.items() if count >= FEWEST_SHARING]
    everywhere = next(flag for flag in shared if flag[0].startswith("--config"))
    yield from ("", "Several commands share these flags:", "")
    for flag in shared:
        lacking = [name for name, each in commands.items() if everywhere not in _flags_of(each)]
        but = f" All take it but {_listed(lacking)}." if flag == everywhere else ""
        yield _entry(flag) + but
    headings = {next(iter(names)): heading for heading, names in GROUPS.items()}
    for name, command in commands.items():
        if name in headings:
            yield from ("", f"### {headings[name]}")
        flags = _flags_of(command)
        words = [name, *(each.metavar or each.name.upper() for each in _arguments_of(command))]
        words += [
            f"[{flag[0].split()[0]}]" for flag in flags if flag in shared and flag != everywhere
        ]
        summary = " ".join(command.help.partition("\n\n")[0].split())
        yield from ("", f"**`{' '.join(words)}`**: {summary}")
        if own := [_entry(flag) for flag in flags if flag not in shared]:
            yield from ("", *own)


def _commands_in(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for name in group.list_commands(CONTEXT):
        command = group.get_command(CONTEXT, name)
        if isinstance(command, click.Group):
            yield from _commands_in(command, f"{name} ")
        else:
            yield prefix + name, command


def _arguments_of(command: click.Command) -> list[click.Argument]:
    return [each for each in command.params if isinstance(each, click.Argument)]


def _flags_of(command: click.Command) -> list[tuple[str, str]]:
    """Each as `--help` writes it, and its help."""
    options = (each for each in command.params if isinstance(each, click.Option))
    return [record for each in options if (record := each.get_help_record(CONTEXT))]


def _entry(flag: tuple[str, str]) -> str:
    usage, text = flag
    return f"- `{usage}`: {' '.join(text.split())}" if text else f"- `{usage}`"


def _listed(names: list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)
