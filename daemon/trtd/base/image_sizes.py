"""The size of an image after each step. The roundings are those of transformers."""

from trtd.base.sample_index import ImagePreparation

Sides = tuple[int, int]  # A height and a width.


def final(size: Sides, steps: ImagePreparation) -> Sides:
    if is_turned(size, steps):
        size = size[::-1]
    height, width = steps["crop"] or steps["letterbox"] or steps.get("frame") or (0, 0)
    if not height:
        height, width = shrunk(resized(size, steps), steps)
    least = steps["pad"] or (0, 0)
    return max(height, least[0]), max(width, least[1])


def is_turned(size: Sides, steps: ImagePreparation) -> bool:
    box = steps.get("align")
    return box is not None and (box[0] - box[1]) * (size[0] - size[1]) < 0


def resized(size: Sides, steps: ImagePreparation) -> Sides:
    height, width = _scaled(*size, steps)
    multiple, rounding = steps.get("multiple", 1), steps.get("rounding", "nearest")
    return to_multiple(height, multiple, rounding), to_multiple(width, multiple, rounding)


def to_multiple(side: float, multiple: int, rounding: str) -> int:
    counts = {"down": side // multiple, "up": -(-side // multiple), "nearest": side / multiple}
    return max(round(counts[rounding]), 1) * multiple


def shrunk(size: Sides, steps: ImagePreparation) -> Sides:
    """Donut's thumbnail. It heeds only the image's longer side, so it may distort a square."""
    if not (box := steps.get("thumbnail")) or (size[0] <= box[0] and size[1] <= box[1]):
        return size
    height, width = min(size[0], box[0]), min(size[1], box[1])
    if size[0] > size[1]:
        width = size[1] * height // size[0]
    elif size[1] > size[0]:
        height = size[0] * width // size[1]
    return max(height, 1), max(width, 1)


def _scaled(height: int, width: int, steps: ImagePreparation) -> tuple[float, float]:
    if stretch := steps["stretch"]:
        return stretch[0], stretch[1]
    if box := steps["letterbox"]:
        ratio = min(box[0] / height, box[1] / width)
        return height * ratio, width * ratio
    if box := steps.get("near"):
        ratio = min(box[0] / height, box[1] / width, key=lambda ratio: abs(1 - ratio))
        return height * ratio, width * ratio
    short, long = sorted((height, width))
    short, long = _edges(short, long, steps["shortest_edge"], steps["longest_edge"])
    return (long, short) if width < height else (short, long)


def _edges(short: int, long: int, shortest: int | None, longest: int | None) -> Sides:
    if not shortest:
        return (int(short * (longest / long) + 0.5), longest) if longest else (short, long)
    edge = longest * short / long if longest and long / short * shortest > longest else shortest
    return (short, long) if round(edge) == short else (round(edge), int(edge * long / short))
