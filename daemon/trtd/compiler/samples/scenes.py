"""Made-up images with the edges and flat areas of photographs.

Noise drives a trained filter as no photograph does, so what it loses says little. Discs of all
sizes that cover each other, the "dead leaves" model, lose about as much as photographs.
"""

import numpy as np

from trtd.runtime.arrays import Array

_COLOURS = (1, 3, 4)
_LEAST_SIDE = 16
_DISCS = 80
_NORMALISED = 3.0  # From black to white, in an image that has a spread of about 1.


def colour_axis(values: Array) -> int | None:
    """Of a batch of images, or None if this is not one."""
    if values.ndim != 4 or not (values.dtype.kind == "f" or values.dtype == np.uint8):
        return None
    for axis in (1, 3):
        sides = np.delete(values.shape, (0, axis))
        if values.shape[axis] in _COLOURS and sides.min() >= _LEAST_SIDE:
            return axis
    return None


def scenes_like(images: Array, axis: int, seed: int, is_normalised: bool) -> Array:
    """From 0 to 1 unless they are normalised, and to 255 if they are bytes."""
    random = np.random.default_rng(seed)
    made: Array = np.full(np.moveaxis(images, axis, 3).shape, 0.5, np.float32)
    _, height, width, colours = made.shape
    for image in made:
        for radius in np.geomspace(max(height, width), 3, _DISCS):
            centre = random.uniform(0, (height, width))
            top, left = np.maximum(centre - radius, 0).astype(int)
            area = image[top : int(centre[0] + radius) + 1, left : int(centre[1] + radius) + 1]
            rows, columns = np.ogrid[: area.shape[0], : area.shape[1]]
            distances = (rows + top - centre[0]) ** 2 + (columns + left - centre[1]) ** 2
            area[distances < radius**2] = random.random() + random.normal(0, 0.13, colours)
    made += 0.017 * random.standard_normal(made.shape, np.float32)
    if images.dtype == np.uint8:
        made = 255 * made.clip(0, 1)
    else:
        made = (made - 0.5) * _NORMALISED if is_normalised else made.clip(0.004, 1)
    return np.ascontiguousarray(np.moveaxis(made, 3, axis), images.dtype)
