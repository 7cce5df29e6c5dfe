"""Finds rules that can never take effect, by trying them on the calls that they would match."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from laneway.config.schema import Condition, Config, Rule, Tenant
from laneway.core.request import Call, Request
from laneway.policy.classify import matches

#: A rule that needs more examples than this is given the benefit of the doubt.
MAX_EXAMPLES = 2000

_Example = tuple[Call, Tenant | None, int]


def unreachable_rules(config: Config) -> Iterator[str]:
    numbered = list(enumerate(config.rules, start=1))
    for number, rule in numbered:
        earlier = numbered[: number - 1]
        if not next(_examples(rule.when, [], config), None):
            yield f"rule {number} can match no request"
            continue
        classing = [(n, r) for n, r in earlier if r.latency_class]
        if rule.latency_class and (hiding := _hiding(rule, classing, config)):
            yield f"rule {number} never sets a class: all that it matches goes to rule {hiding}"
        elif rule.ttft_s or rule.tpot_s:
            rivals = [
                (n, r)
                for n, r in earlier
                if (r.ttft_s or r.tpot_s) and r.latency_class in (None, rule.latency_class)
            ]
            if hiding := _hiding(rule, rivals, config):
                yield f"rule {number} never sets a target: all it matches goes to rule {hiding}"


def _hiding(rule: Rule, rivals: Sequence[tuple[int, Rule]], config: Config) -> str:
    """The numbers of the rivals that between them match all that the rule does, if they do."""
    edges = [rival.when.prompt_tokens.max + 1 for _, rival in rivals if rival.when.prompt_tokens]
    winners = set()
    for tried, example in enumerate(_examples(rule.when, edges, config)):
        winner = next((n for n, rival in rivals if matches(rival.when, *example)), None)
        if winner is None or tried == MAX_EXAMPLES:
            return ""
        winners.add(winner)
    return " or ".join(map(str, sorted(winners)))


def _examples(when: Condition, edges: Sequence[int], config: Config) -> Iterator[_Example]:
    """No condition asks for something to be absent, so the barest calls are the hardest to hide."""
    least, most = (span.min, span.max) if (span := when.prompt_tokens) else (0, 2**31)
    sizes = {size for size in (least, *edges) if least <= size <= most}
    served = config.listed_models() | config.models.keys() if config.lists_every_model() else {""}
    tenants: Sequence[Tenant | None] = config.tenants
    for tenant in tenants or [None]:
        if when.tenant is not None and not (tenant and tenant.name in when.tenant):
            continue
        allowed = tenant.models if tenant and not config.models else None
        models = when.model if when.model is not None else allowed or served
        choices: list[Iterable[Any]] = [
            [model for model in models if allowed is None or model in allowed],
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
