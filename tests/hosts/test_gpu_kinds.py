"""Which GPUs a target takes, and what happens to its engines when they change."""

import textwrap
from dataclasses import replace

from tests.harness.models import scale_model
from tests.standins.host import A100, L4, ORIN, T4, MigSlice
from tests.standins.interpreter import Interpreter

TWIN = replace(A100, uuid=A100.uuid.replace("a1", "a2"))


def test_engines_follow_the_kind_of_gpu_and_not_its_place(site, host, classic):
    site.drop("a.onnx", scale_model())
    site.start().until("a", state="ready")
    on_a100 = site.entry("a")

    host.set(gpus=[L4, TWIN])
    site.trtd("audit")
    assert (site.target()["gpu"], site.builds_started) == (A100.name, 1)

    advice = site.trtd("doctor").stdout.partition("No target builds for NVIDIA L4. Add:\n")[2]
    lines = [line for line in advice.splitlines() if line.startswith("    ")]
    site.configure(classic.target() + textwrap.dedent("\n".join(lines)))
    site.trtd("reload")
    site.until("a", "l4", state="ready")
    assert classic.calls("build")[-1].visible_devices == L4.uuid
    assert site.manifest("a", "l4")["recipe"]["host"]["capability"] == 89
    assert site.entry("a") == on_a100

    classic.misbehave(hold_builds=True)
    host.set(gpus=[T4, L4])
    site.trtd("wait", "--usable", "--timeout", "0.1s", expect=1)
    row = site.until("a", state="building", serving="stale", loadable=False)
    assert f"gpu {A100.name} -> {T4.name}" in row["reason"]
    classic.release()
    site.until("a", state="ready")
    assert site.manifest("a")["built_with"]["gpu"] == T4.name

    host.set(gpus=[A100, L4])
    site.wait()
    assert (site.entry("a"), site.builds_started) == (on_a100, 3)


def test_a_mig_slice_is_a_kind_of_its_own(site, host, classic):
    small, large = MigSlice("MIG-1"), MigSlice("MIG-3", "3g.20gb", 42, 20 << 30)
    host.set(gpus=[replace(A100, mig=[small, large]), TWIN])
    site.configure(classic.target(gpus=[large.uuid]) + classic.target("whole", gpus=[1]))
    site.drop("a.onnx", scale_model())

    assert site.once() == 2
    assert {call.visible_devices for call in classic.calls()} == {large.uuid, TWIN.uuid}
    assert site.manifest("a")["recipe"]["host"]["mig"] == "3g.20gb"
    assert "mig" not in site.manifest("a", "whole")["recipe"]["host"]
    assert f"No target builds for {A100.name} MIG 1g.5gb" in site.trtd("doctor").stdout


def test_jetson_modules_are_told_apart_without_nvml(site, host, tmp_path):
    site.configure(Interpreter(tmp_path / "env", pycuda=True).target())
    host.set(driver="540.4.0", gpus=[ORIN], fault="no_nvml")
    site.drop("a.onnx", scale_model())
    site.start().until("a", state="ready")
    manifest = site.manifest("a")
    assert (site.target()["gpu"], site.target()["driver_version"]) == ("Orin", "CUDA 12.2")
    assert (manifest["recipe"]["host"]["multiprocessors"], manifest["verified"]) == (16, "outputs")

    site.trtd("pause")
    host.set(gpus=[replace(ORIN, sm_count=8)], fault="no_nvml")
    assert "multiprocessors 16 -> 8" in site.trtd("audit", expect=1).stderr


def test_gpus_that_are_hidden_from_trtd_are_left_alone(site, host, classic):
    host.set(gpus=[replace(T4, denied=True), A100, L4])

    def seen():
        report = site.trtd("doctor").stdout
        return [gpu.name for gpu in (T4, A100, L4) if gpu.uuid in report]

    assert seen() == [A100.name, L4.name]
    site.env["CUDA_VISIBLE_DEVICES"] = L4.uuid[:12]
    assert seen() == [L4.name]


def test_real_rtx_adds_a_turing_gpu_to_its_capabilities_unless_told_which(site, host):
    def capability_mask(model):
        [plan] = site.engines.glob(f".store/entries/{site.row(model)['key']}/*/model.engine")
        return int.from_bytes(plan.read_bytes()[32:40], "little")

    host.set(gpus=[T4], driver="580.65.06")
    for name in ("any", "ada"):
        site.drop(f"{name}.onnx", scale_model())
    site.drop("ada.toml", '[build]\ncompute_capabilities = ["8.9"]')
    site.start().until("ada", state="ready", loadable=False)
    # The real library cannot run it on the stand-in driver, so it is stored and waits.
    site.until("any", state="waiting", reason=lambda why: "cudaError 36" in (why or ""))
    assert (capability_mask("any"), capability_mask("ada")) == (0b111111, 0b1000)
