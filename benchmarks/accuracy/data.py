"""Real prose, photographs and speech, from Debian's packages.

Each kind is split in two: what trtd is given as samples, and what only the tasks see.
"""

import re
import subprocess
import wave
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

CACHE = Path(".cache/accuracy")
MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def package(name):
    if not (folder := CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", "-qq", name], cwd=CACHE, check=True)
        (archive,) = CACHE.glob(f"{name}_*.deb")
        subprocess.run(["dpkg-deb", "-x", archive, staged := CACHE / f".{name}"], check=True)
        staged.rename(folder)
        archive.unlink()
    return folder


def halves(items):
    return items[::2], items[1::2]


@cache
def prose():
    """Quotations of a sentence or two, without their authors' names."""
    folder = package("fortunes") / "usr/share/games/fortunes"
    text = "".join(
        (folder / name).read_text() for name in ("people", "wisdom", "work", "education")
    )
    quotations = (" ".join(each.split("\t\t--")[0].split()) for each in text.split("\n%\n"))
    return halves([each for each in quotations if 100 < len(each) < 300 and each.isprintable()])


@cache
def photographs():
    files = sorted(package("opencv-doc").glob("**/examples/data/*.jpg"))
    files += sorted(package("opencv-doc").glob("**/examples/data/basketball1.png"))
    data = package("python3-skimage") / "usr/lib/python3/dist-packages/skimage/data"
    names = "astronaut.png chelsea.png coffee.png camera.png motorcycle_left.png rocket.jpg"
    files += (data / name for name in names.split())
    # The others are one chessboard, or a second view of the same scene.
    repeats = re.compile(r"left|right|aloeR|leuvenB|Suzanne2|aero3|ela_mod|text_|ellipses")
    return halves([each for each in files if not repeats.match(each.name)])


def pixels(files, side, views=1):
    """Each whole, then cut to a square at three places, as ImageNet's models take them."""
    made = []
    for view in range(views):
        for file in files:
            image = Image.open(file).convert("RGB")
            if view:
                place = (view - 1) / 2
                image = ImageOps.fit(image, (side, side), bleed=0.1, centering=(place, place))
            values = np.asarray(image.resize((side, side)), np.float32) / 255
            made.append(((values - MEAN) / SPREAD).transpose(2, 0, 1))
    return np.stack(made)


@cache
def speech():
    """Sentences of an audiobook, and names of playing cards."""
    return halves(sorted(package("pocketsphinx-testdata").glob("**/data/[cl]*/*.wav")))


def sound(file):
    with wave.open(str(file)) as stream:
        values = np.frombuffer(stream.readframes(stream.getnframes()), "<i2").astype(np.float32)
    return (values - values.mean()) / values.std()
