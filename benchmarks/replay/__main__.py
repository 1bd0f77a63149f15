"""Records what a checkout of trtd makes of many models, and compares two recordings."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.replay.recording import SETS, record

_ABSENT = "(absent)"


def differences(old: object, new: object, where: str) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{where}.{key}")
    elif old != new:
        yield f"{where}\n    - {json.dumps(old)}\n    + {json.dumps(new)}"


def compare(old: Path, new: Path) -> int:
    """A recording may be partial, so only the models that both have are compared."""
    compared = differing = 0
    for file in sorted(new.glob("*.json")):
        before, after = (json.loads((each / file.name).read_text()) for each in (old, new))
        both = [name for name in before if name in after]
        found = [list(differences(before[n], after[n], f"{file.stem}: {n}")) for n in both]
        for lines in filter(None, found):
            print(*lines, sep="\n")
        count, alone = sum(map(bool, found)), len(before.keys() ^ after.keys())
        print(f"{file.stem}: {count} of {len(both)} differ, and {alone} are in one recording only")
        compared, differing = compared + len(both), differing + count
    return int(bool(differing or not compared))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("checkout", type=Path, help="a source tree with its own .venv")
    recording.add_argument("out", type=Path, help="the folder for the recording")
    recording.add_argument("--set", choices=SETS, action="append", help="default: every set")
    recording.add_argument("--match", default="", help="only models whose names match this regex")
    recording.add_argument("--exports", type=Path, default=Path(".cache/zoo/models"))
    recording.add_argument("--minutes", type=float, default=60, help="of CPU, for each set")
    comparing = commands.add_parser("compare")
    comparing.add_argument("old", type=Path)
    comparing.add_argument("new", type=Path)
    options = parser.parse_args()
    if options.command == "compare":
        return compare(options.old, options.new)
    for name in options.set or SETS:
        record(name, options.checkout, options.exports, options.match, options.minutes, options.out)
    return 0


sys.exit(main())
