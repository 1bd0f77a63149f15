"""Builds the operator tests in the interpreter of the checkout that is recorded."""

import re
import sys
from pathlib import Path

import msgspec

from benchmarks.conformance.building import build_each
from benchmarks.conformance.suite import cases


def main(folder: str, match: str, out: str) -> None:
    chosen = [case for case in cases() if re.search(match, case.name)]
    outcomes = build_each(Path(folder, "operators"), ((case.name, case.model) for case in chosen))
    records = {}
    for case in chosen:
        outcome = outcomes[case.name]
        records[case.name] = {
            "state": outcome.state,
            "error": outcome.error,
            "manifest": outcome.manifest,
            "is_repair_right": outcome.graph and case.is_met_by(str(outcome.graph)),
        }
    Path(out).write_bytes(msgspec.json.encode(records))


main(*sys.argv[1:])
