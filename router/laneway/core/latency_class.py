"""A latency class: a target, and the backends on which to keep it."""

import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from laneway.core.durations import Duration, PositiveDuration
from laneway.core.section import Section, Tags, as_lower_case

# With no `max_wait`, a request that will be late anyway is held this long past its target.
DEFAULT_OVERTIME_S = 8.0


class LatencyClass(Section):
    """A latency target, and the backends on which to keep it."""

    priority: int = 50
    ttft_s: PositiveDuration | None = Field(None, alias="ttft")
    tpot_s: PositiveDuration | None = Field(None, alias="tpot")
    prefer: Tags = ()
    spill: Tags = ()
    require: Tags = ()
    pick: Annotated[Literal["cheapest", "fastest"], BeforeValidator(as_lower_case)] = "cheapest"
    preemptible: bool = False
    hedge: bool = False
    ttft_s_per_1k_tokens: Duration = Field(0.0, alias="ttft_per_1k_tokens")
    max_wait_s: Duration | None = Field(None, alias="max_wait")
    min_share: float = Field(0.0, ge=0, le=1)

    def changed(self, **changes: Any) -> "LatencyClass":
        """Returns a copy with other values. Unlike `model_copy`, it drops what is cached."""
        values = {name: getattr(self, name) for name in LatencyClass.model_fields}
        return LatencyClass.model_construct(**values | changes)

    def with_targets(self, ttft_s: float | None, tpot_s: float | None) -> "LatencyClass":
        return self.changed(ttft_s=ttft_s or self.ttft_s, tpot_s=tpot_s or self.tpot_s)

    def ttft_for(self, prompt_tokens: float) -> float:
        """Returns the TTFT target for a prompt of this size. Infinite if there is none."""
        return (self.ttft_s or math.inf) + self.ttft_s_per_1k_tokens * prompt_tokens / 1000

    @cached_property
    def longest_wait_s(self) -> float:
        if self.max_wait_s is not None:
            return self.max_wait_s
        return (self.ttft_s or math.inf) + DEFAULT_OVERTIME_S

    @model_validator(mode="after")
    def _has_a_whole_target(self) -> Self:
        if self.tpot_s and not self.ttft_s:
            raise ValueError("`tpot` needs `ttft`, from which its deadlines are counted")
        return self
