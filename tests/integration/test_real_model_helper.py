"""The README's download is skipped only where the Hub itself cannot list the model."""

from tests.helpers import real_model


def test_a_hub_that_lists_the_model_gives_no_reason_to_skip(stand_in):
    ask = real_model.why_it_cannot_be_listed.__wrapped__
    stand_in.publish(real_model.NAME, {"config.json": b"{}"})
    assert ask() is None
    stand_in.status = 404
    assert "answers 404" in ask()
