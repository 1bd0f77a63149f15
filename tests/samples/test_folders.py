"""A folder of .npz files, and how any folder of samples is found and watched."""

import numpy as np
import pytest

from tests.harness.models import scale_model, sequence_model, tensor
from tests.harness.site import sha256
from tests.samples.forms import dataset, digest, npz, put, read, taking
from trtd.config.build import BuildConfig, Verify
from trtd.runtime.failures import Refused

ONE, TWO = npz(x=np.ones((1, 3, 64))), npz(x=np.ones((2, 700, 64)))


def folder(site, model=None, **files):
    return put(site, model or sequence_model(), "s", {f"s/{n}.npz": c for n, c in files.items()})


def shapes(site):
    return sorted(case["x"].shape for case in dataset(site).cases())


def test_files_may_differ_in_shape_and_hold_one_sample_or_several(site):
    folder(site, a=ONE, b=TWO, **{"deeper/c": npz(x=np.ones((9, 64))), ".hidden": b"?"})
    site.drop("s/labels.csv", "a,1")
    assert shapes(site) == [(1, 3, 64), (1, 9, 64), (1, 700, 64), (1, 700, 64)]
    assert dataset(site).count == 4


def test_a_first_axis_that_is_no_batch_is_not_cut_up(site):
    folder(site, taking(tensor("x", ["num_nodes", 4])), a=npz(x=np.ones((7, 4))))
    assert shapes(site) == [(7, 4)]


@pytest.mark.parametrize(
    "bad", [b"not a zip", npz(y=np.ones(1)), npz(x=np.full((1, 1, 64), np.nan))]
)
def test_a_bad_file_is_named(site, bad):
    with pytest.raises(Refused, match=r'"s/bad\.npz" in the sample data'):
        shapes(folder(site, a=ONE, bad=bad))


def test_a_single_file_is_known_by_its_own_digest(site):
    assert digest(put(site, scale_model(), "s.npz", {"s.npz": ONE})) == sha256(ONE)


def test_content_decides_the_key_and_names_do_not(site):
    first = digest(folder(site, a=ONE, b=TWO))
    (site.models / "s/a.npz").rename(site.models / "s/z.npz")
    assert digest(site) == first
    reading = read(site)
    site.drop("s/deeper/c.npz", ONE)
    assert reading.is_outdated()
    assert digest(site) != first


def test_an_empty_folder_is_waited_for_and_a_mixed_one_refused(site):
    (folder(site).models / "s").mkdir()
    assert 'waiting for samples in "s"' in read(site).outcome.reason
    folder(site, a=ONE).drop("s/b.png", b"")
    assert "both images and .npz files" in read(site).outcome.message


@pytest.mark.parametrize("link", ["s", "s/more", "s/b.npz"])
def test_no_link_leads_out_of_the_allowed_folders(site, tmp_path, link):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "b.npz").write_bytes(ONE)
    path = folder(site).models / link
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(elsewhere / "b.npz" if path.suffix else elsewhere)
    assert "outside the allowed folders" in read(site).outcome.message


def test_the_operator_may_name_a_folder_anywhere(site, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "b.npz").write_bytes(ONE)
    site.drop("a.onnx", sequence_model())
    model = read(site, build=BuildConfig(verify=Verify(elsewhere))).outcome
    assert [file.sha256 for file in model.data[elsewhere].members.values()] == [sha256(ONE)]


def test_the_chosen_range_follows_the_folder(site):
    folder(site, a=ONE).start()
    site.until("a", state="ready")
    site.drop("s/b.npz", TWO)
    site.eventually(lambda: site.manifest("a")["inputs"][0]["range"]["opt"][1] == 700)
    assert site.manifest("a")["inputs"][0]["range"]["min"][1] <= 3
