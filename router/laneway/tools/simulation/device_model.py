"""The settings of a modelled server."""

from typing import Literal

from pydantic import Field

from laneway.core.durations import Duration
from laneway.core.section import Section


class Fault(Section):
    """A spell in which a device drops every connection, or holds them all and sends nothing."""

    kind: Literal["crash", "hang"] = "crash"
    at_s: Duration = Field(alias="at")
    lasts_s: Duration = Field(alias="lasts")


class DeviceModel(Section):
    """A step takes `step`, plus its prefill, plus a time for each sequence and context token."""

    step_s: Duration = Field(alias="step", gt=0)
    prefill_tokens_per_s: float = Field(gt=0)
    per_sequence_s: Duration = Field(alias="per_sequence")
    per_1k_context_s: Duration = Field(0.0, alias="per_1k_context")
    #: The cost of attention. For every this many tokens of context beyond `SHORT_CONTEXT_TOKENS`, a
    #: token's prefill costs as much as one more token.
    attention_tokens: int = Field(50_000, ge=1)
    chunk_tokens: int = Field(2048, ge=1)
    slots: int = Field(256, ge=1)
    kv_tokens: int = Field(ge=1)
    prefix_cache: bool = True
    #: Host memory that keeps a copy of each cached prompt, and how fast one comes back from there.
    host_tokens: int = Field(0, ge=0)
    reload_tokens_per_s: float = Field(300_000, gt=0)
    #: How fast it fetches a prompt's KV cache from a prefill engine.
    transfer_tokens_per_s: float = Field(100_000, gt=0)
    #: The number of identical data-parallel ranks, and whether they step together.
    ranks: int = Field(1, ge=1, le=64)
    lockstep: bool = False
    latency_s: Duration = Field(0.002, alias="latency")
    #: The latency's spread, as the sigma of a log-normal distribution.
    latency_spread: float = Field(0.0, ge=0, le=3)
    #: Each request gets a device of its own, as at a large provider.
    device_per_request: bool = False
    tokens_per_minute: int | None = Field(None, ge=1)
    #: The standard deviation of a step's time, as a share of it.
    jitter: float = Field(0.03, ge=0, le=1)
    faults: tuple[Fault, ...] = Field((), max_length=100)

    def fault_at(self, now: float) -> Fault | None:
        for fault in self.faults:
            if fault.at_s <= now < fault.at_s + fault.lasts_s:
                return fault
        return None
