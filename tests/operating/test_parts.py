"""A delivery of an encoder and its decoder, of which one is not fit to be published."""

import numpy as np

from tests.harness.models import scale_model
from tests.operating.steps import serves
from tests.scenarios.test_interface_changes import renamed

ENCODER, DECODER = "w/encoder_model", "w/decoder_model"


def test_a_part_is_held_while_another_of_its_delivery_has_failed_or_is_held(site):
    def deliver(encoder, decoder):
        site.drop(f"{DECODER}.onnx", decoder)
        site.drop(f"{ENCODER}.onnx", scale_model(encoder))

    def have(encoder, decoder):
        return serves(site, ENCODER, scale_model(encoder)) and serves(site, DECODER, decoder)

    deliver(1, scale_model(2))
    site.once()
    deliver(3, scale_model(np.nan))
    site.once(expect=1)
    assert have(1, scale_model(2))
    assert (
        f"{DECODER}, which came with it, has failed"
        in site.start().until(ENCODER, held=True)["reason"]
    )

    site.drop(f"{DECODER}.onnx", renamed())
    site.until(ENCODER, held_for=["part"], reason=lambda why: "it, is held" in (why or ""))
    assert have(1, scale_model(2))
    site.trtd("accept", DECODER)
    site.wait()
    assert have(3, renamed())

    deliver(1, scale_model(np.nan))
    site.until(ENCODER, held=True)
    site.trtd("accept", ENCODER)
    assert have(1, renamed())
