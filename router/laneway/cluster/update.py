"""What a replica broadcasts. Versions meet in a rolling upgrade: only add fields, with defaults."""

from typing import Annotated

from msgspec import Meta, Struct, msgpack

from laneway.scheduling.peers import Share

_Positive = Annotated[float, Meta(gt=0)]


class BucketUpdate(Struct, array_like=True, gc=False):
    unit: str
    window_s: _Positive
    size: _Positive
    level: float
    #: By the sender, since it made the bucket.
    taken: float
    #: Since the provider last gave its own figure. None for a limit of the operator's.
    reported_ago_s: float | None
    #: It changes if a reload makes the bucket afresh, so that `taken` starts again.
    serial: int
    #: The part of `taken` that waits for confirmation.
    pending: float = 0.0


class CapUpdate(Struct, array_like=True, gc=False):
    unit: str
    window_s: float
    reserved: float
    #: By `AUTHOR:SLICE`. An amount only grows, so the largest that is heard is right.
    spent: dict[str, float]
    #: The part of `reserved` that waits for confirmation.
    pending: float = 0.0


class BudgetUpdate(Struct, array_like=True, gc=False):
    buckets: list[BucketUpdate]
    caps: list[CapUpdate]
    paused_s: float


class WantUpdate(Struct, array_like=True, gc=False):
    priority: int
    ttft_s: float
    tpot_s: float | None
    backends: tuple[str, ...]
    lasts_s: float


class ReplicaUpdate(Struct, omit_defaults=True, gc=False):
    """It holds what has changed since the sender's last, unless it is `whole`."""

    sender: str
    number: int
    whole: bool = False
    #: The sender has missed something, and would like a whole one from everybody.
    asks: bool = False
    leaving: bool = False
    shares: dict[str, Share] = {}
    #: By `tenant:NAME`, `tenant:NAME KEY`, `backend:NAME`, or `model:BACKEND MODEL`.
    budgets: dict[str, BudgetUpdate] = {}
    wants: list[WantUpdate] | None = None
    awaited: dict[str, int] | None = None
    #: The seconds of a backend that have been asked of each pool.
    work: dict[str, float] = {}
    #: By a random name: a question's topic and subject, and its answer.
    questions: dict[str, tuple[str, str]] = {}
    answers: dict[str, bytes] = {}
    wants_receipts: bool = False
    #: By peer that asked, the number of its last update that the sender has heard. A whole
    #: update always has the field, which tells peers that they can expect receipts.
    receipts: dict[str, int] | None = None


encode = msgpack.Encoder().encode
decode = msgpack.Decoder(ReplicaUpdate).decode
