"""Tells an operator, before any traffic, where each class can go."""

from collections.abc import Iterator

from laneway.config.schema import Condition, Config
from laneway.core.settings import BackendSettings, Limits, is_metered
from laneway.policy.lanes import find_tiers


def describe_lanes(config: Config) -> Iterator[str]:
    """A line for each class, under each set of models that are treated alike."""
    by_name = {backend.name: backend for backend in config.backends}
    for (names, require), models in model_groups(config).items():
        for class_name, latency_class in config.classes.items():
            serving = [by_name[name] for name in names]
            lane = find_tiers(latency_class, require.union(latency_class.require), serving)
            tiers = [", ".join(map(_describe, tier)) for tier in lane if tier]
            yield f"{', '.join(models)}: {class_name} -> {'; then '.join(tiers) or 'nowhere'}"
    for name, model in config.models.items():
        total = sum(model.split.values())
        sides = (f"{side} ({100 * weight / total:.3g}%)" for side, weight in model.split.items())
        yield f"{name} -> {'; then '.join(model.fallback) or ' or '.join(sides)}"
    for trainer in config.trainers:
        leaves = " (leaves the network)" if "hosted" in trainer.tags else ""
        yield f"{', '.join(trainer.models)}: fine-tuning -> {trainer.name}{leaves}"
    for owner, words in requirements(config):
        yield f"{owner} keeps its requests to backends that are {' and '.join(words)}"


def model_groups(config: Config) -> dict[tuple[tuple[str, ...], frozenset[str]], list[str]]:
    """Models by their backends, and by what rules require of all their requests."""
    groups: dict[tuple[tuple[str, ...], frozenset[str]], list[str]] = {}
    unlisted = tuple(backend.name for backend in config.backends if not backend.models)

    def add(label: str, model: str, names: tuple[str, ...]) -> None:
        require = frozenset(
            word
            for rule in config.rules
            if rule.when == Condition(model=rule.when.model)
            and model in (rule.when.model or [model])
            for word in rule.require
        )
        groups.setdefault((names, require), []).append(label)

    for model in sorted(config.listed_models()):
        names = tuple(backend.name for backend in config.backends if model in backend.models)
        add(model, model, names)
        if unlisted:
            label = f"{model}, if {' or '.join(unlisted)} lists that very name"
            add(label, model, names + unlisted)
    if unlisted:
        add(f"any other model of {' or '.join(unlisted)}", "", unlisted)
    return groups


def _describe(backend: BackendSettings) -> str:
    notes = [f"a {backend.hardware} pool" if backend.pool else backend.hardware]
    if "hosted" in backend.tags:
        notes.append("leaves the network")
    if is_metered(backend):
        caps = [_describe_caps(backend.limits)]
        for model, own in backend.per_model.items():
            if own.limits.caps_dollars:
                caps.append(f"{_describe_caps(own.limits)} on {model}")
        notes.append("; ".join(filter(None, caps)) or "no spending cap")
    return f"{backend.name} ({', '.join(notes)})"


def _describe_caps(limits: Limits) -> str:
    caps = {"an hour": limits.dollars_per_hour, "a day": limits.dollars_per_day}
    set_caps = [f"${dollars:g} {period}" for period, dollars in caps.items() if dollars is not None]
    return f"at most {' and '.join(set_caps)}" if set_caps else ""


def requirements(config: Config) -> list[tuple[str, tuple[str, ...]]]:
    uses = [(f"rule {n}", rule.require) for n, rule in enumerate(config.rules, start=1)]
    uses += [(f"tenant {tenant.name}", tenant.require) for tenant in config.tenants]
    return [(owner, words) for owner, words in uses if words]
