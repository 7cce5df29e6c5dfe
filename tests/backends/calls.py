"""Calls an adapter with no gateway around it."""

from msgspec.structs import replace

from laneway.adapter import Receiver
from laneway.core.choices import join_deltas
from laneway.core.request import build_embedding_request, build_request
from laneway_backends.wire.connection import ReadState
from laneway_backends.wire.reply import ReplyReader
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


def read_reply(pieces, status=200, headers=None, choice_count=1):
    """Reads a reply with no sockets, and returns its output and its finish."""
    kept = Kept()
    reader = ReplyReader(kept, choice_count)
    reader.head(status, headers or {})
    for piece in pieces:
        if reader.body(piece) is ReadState.DONE:
            break
    finish = reader.finish()
    return kept.output, finish


def chat(messages=HI, parameters=None, **fields):
    return replace(build_request("m", messages, None, None, parameters or {}), **fields)


def embedding(inputs=("a", "b"), **parameters):
    return build_embedding_request("m", list(inputs), parameters)
