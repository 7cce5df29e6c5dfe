"""Calls an adapter with no gateway around it."""

from msgspec.structs import replace

from laneway.adapter import Receiver
from laneway.core.choices import join_deltas
from laneway.core.request import build_embedding_request, build_request
from tests.support.rig import HI


class Kept(Receiver):
    def __init__(self):
        self.received, self.limits = [], []

    def deltas(self, deltas):
        self.received += deltas

    def rate_limits(self, limits):
        self.limits += limits

    @property
    def output(self):
        return join_deltas(self.received, 0)


def chat(messages=HI, parameters=None, **fields):
    return replace(build_request("m", messages, None, None, parameters or {}), **fields)


def embedding(inputs=("a", "b"), **parameters):
    return build_embedding_request("m", list(inputs), parameters)
