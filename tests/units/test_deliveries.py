import pytest

from trtd.controller import deliveries
from trtd.store.versions import Version

DAY = 86400


@pytest.mark.parametrize(
    ("encoder", "decoder", "expected"),
    [
        ([0, 10], [1, 11, 20], ["00", "11", "12"]),
        ([0, 10, 20], [1, 11], ["00", "11", "21"]),
        ([0, 20], [1, 10, 21], ["00", "01", "12"]),
        ([0, 2], [1, 300], ["00", "11"]),  # One part took long to copy.
        ([0, DAY], [1, 2 * DAY], ["00", "10", "11"]),
        ([DAY, 0], [DAY - 1], ["00", "10"]),  # The clock was set back.
    ],
)
def test_parts_that_came_together_are_one_delivery(encoder, decoder, expected):
    times = {"encoder": encoder, "decoder": decoder}
    arrivals = {
        part: [Version(str(n), "", at) for n, at in enumerate(each)] for part, each in times.items()
    }
    states = deliveries.states_of(arrivals)
    assert [state["encoder"].id + state["decoder"].id for state in states] == expected


def test_only_the_parts_of_one_export_are_a_family():
    families = [
        ["resnet"],
        ["t5/decoder_model", "t5/decoder_with_past_model", "t5/encoder_model"],
        ["t5/classifier"],
        ["vlm/decoder_model", "vlm/embed_tokens", "vlm/vision_encoder"],
        ["base-decoder", "base-encoder"],
        ["tiny-decoder", "tiny-encoder"],
    ]
    found = deliveries.families([model for family in families for model in family])
    assert sorted(found) == sorted(families)
