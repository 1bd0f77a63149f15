"""A second target, as in an upgrade of TensorRT, beside an export that names none."""

from tests.harness.models import scale_model


def test_an_export_stays_with_the_default_target(site):
    export = '[[exports]]\nkind = "triton"\nrepository = "triton"\nallow_rtx = true\n'
    site.configure(f"{export}[targets.next]\nbuild.tf32 = false\n[targets.default]\n")
    site.drop("a.onnx", scale_model())
    site.once()

    (plan,) = site.root.glob("triton/a/*/model.plan")
    assert (
        plan.read_bytes() == site.engine("a").read_bytes() != site.engine("a", "next").read_bytes()
    )
