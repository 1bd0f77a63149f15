"""Packs the GPU kit: python -m benchmarks.gpu.pack ARCHIVE

The archive is two xz streams that make one tar file. The first holds the libraries and takes
minutes to compress, so it is kept. The second holds trtd.
"""

import hashlib
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
KEPT = CHECKOUT / ".cache/gpu-kit"
LARGEST = 60 << 20
PYTHON = "3.12"
# What the host lacks, and onnx-ir, of which it may have too old a version.
PACKAGES = (
    *("msgspec", "structlog", "watchdog", "APScheduler", "tzlocal", "cronsim"),
    *("onnx-shape-inference", "onnx-ir"),
)
SOURCES = (
    *("pyproject.toml", "examples/consumer.py", "benchmarks/gpu", "tests/conftest.py"),
    *("tests/harness", "tests/gpu", "tests/repair/graphs.py", "tests/repair/cases"),
)
# The library repeats itself over long distances, and is x86 code.
SMALLEST = [
    {"id": lzma.FILTER_X86},
    {"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "dict_size": 256 << 20},
]


def requirements() -> list[str]:
    lines = (CHECKOUT / "constraints.txt").read_text().splitlines()
    versions = dict(line.split("==") for line in lines if not line.startswith("#"))
    rtx = (f"tensorrt-rtx-cu12{part}" for part in ("", "-bindings", "-libs"))
    return [
        *(f"{name}=={versions[name]}" for name in PACKAGES),
        *(f"{name}=={versions['tensorrt_rtx']}" for name in rtx),
    ]


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def install(folder: Path, packages: list[str]) -> None:
    """For the kit's Python, whichever this is."""
    with tempfile.TemporaryDirectory() as wheels:
        # NVIDIA's small packages come only as sources. Their wheels suit any Python.
        sources = [p for p in packages if "bindings" not in p and p.startswith(("tensorrt", "/"))]
        pip("wheel", "--no-deps", "--wheel-dir", wheels, *sources)
        platforms = [f"--platform=manylinux{n}_x86_64" for n in ("2014", "_2_17", "_2_28")]
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", "--python-version", PYTHON]
        others = [package for package in packages if package not in sources]
        pip("install", *options, *platforms, "--target", folder, *Path(wheels).iterdir(), *others)
    shutil.rmtree(folder / "bin", ignore_errors=True)  # Its scripts name this machine's Python.


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if Path(member.name).name in ("__pycache__", "direct_url.json"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def libraries() -> Path:
    packages = requirements()
    part = KEPT / f"{hashlib.sha256(f'{PYTHON} {packages}'.encode()).hexdigest()[:16]}.xz"
    if not part.exists():
        print("Packing the libraries, which takes a few minutes, once.", file=sys.stderr)
        KEPT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=KEPT) as folder:
            install(Path(folder, "libraries"), packages)
            with lzma.open(Path(folder, "part"), "wb", filters=SMALLEST) as stream:
                # Never closed, since that would write the mark that ends a tar file.
                tar = tarfile.TarFile(fileobj=stream, mode="w")
                tar.add(Path(folder, "libraries"), "gpu-kit/libraries", filter=anonymous)
            Path(folder, "part").rename(part)
    return part


def pack(archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
        install(Path(folder, "trtd"), [str(CHECKOUT)])
        made = Path(shutil.copyfile(libraries(), Path(folder, "archive")))
        with lzma.open(made, "ab") as stream, tarfile.open(fileobj=stream, mode="w") as tar:
            tar.add(Path(folder, "trtd"), "gpu-kit/packages", filter=anonymous)
            tar.add(Path(__file__).with_name("run"), "gpu-kit/run", filter=anonymous)
            for source in SOURCES:
                tar.add(CHECKOUT / source, f"gpu-kit/{source}", filter=anonymous)
        if (size := made.stat().st_size) >= LARGEST:
            sys.exit(f"The kit has {size >> 20} MiB, and must have less than {LARGEST >> 20}.")
        made.replace(archive)
    print(f"{archive}: {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    pack(Path(sys.argv[1]))
