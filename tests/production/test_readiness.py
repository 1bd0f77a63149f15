"""`/readyz` says whether this host serves, whatever else is wrong."""

from tests.harness.models import scale_model
from tests.harness.namespace import fill
from tests.harness.site import PATIENCE
from tests.production.test_metrics import free_port, get, listen
from trtd.control.client import ask
from trtd.control.messages import Status
from trtd.status.report import Report


def test_a_lost_engine_counts_and_is_built_again_and_a_junk_file_does_not_count(site):
    site.configure(listen(port := free_port()), rescan="1h")
    site.drop("junk.onnx", "not a model")
    site.start().until("junk", state="failed")
    assert get(port, "/readyz")[0] == 503
    for name, factor in (("a", 2), ("b", 3)):
        site.drop(f"{name}.onnx", scale_model(factor, (1, 4)))
    site.wait("a", "b")
    assert [get(port, f"/readyz{query}")[0] for query in ("", "?model=junk")] == [200, 503]

    site.trtd("pause")
    site.drop("new.onnx", scale_model(4, (1, 4)))
    site.until("new", state="queued")
    assert [get(port, f"/readyz{query}")[0] for query in ("", "?model=*")] == [200, 503]
    site.engine("a").unlink()
    status, body = get(port, "/readyz")
    assert (status, "model.engine is missing" in body) == (503, True)
    site.trtd("resume")
    site.eventually(lambda: get(port, "/readyz")[0] == 200)
    assert site.engine("a").exists()

    site.drop("a.onnx", "no longer a model")
    site.until("a", state="failed")
    site.link("a").unlink()
    assert get(port, "/readyz")[0] == 503


def test_a_full_state_dir_is_a_problem_and_the_host_stays_ready(site, namespace):
    inside = namespace("mkdir state; mount -t tmpfs -o size=16m tmpfs state")
    site.state = inside.see(site.state)
    site.configure(listen(port := free_port()), rescan="0.3s")
    site.drop("a.onnx", scale_model(2, (1, 4)))
    site.start(prefix=inside.prefix).until("a", state="ready")

    fill(site.state / "ballast", 0)
    ask(site.state, Status(refresh=True), Report, PATIENCE)
    assert get(port, "/readyz") == (200, "ok\n")
    site.eventually(lambda: "is full" in str(site.status()["problems"]))
    site.stop()
    site.start(prefix=inside.prefix).until("a", state="ready")
    assert get(port, "/readyz") == (200, "ok\n")
