"""A target's Python: a virtual environment in which `import tensorrt` gives the stand-in."""

import json
import shutil
import site
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

from tests.harness.forked_workers import BORROWED

from .compiler import compile_library
from .installed import pycuda_folder

_HERE = Path(__file__).parent
CLASSIC, RTX = "10.13.3.9", "1.7.1.116"


class Call(SimpleNamespace):
    """One build, load, compilation or execution. Its fields are listed in README.md."""


class Interpreter:
    """It borrows the test run's packages, but not trtd, and finds GPUs only under a Host."""

    def __init__(self, folder: Path, version: str = CLASSIC, *, pycuda: bool = False) -> None:
        """A version of TensorRT-RTX, such as `RTX`, gives the stand-in for that library instead."""
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        self._folder = folder
        self._packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        self._faults: dict[str, object] = {}
        # A .pth file holds even under -I, and the folders that it names have theirs left unread.
        first = str(pycuda_folder()) if pycuda else _hide("pycuda")
        (self._packages / BORROWED).write_text("\n".join([first, *site.getsitepackages()]))
        self.set_version(version)
        self.misbehave()

    def target(self, name: str = "default", **keys: object) -> str:
        """The section of trtd's configuration for a target with this interpreter."""
        pairs = {"python": str(self.python), **keys}.items()
        return f"[targets.{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in pairs)

    def set_version(self, version: str, *, cuda: int = 12) -> None:
        """Install or replace classic TensorRT, or TensorRT-RTX, with its records, as pip would."""
        major, minor, patch, build = map(int, version.split("."))
        is_rtx = major == 1
        name, core = ("tensorrt_rtx", "tensorrt_rtx") if is_rtx else ("tensorrt", "nvinfer")
        if not (package := self._packages / name).exists():
            package.symlink_to(_HERE / "tensorrt")
        libraries = self._packages / f"{name}_libs"
        replaced = set(libraries.glob("lib*.so.*"))
        self.library = libraries / f"lib{core}.so.{major}"
        numbers = {"MAJOR": major, "MINOR": minor, "PATCH": patch, "BUILD": build, "CUDA": cuda}
        compile_library(self.library, _HERE / "nvinfer_version.c", RTX=int(is_rtx), **numbers)
        for library in replaced - {self.library}:
            library.unlink()

        for record in self._packages.glob(f"{name}_cu*.dist-info"):
            shutil.rmtree(record)
        self._record_wheel(f"{name}_cu{cuda}", version, package / "__init__.py")
        self._record_wheel(f"{name}_cu{cuda}_libs", version, self.library)
        (self._packages / "uninstalled.pth").unlink(missing_ok=True)

    def uninstall(self) -> None:
        """Take TensorRT away until the next `set_version`, as the middle of an upgrade does."""
        (self._packages / "uninstalled.pth").write_text(_hide("tensorrt"))
        self.library.unlink()

    def hide(self, module: str) -> None:
        (self._packages / f"without-{module}.pth").write_text(_hide(module))

    def misbehave(
        self,
        *,
        hold_builds: bool = False,
        skip_tactics: bool = False,
        out_of_memory: bool = False,
        refuse_other_drivers: bool = False,
        wrong_outputs: bool = False,
        reject_graphs: bool = False,
        illegal_access: bool = False,
        enqueue_error: str | None = None,
        kernel_fault: int | None = None,
        wrong_from_batch: int | None = None,
        builder_says: Sequence[tuple[str, str]] = (),
        no_implementation: bool = False,
        tactic_scratch: int = 0,
        refuse_plans: bool = False,
        damage_timings: bool = False,
        fail_compilation: bool = False,
        wrong_when_specialised: bool = False,
        unlisted_gpus_run: Sequence[Literal["default", "current"]] = (),
    ) -> None:
        """Replace the faults in force, for running processes too. With none, behave again.

        README.md says what those that take a value do.
        """
        self._faults = {
            "hold_builds": hold_builds,
            "skip_tactics": skip_tactics,
            "out_of_memory": out_of_memory,
            "refuse_other_drivers": refuse_other_drivers,
            "wrong_outputs": wrong_outputs,
            "reject_graphs": reject_graphs,
            "illegal_access": illegal_access,
            "enqueue_error": enqueue_error,
            "kernel_fault": kernel_fault,
            "wrong_from_batch": wrong_from_batch,
            "builder_says": builder_says,
            "no_implementation": no_implementation,
            "tactic_scratch": tactic_scratch,
            "refuse_plans": refuse_plans,
            "damage_timings": damage_timings,
            "fail_compilation": fail_compilation,
            "wrong_when_specialised": wrong_when_specialised,
            "unlisted_gpus_run": unlisted_gpus_run,
        }
        partial = self._folder / "faults.partial"
        partial.write_text(json.dumps(self._faults))
        partial.replace(self._folder / "faults.json")

    def release(self) -> None:
        """Let held builds go on, and keep the other faults."""
        self.misbehave(**self._faults | {"hold_builds": False})

    def calls(
        self, kind: Literal["build", "load", "compile", "execute"] | None = None
    ) -> list[Call]:
        """In order of starting. One that is still running, or was killed, has no `end`."""
        journal = self._folder / "calls.jsonl"
        # What follows the last newline is a line still being written.
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        latest = {fields.pop("id"): fields for fields in map(json.loads, lines)}
        return [Call(**fields) for fields in latest.values() if kind in (None, fields["kind"])]

    def _record_wheel(self, name: str, version: str, file: Path) -> None:
        record = self._packages / f"{name}-{version}.dist-info"
        record.mkdir()
        owned = file.relative_to(self._packages)
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (record / "METADATA").write_text(metadata)
        (record / "RECORD").write_text(f"{owned},,\n")
        (record / "top_level.txt").write_text(f"{owned.parent}\n")


def _hide(module: str) -> str:
    """A .pth line after which the module is not found, even where the test run has it."""
    return f"import sys; sys.modules[{module!r}] = None"
