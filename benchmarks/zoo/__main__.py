"""python -m benchmarks.zoo FOLDER [GLOB...]: drops the exports in FOLDER, and prints a table.

A model that fails is tried again with the cure that its error prints. One whose input is past the
budget of memory is tried again with a written profile.
"""

import re
import sys
import tempfile
import textwrap
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.zoo.inputs import ACCEPTS, PAST_THE_BUDGET
from benchmarks.zoo.site import Site

CURES_TO_TRY = 2


def cure_in(error):
    if "\n" in error:
        return textwrap.dedent(error.partition("\n")[2])
    setting = re.search(r"Set (\w+ = \w+) under \[build\]", error)
    return setting and f"[build]\n{setting[1]}"


def outcome(site, model):
    """In a word, and in detail."""
    cures = []
    while error := next((row["error"] for row in site.rows(model) if row["error"]), None):
        if len(cures) == CURES_TO_TRY or not (cure := cure_in(error)):
            return "failed", error
        cures.append(cure)
        (site.models / f"{model}.toml").write_text("\n".join(cures))
        site.trtd("run", "--once", model)
    rows = site.rows(model)
    if waiting := [row for row in rows if row["state"] != "ready"]:
        return "failed", str(waiting[0]["reason"])
    ranges = (note.partition(":")[0] for note in rows[0]["notes"] if " = [" in note)
    detail = " ".join(cures).replace("\n", " ") or ", ".join(ranges)
    if site.accepts(model):
        return "cured" if cures else "ready", detail
    if profile := PAST_THE_BUDGET.get(model):
        (site.models / f"{model}.toml").write_text("\n".join([*cures, profile]))
        site.trtd("run", "--once", model)
    return "by profile" if profile and site.accepts(model) else "too narrow", detail


def main(exports, *globs):
    models = [name for name in ACCEPTS if any(fnmatchcase(name, glob) for glob in globs or "*")]
    with tempfile.TemporaryDirectory(prefix="trtd-zoo-") as root:
        site, words = Site(Path(root), Path(exports).resolve()), []
        site.trtd("run", "--once", *models)
        for model in models:
            word, detail = outcome(site, model)
            words.append(word)
            print(f"{model:38}{word:12}{detail}", flush=True)
    print(", ".join(f"{words.count(word)} {word}" for word in dict.fromkeys(words)))
    return int(not set(words) <= {"ready", "cured", "by profile"})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
