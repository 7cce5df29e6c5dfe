"""The sections that assign classes to requests: `rules` and `flood`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from laneway.core.durations import Duration, PositiveDuration
from laneway.core.section import AnyOf, Section, Tag, Tags


def _as_typed(value: Any) -> Any:
    """Turns YAML's booleans back into text, because a caller's metadata is all text."""
    if isinstance(value, list):
        return [_as_typed(each) for each in value]
    return str(value).lower() if isinstance(value, bool) else value


class Span(Section):
    """A range that includes both of its ends."""

    min: int = Field(0, ge=0)
    max: int = Field(2**31, ge=0)

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


class Condition(Section):
    """A request matches if it matches every key that is set. A list matches any of its values."""

    tenant: AnyOf | None = None
    model: AnyOf | None = None
    user: AnyOf | None = None
    streaming: bool | None = None
    metadata: dict[str, Annotated[AnyOf, BeforeValidator(_as_typed)]] = {}
    prompt_tokens: Span | None = None
    features: Tags | None = None

    def has_only(self, key: str) -> bool:
        """Whether the condition sets no key other than `key`."""
        return self.model_fields_set <= {key}


class Rule(Section):
    when: Condition = Condition()
    latency_class: Tag | None = Field(None, alias="class")
    ttft_s: PositiveDuration | None = Field(None, alias="ttft")
    tpot_s: PositiveDuration | None = Field(None, alias="tpot")
    require: Tags = ()

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if not (self.latency_class or self.ttft_s or self.tpot_s or self.require):
            raise ValueError("a rule needs `class`, `ttft`, `tpot` or `require`")
        return self


class FloodSettings(Section):
    """The thresholds at which a user is treated as a script, whose calls are then `batch`."""

    open_calls: int = Field(32, ge=2)
    sustained_s: Duration = Field(10.0, alias="sustained")
