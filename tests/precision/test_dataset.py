import numpy as np
import pytest

from trtd.compiler.graph.inputs import Input
from trtd.compiler.samples.dataset import Dataset
from trtd.runtime.failures import Refused

FLOATS = Input("x", np.dtype(np.float32), (None, 3), "batch")
IDS = Input("ids", np.dtype(np.int32), (None,), "batch")
GOOD = {"x": np.ones((2, 3)), "ids": np.ones(2, np.int64)}


def cases(path, *inputs, batches=None):
    return list(Dataset.open(path, inputs, "the calibration data").cases(batches))


@pytest.mark.parametrize(
    ("dims", "stored", "shapes"),
    [
        ((None, 3), (2, 3), [(1, 3)] * 2),
        ((4, 3), (6, 3), [(4, 3)] * 2),
        ((1, 3), (2, 1, 3), [(1, 3)] * 2),
        ((None, None), (2, 5, 7), [(5, 7)] * 2),
        ((3,), (2, 3), [(3,)] * 2),
        ((), (2,), [()] * 2),
        (None, (2, 3), [(1, 3)] * 2),
    ],
)
def test_samples_take_the_shape_and_type_of_the_input(conversion, dims, stored, shapes):
    found = cases(conversion.data(x=np.ones(stored)), Input("x", np.dtype(np.float32), dims))
    assert [(type(case["x"]), case["x"].dtype, case["x"].shape) for case in found] == [
        (np.ndarray, np.float32, shape) for shape in shapes
    ]


@pytest.mark.parametrize(
    ("dims", "stored"),
    [((3,), (3,)), ((), ()), ((None, 4), (7, 4)), ((2, None), (2, 5))],
    ids=["static", "scalar", "another dynamic axis", "a matrix"],
)
@pytest.mark.parametrize("rows", [1, 5])
def test_arrays_that_fit_the_inputs_as_they_are_make_one_sample(conversion, dims, stored, rows):
    feed = {"x": np.ones((rows, 3)), "s": np.arange(np.prod(stored)).reshape(stored)}
    (case,) = cases(conversion.data(**feed), FLOATS, Input("s", np.dtype(np.float32), dims))
    assert {name: case[name].tolist() for name in case} == {n: feed[n].tolist() for n in feed}


def test_a_short_last_batch_repeats_its_samples_and_inputs_stay_paired(conversion):
    data = conversion.data(ids=np.arange(5), x=np.arange(5)[:, None] * np.ones(3))
    found = cases(data, IDS, FLOATS, batches={"ids": 3})
    assert [case["ids"].tolist() for case in found] == [[0, 1, 2], [3, 4, 3]]
    assert [case["x"][:, 0].tolist() for case in found] == [[0, 1, 2], [3, 4, 3]]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda a: a.astype(">f8")])
def test_any_layout_gives_the_same_values(tmp_path, save, stored):
    values = np.arange(12.0).reshape(4, 3)
    save(tmp_path / "data.npz", x=stored(values))
    found = cases(tmp_path / "data.npz", FLOATS)
    assert np.concatenate([case["x"] for case in found]).tolist() == values.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": GOOD["x"]}, 'no array for input "ids"'),
        (GOOD | {"labels": np.ones(2)}, 'an array "labels" that is not an input'),
        (GOOD | {"x": np.ones((2, 4))}, r"shape \[2, 4\], but the input's is \[any, 3\]"),
        (GOOD | {"ids": np.array(1)}, r"has shape \[\]"),
        (GOOD | {"x": np.ones((5, 3))}, 'unequal numbers of samples: 5 of "x", 2 of "ids"'),
        ({"x": np.ones((0, 3)), "ids": np.ones(0)}, "has no samples"),
        (GOOD | {"x": np.array([[1, 1, 1], [1, np.nan, 1]])}, 'sample 1 of "x" .* NaN'),
        (GOOD | {"x": np.full((2, 3), 1e300)}, "float32, cannot"),
        (GOOD | {"ids": np.array([1.0, 1.5])}, "int32, cannot"),
        (GOOD | {"ids": np.array([1, 2**40])}, "int32, cannot"),
        (GOOD | {"ids": np.array([[1], [1, 2]], object)}, "never unpickled"),
        (GOOD | {"ids": np.array(["a", "b"])}, "Save it as int32"),
    ],
)
def test_bad_data_is_refused_with_its_cause(conversion, arrays, message):
    with pytest.raises(Refused, match=message) as refusal:
        cases(conversion.data(**arrays), FLOATS, IDS)
    assert "the calibration data" in str(refusal.value)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:-30],
        lambda whole: whole[whole.index(b"\x93NUMPY") :],
        lambda whole: whole[:9000] + bytes(100) + whole[9100:],
    ],
    ids=["empty", "cut short", "headless", "a hole in the values"],
)
def test_a_file_that_is_not_a_whole_npz_is_refused(conversion, damage):
    data = conversion.data(x=np.ones((500, 3)))
    data.write_bytes(damage(data.read_bytes()))
    with pytest.raises(Refused, match=r"not an \.npz file, or is damaged"):
        cases(data, FLOATS)
