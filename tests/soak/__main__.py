"""Runs the soak in a mount namespace of its own, and prints what it measured."""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.soak import actions
from tests.soak.versions import Reader
from tests.soak.world import SERVED, World

ROUND = 25  # Actions between two checks that every slot recovers.
# Restarts end after this share of the run, so that one process lives long enough to leak.
RESTARTS_UNTIL = 0.4
MOST_GROWTH, MOST_NEW_FILES = 8 << 20, 2


@click.command()
@click.option("--seconds", default=600.0, show_default=True, help="How long to keep acting.")
@click.option("--seed", default=0, show_default=True)
@click.option("--inside", type=Path, hidden=True, help="The site's folder, once in the namespace.")
def main(seconds, seed, inside):
    """Mix versions, commands, upgrades, signals, full disks and clock jumps. Check each engine."""
    if not inside:
        with tempfile.TemporaryDirectory(prefix="trtd-soak-") as folder:
            again = [sys.executable, "-m", __package__, *sys.argv[1:], "--inside", folder]
            sys.exit(subprocess.run(["unshare", "-Urm", *again]).returncode)
    world = World(inside)
    try:
        soak(world, seconds, random.Random(seed))
    except BaseException:
        click.echo(f"Seed {seed} failed. The daemon's log ends:\n{world.site.describe()}", err=True)
        raise
    finally:
        world.free_disks()
        world.site.close()


def soak(world, seconds, dice):
    world.settle()
    readers = [Reader(world, names) for names in (SERVED, SERVED[::-1])]
    for reader in readers:
        reader.start()
    began, done, levels = time.monotonic(), Counter(), [world.measure()]
    while (elapsed := time.monotonic() - began) < seconds:
        (action,) = dice.choices(list(actions.WEIGHTS), actions.WEIGHTS.values())
        # Its own dice, so that an action which is left out changes none of the later ones.
        own = random.Random(dice.random())
        if action is actions.restart and elapsed > seconds * RESTARTS_UNTIL:
            continue
        click.echo(f"{elapsed:6.1f}s {action.__name__}", err=True)
        action(world, own)
        time.sleep(own.uniform(0, 0.4))
        world.check()
        assert not any(reader.faults for reader in readers), [r.faults[:3] for r in readers]
        done[action] += 1
        if done.total() % ROUND == 0:
            world.settle()
            levels.append(world.measure())
    world.settle()
    levels.append(world.measure())
    for reader in readers:
        reader.stop()
        assert not reader.faults, reader.faults[:3]

    # Counted as text, since a full disk cuts lines short.
    events = (world.site.log().count(f'"event": "{name}"') for name in ("published", "evicted"))
    click.echo(
        "{} actions, {} commands, {} restarts, {} publishes, {} evictions".format(
            done.total(), world.commands, done[actions.restart], *events
        )
    )
    click.echo(f"{sum(reader.reads for reader in readers)} reads, and no wrong engine")
    states = ", ".join(f"{count} {state}" for state, count in world.survivals.most_common())
    changes = done[actions.change_library]
    click.echo(f"{changes} library changes, and a loadable engine in each slot checked: {states}")
    check_levels([level[1:] for level in levels if level[0] == levels[-1][0]])


def check_levels(levels):
    """Of the last daemon. Its first rounds start its threads and fill its caches."""
    click.echo(f"memory, MiB: {' '.join(f'{size / 2**20:.1f}' for size, _ in levels)}")
    click.echo(f"open files: {' '.join(str(files) for _, files in levels)}")
    (size_before, files_before), (size, files) = levels[(len(levels) - 1) // 2], levels[-1]
    assert size - size_before <= MOST_GROWTH, "the daemon's memory grew"
    assert files - files_before <= MOST_NEW_FILES, "the daemon's open files grew"


main()
