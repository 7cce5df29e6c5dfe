"""Finds the rules that match a call, without going over all of them."""

from collections.abc import Sequence

from laneway.config.rules import Condition, Rule
from laneway.config.tenants import Tenant
from laneway.core.request import Call

_ANY = ("any", "")


class RuleIndex:
    """Indexes each rule by the values of one key of its `when`."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._numbers: dict[tuple[str, ...], list[int]] = {}
        for number, rule in enumerate(rules, start=1):
            for key in _keys_of(rule.when):
                self._numbers.setdefault(key, []).append(number)

    def matching(
        self, call: Call, tenant: Tenant | None, prompt_tokens: int
    ) -> list[tuple[int, Rule]]:
        """Returns the rules that match, in the file's order, each with its number."""
        keys: list[tuple[str, ...]] = [_ANY, ("user", call.user)]
        keys.append(("tenant", tenant.name if tenant else ""))
        keys += (("model", name) for name in (call.request.model, *call.virtual_models))
        keys += (("metadata", *pair) for pair in call.metadata.items())
        numbers = sorted({number for key in keys for number in self._numbers.get(key, ())})
        numbered = ((number, self._rules[number - 1]) for number in numbers)
        return [each for each in numbered if _matches(each[1].when, call, tenant, prompt_tokens)]


def _keys_of(when: Condition) -> list[tuple[str, ...]]:
    for name, values in (("tenant", when.tenant), ("user", when.user)):
        if values is not None:
            return [(name, value) for value in values]
    for name, values in when.metadata.items():
        return [("metadata", name, value) for value in values]
    return [_ANY] if when.model is None else [("model", name) for name in when.model]


def _matches(when: Condition, call: Call, tenant: Tenant | None, prompt_tokens: int) -> bool:
    size = when.prompt_tokens
    return (
        (when.tenant is None or (tenant is not None and tenant.name in when.tenant))
        and (
            when.model is None
            or not when.model.isdisjoint((call.request.model, *call.virtual_models))
        )
        and (when.user is None or call.user in when.user)
        and (when.streaming is None or call.streaming == when.streaming)
        and (size is None or size.min <= prompt_tokens <= size.max)
        and (when.features is None or not call.request.features.isdisjoint(when.features))
        and all(call.metadata.get(key) in values for key, values in when.metadata.items())
    )
