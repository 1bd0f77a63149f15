"""A folder of images."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image
from PIL.PngImagePlugin import putchunk

from tests.harness.models import INT64, model_of, tensor
from tests.samples.forms import dataset, digest, put, read, taking
from trtd.runtime.failures import Refused

NCHW, ANY = ["batch", 3, 8, 8], ["batch", 3, "height", "width"]
RAW = "[images]\nscale = 1\n"
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
COLOUR = (255, 51, 0)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def wide_colour_png(*pixel):
    """Pillow cannot write one."""
    header = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    putchunk(file, b"IHDR", header)
    putchunk(file, b"IDAT", zlib.compress(struct.pack(">xHHH", *pixel)))
    putchunk(file, b"IEND", b"")
    return file.getvalue()


WIDE = saved(Image.new("RGB", (32, 16), COLOUR))


def images(site, shape=NCHW, keys="", config=None, files=None, model=None):
    files = {f"s/{name}": content for name, content in (files or {"a.png": WIDE}).items()}
    if config:
        files["preprocessor_config.json"] = json.dumps(config)
    return put(site, model or taking(tensor("x", shape)), "s", files, keys)


def first(site):
    return next(dataset(site).cases())["x"]


@pytest.mark.parametrize(
    ("content", "pixel"),
    [
        (WIDE, COLOUR),
        (saved(Image.new("RGBA", (9, 9), (*COLOUR, 128))), COLOUR),
        (saved(Image.new("RGB", (9, 9), COLOUR).quantize(), transparency=b"\x80"), COLOUR),
        (saved(Image.new("CMYK", (9, 9), (0, 204, 255, 0)), "JPEG"), COLOUR),
        (saved(Image.new("L", (9, 9), 51), "JPEG"), (51,) * 3),
        (saved(Image.new("LA", (9, 9), (51, 9))), (51,) * 3),
        (saved(Image.new("I;16", (9, 9), 51 * 257)), (51,) * 3),
        (b"P5 2 1 65535 " + (51 * 257).to_bytes(2) * 2, (51,) * 3),
        (b"P5 2 1 1000 " + (20).to_bytes(2) * 2, (5,) * 3),
        (b"P5 2 1 65535 " + (2457).to_bytes(2) * 2, (153,) * 3),
        (saved(Image.new("I;16", (9, 9), 2457)), (153,) * 3),
        (saved(Image.new("I;16", (9, 9), 614), "TIFF"), (153,) * 3),
        (wide_colour_png(4095, 819, 0), COLOUR),
        (wide_colour_png(65535, 51 * 257, 0), COLOUR),
    ],
    ids=[
        *("rgb", "rgba", "palette", "cmyk", "grey", "grey and alpha", "16 bits", "16-bit pgm"),
        *(
            "pgm with a range",
            "12-bit pgm",
            "12-bit png",
            "10-bit tiff",
            "12-bit rgb",
            "16-bit rgb",
        ),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(site, content, pixel):
    found = first(images(site, keys=RAW, files={"A.JPG": content}))
    assert found.shape == (1, 3, 8, 8)
    assert found[0, :, 4, 4] == pytest.approx(pixel, abs=1)


def test_the_brightest_image_gives_a_folder_its_bits_unless_the_sidecar_does(site):
    def shades(*values, keys=RAW):
        files = {f"{n}.png": saved(Image.new("I;16", (9, 9), v)) for n, v in enumerate(values)}
        cases = dataset(images(site, keys=keys, files=files)).cases()
        return sorted(case["x"].max() for case in cases)

    assert shades(257, 4095) == [16, 255]
    assert "read as 12 bits" in str(read(site).outcome.data)
    assert shades(257, 65535) == [1, 255]
    assert shades(257, 16383, keys=RAW + "bits = 14") == [4, 255]


@pytest.mark.parametrize(
    ("spots", "is_12_bits"),
    [([65535] * 20, True), ([5000], True), (range(4096, 65535, 3000), False)],
    ids=["hot", "warm", "stars"],
)
def test_hot_pixels_do_not_decide_the_bits(site, spots, is_12_bits):
    pixels = np.full((100, 100), 4000, np.uint16)
    pixels[0, : len(spots)] = spots
    shades = first(images(site, ANY, RAW, files={"a.png": saved(Image.fromarray(pixels))}))
    assert np.median(shades) == (249 if is_12_bits else 16)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "JPEG"), ("RGB", "TIFF"), ("RGB", "WEBP"), ("I;16", "PNG"), ("I;16", "TIFF")],
)
def test_a_photo_is_turned_upright(site, mode, kind):
    (exif := Image.Exif())[0x0112] = 6
    photo = saved(Image.new(mode, (32, 16)), kind, exif=exif)
    assert first(images(site, ANY, RAW, files={"a.jpg": photo})).shape == (1, 3, 32, 16)
    assert dataset(site).shapes() == [{"x": (1, 3, 32, 16)}]


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"size": 12}, (12, 12)),
        ({"size": {"height": 6, "width": 10}}, (6, 10)),
        ({"size": 12, "feature_extractor_type": "CLIPFeatureExtractor"}, (12, 24)),
        ({"size": {"shortest_edge": 12}, "crop_size": {"height": 8, "width": 8}}, (8, 8)),
        ({"size": {"shortest_edge": 12, "longest_edge": 20}}, (10, 20)),
        ({"size": {"shortest_edge": 7}, "crop_pct": 0.875}, (7, 7)),
        ({"size": {"longest_edge": 8}, "pad_size": {"height": 8, "width": 8}}, (8, 8)),
        ({"size": 12, "do_resize": False}, (16, 32)),
    ],
)
def test_a_preprocessor_config_is_followed(site, config, size):
    found = first(images(site, ANY, config=HALVES | config))
    assert found.shape == (1, 3, *size)
    assert found[0, :, 0, 0] == pytest.approx([1, -0.6, -1])


def test_ultralytics_metadata_gives_a_letterbox(site):
    model = taking(tensor("x", ANY))
    helper.set_model_props(model, {"task": "detect", "imgsz": "[8, 8]"})
    column = first(images(site, model=model))[0, 1, :, 0] * 255
    assert column == pytest.approx([114, 114, 51, 51, 51, 51, 114, 114])


def test_the_sidecar_wins_and_is_in_the_key(site):
    before = digest(images(site, config=HALVES))
    images(site, keys='[images]\nmean = [0, 0, 1]\nstd = 2\nchannels = "bgr"')
    assert first(site)[0, :, 0, 0] == pytest.approx([0, 0.1, 0])
    assert digest(site) != before


def test_a_crop_keeps_the_centre(site):
    image = Image.new("L", (32, 16))
    image.paste(255, (10, 2, 22, 14))
    keys = RAW + "crop_fraction = 0.5"
    found = first(images(site, [2, 1, 8, 8], keys, files={"a.png": saved(image)}))
    assert (found.shape, found.min()) == ((2, 1, 8, 8), 255)


def test_uint8_pixels_and_a_mask_need_no_keys(site):
    pixels = tensor("x", ["batch", 8, 8, 3], TensorProto.UINT8)
    model = taking(pixels, tensor("pixel_mask", ["batch", 4, 4], INT64))
    (case,) = dataset(images(site, model=model)).cases()
    assert tuple(case["x"][0, 0, 0]) == COLOUR
    assert case["pixel_mask"].tolist() == np.ones((1, 4, 4)).tolist()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "nothing says how images are normalised"),
        ({"config": {"do_normalize": True, "size": 8}}, "nothing says how images are normalised"),
        ({"config": {"size": "large"}}, '"preprocessor_config.json" cannot be used'),
        ({"config": HALVES | {"image_mean": float("nan")}}, "by NaN or infinity"),
        ({"keys": "[images]\nmean = 0.5"}, "give both mean and std"),
        ({"keys": "[images]\nmean = 127.5\nstd = 127.5"}, "Add scale = 1"),
        ({"keys": "[images]\nmean = [0, 0]\nstd = 1"}, "has 3 channels"),
        ({"keys": RAW + "size = 9"}, "it takes images of 8 x 8"),
        ({"shape": ["batch", 64]}, "none of its inputs could take one"),
    ],
)
def test_nothing_is_guessed(site, given, message):
    assert message in read(images(site, **given)).outcome.message


@pytest.mark.parametrize("content", [b"", b"<html>", WIDE[:-30]])
def test_an_unreadable_image_is_named_wherever_it_comes(site, content):
    with pytest.raises(Refused, match=r'"s/cats/bad\.png" in the sample data is'):
        dataset(images(site, keys=RAW, files={"a.png": WIDE, "cats/bad.png": content}))


def test_images_calibrate_a_build_and_their_preparation_is_told(site):
    random = np.random.default_rng(0)
    weights = {"w": random.normal(size=(16, 3, 3, 3)).astype(np.float32)}
    node = helper.make_node("Conv", ["x", "w"], ["y"])
    model = model_of([node], [tensor("x", NCHW)], [tensor("y", ["batch", 16, 6, 6])], weights)
    photo = Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8))
    images(site, model=model, config=HALVES, files={"a.png": WIDE, "b.jpg": saved(photo, "JPEG")})
    (site.models / "a.toml").unlink()
    folder = (site.models / "s").rename(site.root / "photos")
    done = site.trtd("build", "models/a.onnx", "--precision", "int8", "--calibration", folder)
    assert "by preprocessor_config.json: RGB, stretched to 8x8, scale 1/255" in done.stderr
