"""What a model charges for an image is learned from usage, apart from what it charges for text."""

import random
from statistics import mean

import pytest

from laneway.core.events import Usage
from laneway.core.request import build_request, read_prompt
from laneway.scheduling.state.tokens import TokenCounts
from tests.support.media import claiming, image_part, user

MODELS = {
    "fixed": lambda pixels: 576,
    "capped": lambda pixels: min(1600, pixels // 750),
    "by area": lambda pixels: pixels // 784,
}
PHOTO = (3840, 2160)


class Model:
    def __init__(self, name):
        self.counts, self._cost = TokenCounts(), MODELS[name]

    def error(self, *images, text_bytes=80, reported=None, **fields):
        """Returns the share by which a prompt is mispredicted, and then learns from it."""
        parts = [image_part(claiming(*each), **fields) for each in images]
        request = build_request("m", [user("x" * text_bytes, *parts)], None, None, {})
        _, size, media = read_prompt(request)
        real = 8 + text_bytes // 4 + sum(self._cost(width * height) for width, height in images)
        predicted = self.counts.in_prompt(size, media)
        self.counts.learn(size, 0, Usage(reported or real, 1), media)
        return abs(predicted - real) / real


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("most_images", [1, 6])
def test_each_way_of_charging_is_learned(name, most_images):
    model, draw = Model(name), random.Random(1)

    def images():
        sides = [round(2 ** draw.uniform(8, 12)) for _ in range(draw.randint(1, most_images))]
        return [(side, side * 3 // 4) for side in sides]

    errors = [model.error(*images()) for _ in range(300)]
    assert mean(errors[200:]) < 0.1
    assert model.counts.in_prompt(4000) == TokenCounts().in_prompt(4000)


@pytest.mark.parametrize("name", MODELS)
def test_two_requests_teach_a_size(name):
    model = Model(name)
    assert [model.error(PHOTO) < 0.03 for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("reported", [1, 2**31])
@pytest.mark.parametrize("place", range(5))
def test_one_odd_request_never_makes_an_estimate_worse_than_none(reported, place):
    model, untaught = Model("capped"), Model("capped").error(PHOTO)
    errors = [model.error(PHOTO, reported=reported if n == place else None) for n in range(7)]
    assert max(errors) <= untaught
    assert max(errors[4:]) < 0.03


def test_a_model_that_ignores_low_detail_is_learned_apart():
    model = Model("by area")
    for _ in range(2):
        model.error(PHOTO, detail="low")
    assert model.error(PHOTO, detail="low") < 0.03
    assert model.error(PHOTO) == Model("by area").error(PHOTO)


def test_a_long_text_with_a_small_image_teaches_only_about_text():
    model = Model("fixed")
    for _ in range(10):
        model.error((640, 480), text_bytes=200_000, reported=100_000)
    assert model.counts.in_prompt(200_000) == pytest.approx(100_000, rel=0.05)


def test_a_model_that_shrinks_photos_is_not_taken_to_shrink_small_images():
    model = Model("fixed")
    for _ in range(2):
        model.error(PHOTO)
    assert model.error((1024, 768)) < 0.15
