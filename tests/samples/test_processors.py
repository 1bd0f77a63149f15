"""A processor's steps are followed as transformers does them, or refused by name."""

import json
from pathlib import Path

import pytest

from tests.harness.models import tensor
from tests.samples.forms import dataset, put, read, taking
from tests.samples.processor_values import NORMAL, PAGE, PROCESSORS, photos, summary
from tests.samples.test_images import ANY, first, images, saved

VALUES = json.loads(Path(__file__).with_name("processor_values.json").read_text())["values"]


def config_of(name, keys):
    return NORMAL | keys | {"image_processor_type": f"{name}ImageProcessor"}


@pytest.mark.parametrize(
    ("processor", "values"),
    list(zip(PROCESSORS, VALUES, strict=True)),
    ids=[p[0] for p in PROCESSORS],
)
def test_pixels_are_those_of_transformers(site, processor, values):
    for photo, expected in zip(photos(), values, strict=True):
        images(site, ANY, config=config_of(*processor), files={"a.png": saved(photo)})
        assert summary(first(site)[0]) == pytest.approx(expected, abs=0.02)
        assert dataset(site).shapes() == [{"x": (1, *expected[:3])}]


def test_a_static_input_of_another_size_still_gets_donuts_steps(site):
    config = config_of("Donut", {"size": {"height": 640, "width": 480}})
    files = {"a.png": saved(next(photos()))}
    images(site, [1, 3, PAGE["height"], PAGE["width"]], config=config, files=files)
    assert summary(first(site)[0]) == pytest.approx(VALUES[0][0], abs=0.02)


@pytest.mark.parametrize(
    ("name", "keys", "key"),
    [
        ("Owlv2", {"do_pad": True}, "image_processor_type = Owlv2ImageProcessor"),
        ("Nougat", {"do_crop_margin": True}, "do_crop_margin"),
        ("ViT", {"do_sharpen": True}, "do_sharpen"),
        ("Llava", {"do_pad": True}, "do_pad"),
        ("DPT", {"do_pad": True, "size_divisor": 32}, "size_divisor"),
        ("Detr", {"size": {"max_height": 8, "max_width": 8}}, "size.max_height"),
    ],
)
def test_another_step_is_refused_unless_the_sidecar_chooses_or_no_image_is_used(
    site, name, keys, key
):
    config = config_of(name, keys)
    assert f"cannot follow {key} in" in read(images(site, config=config)).outcome.message
    assert first(images(site, keys='[images]\nresize = "stretch"')).shape == (1, 3, 8, 8)
    assert read(put(site, taking(tensor("x", ANY)), "s.npz", {"s.npz": b""})).outcome.data


def test_timms_crop_mode_is_followed_or_refused(site):
    def with_mode(mode):
        sizes = {"input_size": [3, 8, 8], "crop_pct": 0.5, "crop_mode": mode}
        site.drop("config.json", json.dumps({"pretrained_cfg": sizes | {"mean": [0], "std": [1]}}))
        return read(images(site)).outcome

    assert "stretched to 16x16, cropped to 8x8" in str(with_mode("squash").data)
    assert "cannot follow pretrained_cfg.crop_mode" in with_mode("border").message


def test_the_index_of_ordinary_steps_is_as_stored_engines_have_it(site):
    config = config_of("CLIP", {"size": 8, "crop_size": 8, "resample": 3})
    (samples,) = read(images(site, config=config)).outcome.data.values()
    index = json.loads(samples.index)
    assert (index["revision"], " ".join(index["images"])) == (
        1,
        "bgr channels channels_last crop input letterbox longest_edge mean pad resample scale "
        "shortest_edge std stretch",
    )
