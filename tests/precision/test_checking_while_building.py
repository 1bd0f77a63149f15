"""The gate checks a converted graph while it is compiled, if the host has room for both."""

from tests.precision import graphs

FP16 = '[build]\nprecision = "fp16"\n'


def start(site, valve, jobs, model):
    site.configure(f"[workers]\njobs = {jobs}\n{FP16}{valve.target}")
    valve.hold()
    site.start().drop("a.onnx", model)
    site.eventually(valve.started)


def has_been_checked(site):
    return any(site.state.glob("jobs/*/check_graph-*/result.json"))


def test_the_check_does_not_wait_for_the_builder(site, valve):
    start(site, valve, 2, graphs.dense_model())
    site.eventually(lambda: has_been_checked(site))
    assert site.row("a")["state"] == "building"
    valve.release()
    site.until("a", state="ready")
    assert len(valve.started()) == 1


def test_with_room_for_one_job_the_check_comes_first(site, valve):
    start(site, valve, 1, graphs.dense_model())
    assert has_been_checked(site)
    valve.release()
    site.until("a", state="ready")


def test_the_build_of_a_graph_that_overflows_gives_way_to_that_of_its_cure(site, valve):
    start(site, valve, 2, graphs.overflowing_model())
    site.eventually(lambda: len(valve.started()) == 2)
    valve.release()
    site.until("a", state="ready")
    assert "product" in site.manifest("a")["kept_fp32"]
    assert (site.builds_started, len(valve.started())) == (1, 2)
