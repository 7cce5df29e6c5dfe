"""The checks that span a configuration's sections. Each problem is a path of keys and a cause."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from laneway.config.sections import Sections
from laneway.config.tenants import Tenant
from laneway.config.virtual_models import paths_from, unsound_names
from laneway.core.prices import PRICE_ADVICE
from laneway.core.section import did_you_mean
from laneway.core.settings import unpriced_models

_Keys = tuple[str | int, ...]
_Problem = tuple[_Keys, str]


def find_problems(config: Sections) -> Iterator[_Problem]:
    yield from _repeats(config)
    yield from (unknown := list(_unknown_names(config)))
    yield from _rules_without_target(config)
    yield from _credentials(config)
    yield from _access(config)
    if not unknown:
        yield from _uncounted_spending(config)
    if config.workers not in (1, "auto") and config.runs_an_engine():
        cause = "each worker would start its own engine; run the engine yourself, and set its `url`"
        yield ("workers",), cause


def _repeats(config: Sections) -> Iterator[_Problem]:
    for section in ("backends", "tenants", "trainers"):
        first: dict[str, int] = {}
        for number, entry in enumerate(getattr(config, section)):
            if first.setdefault(name := entry.name.lower(), number) != number:
                yield (section, number, "name"), f"the name {name!r} is used twice"


def _unknown_names(config: Sections) -> Iterator[_Problem]:
    tenants = {tenant.name for tenant in config.tenants}
    backends = {backend.name.lower() for backend in config.backends}
    listed, lists_all = config.listed_models(), config.lists_every_model()
    for name, problem in unsound_names(config.models, listed, lists_all):
        yield ("models", name), problem
    models = listed if lists_all else None
    has_patterns = any("*" in name for name in config.models)
    names = listed | config.models.keys() if lists_all and not has_patterns else None
    for number, rule in enumerate(config.rules):
        at = "rules", number
        yield from _unknown((*at, "class"), "class", [rule.latency_class], config.classes)
        yield from _unknown((*at, "when", "tenant"), "tenant", rule.when.tenant, tenants)
        yield from _unknown((*at, "when", "model"), "model", rule.when.model, names)
    for number, tenant in enumerate(config.tenants):
        at = "tenants", number
        yield from _unknown((*at, "max_class"), "class", [tenant.max_class], config.classes)
        yield from _unknown((*at, "models"), "model", tenant.models, names)
    for number, trainer in enumerate(config.trainers):
        at, shared = ("trainers", number), trainer.shares_gpus_with
        yield from _unknown((*at, "shares_gpus_with"), "backend", shared, backends)
        yield from _unknown((*at, "models"), "model", trainer.models, models)


def _unknown(
    at: _Keys, kind: str, names: Iterable[str | None] | None, known: Collection[str] | None
) -> Iterator[_Problem]:
    """Yields a problem for each name that is not `known`, unless `known` is None."""
    if names and known is not None:
        for name in sorted({name for name in names if name is not None and name not in known}):
            yield at, f"no {kind} {name!r}; {did_you_mean(name, known)}"


def _rules_without_target(config: Sections) -> Iterator[_Problem]:
    for number, rule in enumerate(config.rules):
        given = config.classes.get(rule.latency_class or "")
        if (rule.ttft_s or rule.tpot_s) and given and not given.ttft_s:
            cause = f"class {rule.latency_class} has no target for a rule to change"
            yield ("rules", number, "class"), cause


def _credentials(config: Sections) -> Iterator[_Problem]:
    holders: dict[str, str] = {}
    for number, tenant in enumerate(config.tenants):
        at = "tenants", number
        own = tenant.api_key_env, tenant.api_key_file, tenant.claims, tenant.certificate
        if not (any(own) or config.admin):
            needed = "`api_key_env`, `api_key_file`, `claims` or `certificate`"
            yield at, f"a tenant needs {needed}, or `admin` to issue keys"
        if tenant.claims and not config.jwt:
            yield (*at, "claims"), "add `jwt`, with the `issuer` and `audience` of the tokens"
        if tenant.certificate and not (config.tls and config.tls.client_ca):
            yield (*at, "certificate"), "add `tls.client_ca`, so that callers send certificates"
        for name in sorted(tenant.certificate):
            if (holder := holders.setdefault(name, tenant.name)) != tenant.name:
                yield (*at, "certificate"), f"tenant {holder} already has the name {name!r}"
    if config.jwt and not config.tenants:  # With no tenants, no call is asked for a token.
        yield ("jwt",), "add a tenant with `claims`, to choose which tokens are accepted"


def _access(config: Sections) -> Iterator[_Problem]:
    if config.tenants and config.allow_anonymous:
        cause = "with tenants, every call needs a key; remove `tenants` or `allow_anonymous`"
        yield ("allow_anonymous",), cause
    if config.tenants or config.allow_anonymous:
        return
    for port_name, address in config.listen:
        tls = config.tls
        # Off loopback, the admin port shows data about callers only to the admin key.
        is_guarded = tls and tls.client_ca and port_name in {*tls.doors, "admin"}
        if not (address.is_loopback or is_guarded or (port_name == "admin" and config.admin)):
            cause = (
                f"{address} is reachable from other machines, and no key would be asked for; "
                "add `tenants`, or `allow_anonymous: true` to let anyone call"
            )
            yield ("listen", port_name), cause


def _uncounted_spending(config: Sections) -> Iterator[_Problem]:
    """Finds the hosted models with no price that a tenant with a cap in dollars can reach."""
    required: dict[str, set[str]] = defaultdict(set)
    for rule in config.rules:
        for name in (rule.when.tenant or [""]) if rule.when.has_only("tenant") else ():
            required[name].update(rule.require)
    # Tenants with the same requirements and models are checked only once.
    capped = {
        (frozenset(required[t.name] | required[""] | {*t.require}), _reach(t, config)): t
        for t in config.tenants
        if t.limits.caps_dollars
    }
    for number, backend in enumerate(config.backends):
        unpriced = unpriced_models(backend) if "hosted" in backend.tags else []
        for (require, reach), tenant in capped.items() if unpriced else ():
            models = [model for model in unpriced if reach is None or model in reach]
            if models and require <= backend.tags:
                cause = (
                    f"{models[0]} lacks a price for input or output here, so tenant "
                    f"{tenant.name}'s cap in dollars would not count it in full; {PRICE_ADVICE}"
                )
                yield ("backends", number), cause
                break


def _reach(tenant: Tenant, config: Sections) -> frozenset[str] | None:
    """Returns the served models that a tenant can reach, or None if it can reach any."""
    if tenant.models is None:
        return None
    names = [*tenant.models, *(name for name in config.models if "*" in name)]
    return frozenset(path[-1] for name in names for path in paths_from(config.models, (name,)))
