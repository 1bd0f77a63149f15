"""Measures trtd's speed beside its baselines, and prints the table in docs/figures.md."""

import contextlib
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from benchmarks.speed import building, crowds, features, large, one_shot, reuse, scale, strain, zoo
from benchmarks.speed.figures import HEADING, Figure
from tests.harness.site import Site

Group = Callable[[int], Iterator[Figure]]


def _in_a_new_site(group: Callable[[Site, int], Iterator[Figure]]) -> Group:
    def run(rounds: int) -> Iterator[Figure]:
        # Not under /tmp, which may be in memory, where fsync costs nothing.
        crowds.CACHE.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=crowds.CACHE.parent) as root,
            contextlib.closing(Site(Path(root).resolve())) as site,
        ):
            yield from group(site, rounds)

    return run


GROUPS: dict[str, Group] = {
    "resnet": _in_a_new_site(one_shot.resnet),
    "yolo": _in_a_new_site(one_shot.yolo),
    "minilm": _in_a_new_site(one_shot.minilm),
    "fp16": _in_a_new_site(one_shot.halves),
    "cold": _in_a_new_site(one_shot.cold),
    "profiles": _in_a_new_site(one_shot.profiles),
    "tiny": _in_a_new_site(one_shot.tiny),
    "int8": _in_a_new_site(one_shot.quantised),
    "reuse": _in_a_new_site(reuse.mixed_jobs),
    "detr": _in_a_new_site(one_shot.detr),
    "zoo": _in_a_new_site(zoo.exports),
    "features": _in_a_new_site(features.commands),
    "steps": _in_a_new_site(features.steps),
    "deliveries": _in_a_new_site(features.deliveries),
    "session": _in_a_new_site(features.session),
    "nodes": _in_a_new_site(large.nodes),
    "bytes": _in_a_new_site(large.weights),
    "convert": _in_a_new_site(large.conversion_memory),
    "return": _in_a_new_site(building.earlier_content),
    "child": _in_a_new_site(building.child_memory),
    "commands": scale.commands,
    "drop": scale.one_drop,
    "growth": scale.growth,
    "idle": scale.idle,
    "huge": _in_a_new_site(strain.huge_model),
}
# These take half as many rounds.
LONG = ("tiny", "detr", "zoo", "features", "steps", "nodes", "bytes", "convert")


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
@click.option("--rounds", default=7, show_default=True, type=click.IntRange(1), help="Pairs.")
def main(groups: tuple[str, ...], rounds: int) -> None:
    """Run some groups of benchmarks, or all. Exits 1 if a goal is missed."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed trtd has its bytecode.
    cores = len(os.sched_getaffinity(0))
    click.echo(f"Python {platform.python_version()}, {platform.machine()}, {cores} cores\n")
    click.echo(HEADING)
    missed = False
    for name in groups or GROUPS:
        for figure in GROUPS[name]((rounds // 2 or 1) if name in LONG else rounds):
            click.echo(figure.row())
            missed |= not figure.is_met
    sys.exit(missed)


if __name__ == "__main__":
    main()
