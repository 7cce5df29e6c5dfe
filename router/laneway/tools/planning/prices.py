"""The price list: what can be bought, and what a fleet must achieve. It reads no file."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from laneway.config.schema import Config
from laneway.core.latency_class import LatencyClass
from laneway.core.prices import Price
from laneway.core.section import Section, Tag, did_you_mean, plain_keys, problems_at

#: A `prefill` unit is a GPU server that only prefills, for the `gpu` units.
KINDS = ("gpu", "tpu", "lpu", "prefill")
PREFILL = "prefill"
#: The one kind that is bought as a provider's quota.
HOSTED = "lpu"
# A key with all of its entries commented out is read by YAML as null.
_OR_NOTHING = BeforeValidator(lambda given: {} if given is None else given)


def _share(value: Any) -> float:
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise ValueError(f"{value!r} is not a share; write it as in 99% or 0.99")
    return round(share, 10)


class UnitPrice(Price):
    """The price of one unit, which is one modelled device."""

    max_units: int = Field(16, ge=1, le=64)

    @model_validator(mode="after")
    def _has_a_price(self) -> Self:
        if not (self.per_hour or self.metered):
            raise ValueError("give `per_hour`, `input_per_mtok` or `output_per_mtok` above 0")
        if max(self.per_hour, self.input_per_mtok, self.output_per_mtok) > 1e6:
            raise ValueError("a price may be at most $1,000,000")
        return self


class PriceList(Section):
    prices: Annotated[dict[str, UnitPrice], BeforeValidator(plain_keys)] = Field(min_length=1)
    classes: Annotated[dict[Tag, LatencyClass], Config.model_fields["classes"], _OR_NOTHING] = {}
    on_target: Annotated[float, BeforeValidator(_share)] = 0.99
    bulk_tokens_per_s: int = Field(0, ge=0, le=1_000_000)

    @field_validator("prices")
    @classmethod
    def _in_order(cls, prices: dict[str, UnitPrice]) -> dict[str, UnitPrice]:
        for kind in prices:
            if kind not in KINDS:
                raise problems_at(((kind,), f"unknown hardware; {did_you_mean(kind, KINDS)}"))
        if PREFILL in prices and "gpu" not in prices:
            raise problems_at(((PREFILL,), "prefill units need `gpu` units to write the replies"))
        if PREFILL in prices and prices[PREFILL].metered:
            raise problems_at(((PREFILL,), "a prefill unit is paid for only by the hour"))
        return {kind: prices[kind] for kind in KINDS if kind in prices}

    @model_validator(mode="after")
    def _fits_a_planned_fleet(self) -> Self:
        if self.bulk_tokens_per_s and self.classes["batch"].ttft_s:
            cause = "bulk work is sent as this class, so it can have no target"
            raise problems_at((("classes", "batch", "ttft"), cause))
        words = sorted({*KINDS, "owned", "hosted"} - {PREFILL})
        for name, latency_class in self.classes.items():
            for key in ("prefer", "spill", "require"):
                for word in getattr(latency_class, key):
                    if word not in words:
                        cause = f"a planned fleet has no {word!r}; {did_you_mean(word, words)}"
                        raise problems_at((("classes", name, key), cause))
        return self
