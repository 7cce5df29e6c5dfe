"""The messages that replicas broadcast. For rolling upgrades, only add fields, with defaults."""

from typing import Annotated

from msgspec import Meta, Struct, msgpack

from laneway.scheduling.peers import Share

_Positive = Annotated[float, Meta(gt=0)]


class BucketUpdate(Struct, array_like=True, gc=False):
    unit: str
    window_s: _Positive
    size: _Positive
    level: float
    #: The amount that the sender has taken since it created the bucket.
    taken: float
    #: The age of the provider's last figure, or None for a limit that the operator has set.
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
    """The changes since the sender's last update, or its full state if `whole` is set."""

    sender: str
    number: int
    whole: bool = False
    #: The sender has missed an update, and asks every peer for a whole one.
    asks: bool = False
    leaving: bool = False
    shares: dict[str, Share] = {}
    #: By `tenant:NAME`, `tenant:NAME KEY`, `backend:NAME`, or `model:BACKEND MODEL`.
    budgets: dict[str, BudgetUpdate] = {}
    wants: list[WantUpdate] | None = None
    awaited: dict[str, int] | None = None
    #: The demand on each pool, in seconds of one backend's time.
    work: dict[str, float] = {}
    #: By a random name: a question's topic and subject, and its answer.
    questions: dict[str, tuple[str, str]] = {}
    answers: dict[str, bytes] = {}
    wants_receipts: bool = False
    #: Maps each peer that asked to the number of its last update that the sender received. A whole
    #: update always has this field, which tells peers that they can expect receipts.
    receipts: dict[str, int] | None = None


encode = msgpack.Encoder().encode
decode = msgpack.Decoder(ReplicaUpdate).decode
