"""`selftest`: builds, loads and runs a sample model on each target."""

import asyncio
import sys

import click
from msgspec import structs

from trtd.app.selftest.report import Report, Step
from trtd.app.selftest.run import self_test
from trtd.base import logs
from trtd.base.processes import end_on_sigterm
from trtd.base.text import escape_controls
from trtd.cli.json_output import json_option, print_json
from trtd.cli.options import config_option, target_option
from trtd.status.location import located, without_models

_COLOURS = {"passed": "green", "skipped": "yellow", "failed": "red"}
_ENDINGS = {
    "passed": "",
    "incomplete": " What was skipped has not been checked.",
    "failed": " For a bug report, attach the output of `trtd selftest --json`.",
}


@click.command()
@json_option
@click.option("--strict", is_flag=True, help="Exit 1 if a step could not be checked, too.")
@target_option
@config_option
def selftest(as_json: bool, strict: bool, target: str | None, config_file: str | None) -> None:
    """Build, load and run a sample model on each target. Exits 1 if a step fails.

    It works in a temporary store, and downloads nothing. Attach its JSON to a bug report.

    \b
    Example:
      sudo -u trtd trtd selftest --json > report.json
    """
    config = without_models(located(config_file))
    config = config.with_one_target(target) if target else config
    logs.configure()
    end_on_sigterm()
    width = max(map(len, config.targets))
    report = asyncio.run(self_test(config, lambda step: _print(step, width, err=as_json)))
    click.echo(_summary(report), err=as_json)
    if as_json:
        print_json(structs.asdict(report))
    sys.exit(1 if report.result == "failed" or (strict and report.result != "passed") else 0)


def _print(step: Step, width: int, err: bool) -> None:
    outcome = click.style(f"{step.outcome:7}", fg=_COLOURS[step.outcome])
    line = f"{step.target:{width}}  {step.name:16}  {' '.join(step.detail.split())}"
    click.echo(f"{outcome}  {escape_controls(line)}", err=err)


def _summary(report: Report) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report.counts.items())
    return f"{report.result.capitalize()}: {counts}.{_ENDINGS[report.result]}"
