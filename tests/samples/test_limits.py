"""Samples, and the files beside a model, that would take gigabytes if they were read whole."""

import contextlib
import os
import tracemalloc
import zipfile

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from tests.harness.models import model_of, tensor
from tests.samples.forms import TOKENIZER, dataset, put, read, taking, text_model
from tests.samples.test_images import ANY, RAW, images, saved
from trtd.runtime.failures import Refused


@contextlib.contextmanager
def in_megabytes(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most << 20
    finally:
        tracemalloc.stop()


def test_a_photos_shape_comes_from_its_header(site):
    images(site, ANY, RAW, files={"a.png": saved(Image.new("1", (8000, 6000)))})
    with in_megabytes(20):
        assert dataset(site).shapes() == [{"x": (1, 3, 6000, 8000)}]


def test_a_huge_photo_is_run_only_if_it_is_resized(site):
    files = {"a.png": saved(Image.new("1", (4000, 3000)))}
    with in_megabytes(20), pytest.raises(Refused, match="set `size`"):
        next(dataset(images(site, ANY, RAW, files=files)).cases())
    (case,) = dataset(images(site, ANY, RAW + "size = 32", files=files)).cases()
    assert case["x"].shape == (1, 3, 32, 32)


@pytest.mark.parametrize(("shape", "order"), [((1, 3, 3000, 3000), "C"), ((9, 3, 1000, 1000), "F")])
def test_a_small_file_is_not_unpacked_to_a_huge_sample(site, shape, order):
    put(site, taking(tensor("x", ANY)), "s.npz", {})
    np.savez_compressed(site.models / "s.npz", x=np.zeros(shape, np.uint8, order))
    with in_megabytes(20), pytest.raises(Refused, match="unpacks to 102 MiB"):
        next(dataset(site).cases())


def test_an_arrays_shape_comes_from_its_header(site):
    put(site, taking(tensor("x", ANY)), "s.npz", {})
    shape = (1, 3, 2048, 2048)
    np.savez_compressed(site.models / "s.npz", x=np.zeros(shape, np.float32))
    with in_megabytes(20):
        assert dataset(site).shapes() == [{"x": shape}]


def test_a_sample_of_a_gibibyte_gives_its_shape_to_a_build_in_little_memory(site):
    node = helper.make_node("GlobalAveragePool", ["x"], ["y"])
    put(site, model_of([node], [tensor("x", ANY)], [tensor("y", ["batch", 3, 1, 1])]), "s.npz", {})
    header = {"descr": "<f4", "fortran_order": False, "shape": (1, 3, 9460, 9460)}
    with zipfile.ZipFile(site.models / "s.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)  # Its values are never needed.
    site.drop("a.toml", '[build]\ncalibration.data = "s.npz"')  # `verify.data` would be run.
    site.trtd("run", "--once", prefix=["prlimit", f"--data={2 << 30}"])
    assert site.manifest("a")["inputs"][0]["range"]["max"] == [1, 3, 9460, 9460]


def test_a_config_of_millions_of_values_is_left_out_with_a_note(site):
    site.drop("a.onnx", text_model())
    site.drop("config.json", '{"a": [' + "{}," * 5_000_000 + "1]}")
    with in_megabytes(50):
        assert "more than 300,000 values" in str(read(site).outcome.hints.notes)


def test_a_huge_tokenizer_is_refused_unread(site):
    put(site, text_model(), "s.txt", {"s.txt": "the cat", "tokenizer.json": TOKENIZER})
    os.truncate(site.models / "tokenizer.json", 1 << 30)
    assert '"tokenizer.json" is larger than 64 MiB' in read(site).outcome.message

    site.drop("tokenizer.json", '{"a": [' + "[]," * 2_000_000 + "1]}")
    with in_megabytes(50), pytest.raises(Refused, match="more than 3,000,000 values"):
        dataset(site)
