import pytest

from laneway.core.request import Call, Request
from laneway.policy.classify import Classifier
from tests.support.fleets import configure


class Callers:
    def __init__(self):
        self.classifier = Classifier(configure("gpu"))
        self.open = []

    def call(self, now, count=1, user="u", **fields):
        """Opens calls, and returns the class of the last."""
        call = Call(request=Request(model="m"), streaming=True, user=user, **fields)
        for _ in range(count):
            self.open.append(self.classifier.classify(call, None, now))
            self.classifier.opened(self.open[-1], now)
        return self.open[-1].latency_class

    def close_all(self, now):
        while self.open:
            self.classifier.closed(self.open.pop(), now)


@pytest.fixture
def callers():
    return Callers()


def test_a_script_becomes_batch_in_seconds_and_is_normal_again_once_it_stops(callers):
    assert callers.call(0, count=40) == callers.call(5) == "interactive"
    assert callers.call(11) == "batch"
    assert callers.call(11, user="someone else") == "interactive"
    callers.close_all(12)
    assert callers.call(12) == "interactive"


def test_hundreds_of_calls_at_once_are_a_script_at_once(callers):
    assert callers.call(0, count=200) == "batch"


def test_a_script_that_works_in_waves_is_noticed(callers):
    for start in range(0, 20, 4):
        last = callers.call(start, count=50)
        callers.close_all(start + 3.9)
    assert last == "batch"


def test_an_agents_short_fan_outs_are_never_demoted(callers):
    for start in range(0, 300, 20):
        assert callers.call(start, count=60) == callers.call(start + 6) == "interactive"
        callers.close_all(start + 8)


def test_a_busy_front_end_behind_one_key_is_never_demoted(callers):
    callers.call(0, count=1000, user="")
    for n in range(1000):
        callers.call(0, user=f"person-{n}")
    assert callers.call(60, user="") == callers.call(60, user="person-1") == "interactive"
    callers.close_all(61)
    floods = callers.classifier._floods
    assert floods._active == floods._idle == {}


def test_labelled_calls_are_neither_counted_nor_demoted(callers):
    callers.call(0, count=200, declared_class="batch")
    assert callers.call(60) == "interactive"
    callers.call(60, count=200)
    assert callers.call(61, declared_class="interactive") == "interactive"
