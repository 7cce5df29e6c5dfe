"""Finds rules that can never take effect, by trying them on the calls that they would match."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

from laneway.config.rules import Condition, Rule
from laneway.config.schema import Config
from laneway.config.tenants import Tenant
from laneway.core.request import Call, Request
from laneway.policy.rules import RuleIndex

#: A rule that needs more example calls than this is assumed to be reachable.
MAX_EXAMPLES = 2000

_Example = tuple[Call, Tenant | None, int]


def unreachable_rules(config: Config) -> Iterator[str]:
    examples, index = _Examples(config), RuleIndex(config.rules)
    for number, rule in enumerate(config.rules, start=1):
        hiding = partial(_hiding, index, number)
        if not next(examples.of(rule.when), None):
            yield f"rule {number} can match no request"
        elif rule.latency_class and (others := hiding(examples.of(rule.when), _sets_a_class)):
            yield f"rule {number} never sets a class: all that it matches goes to rule {others}"
        elif (rule.ttft_s or rule.tpot_s) and (
            others := hiding(examples.of(rule.when), partial(_sets_a_target, rule.latency_class))
        ):
            yield f"rule {number} never sets a target: all it matches goes to rule {others}"


def _sets_a_class(rule: Rule) -> bool:
    return bool(rule.latency_class)


def _sets_a_target(class_name: str | None, rule: Rule) -> bool:
    return bool(rule.ttft_s or rule.tpot_s) and rule.latency_class in (None, class_name)


def _hiding(
    index: RuleIndex, number: int, examples: Iterable[_Example], is_rival: Callable[[Rule], bool]
) -> str:
    """Returns the numbers of the earlier rules that together take every example, or ""."""
    winners = set()
    for tried, example in enumerate(examples):
        winner = next((n for n, rule in index.matching(*example) if is_rival(rule)), number)
        if winner >= number or tried == MAX_EXAMPLES:
            return ""
        winners.add(winner)
    return " or ".join(map(str, sorted(winners)))


class _Examples:
    """Builds the smallest calls that match a condition. They match the fewest other rules."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._tenants = {tenant.name: tenant for tenant in config.tenants}
        names = config.listed_models() | config.models.keys()
        self._served = names if config.lists_every_model() else {""}
        spans = (rule.when.prompt_tokens for rule in config.rules)
        self._edges = {span.max + 1 for span in spans if span}

    def of(self, when: Condition) -> Iterator[_Example]:
        least, most = (span.min, span.max) if (span := when.prompt_tokens) else (0, 2**31)
        sizes = {size for size in (least, *self._edges) if least <= size <= most}
        for name in (self._tenants or [""]) if when.tenant is None else when.tenant:
            tenant = self._tenants.get(name)
            allowed = tenant.models if tenant and not self._config.models else None
            models = when.model if when.model is not None else allowed or self._served
            choices: list[Iterable[Any]] = [
                models if allowed is None else models & allowed,
                [""] if when.user is None else when.user,
                [True, False] if when.streaming is None else [when.streaming],
                sizes,
                [()] if when.features is None else [(name,) for name in when.features],
                *when.metadata.values(),
            ]
            for model, user, streaming, size, features, *values in product(*choices):
                request = Request(model=model, features=frozenset(features))
                metadata = dict(zip(when.metadata, values, strict=True))
                call = Call(request=request, streaming=streaming, user=user, metadata=metadata)
                yield call, tenant, size
