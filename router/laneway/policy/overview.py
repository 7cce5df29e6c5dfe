"""Describes where each class can be routed, for `laneway check`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from laneway.config.schema import Config
from laneway.config.virtual_models import Path
from laneway.core.latency_class import LatencyClass
from laneway.core.limits import Limits
from laneway.core.settings import BackendSettings, is_metered
from laneway.policy.pairs import describe_pairs
from laneway.policy.tiers import find_tiers, may_fall_back


def describe_routing(config: Config) -> Iterator[str]:
    """Yields a line per class, for each group of models that are routed alike."""
    by_name = {backend.name: backend for backend in config.backends}
    for (names, require), models in model_groups(config, without=config.models).items():
        for class_name, latency_class in config.classes.items():
            eligible = _describe_tiers(latency_class, require, [by_name[name] for name in names])
            yield f"{', '.join(models)}: {class_name} -> {eligible}"
    virtual = _VirtualRouting(config)
    for name in config.models:
        for class_name, latency_class in config.classes.items():
            eligible = virtual.describe((name,), latency_class, [])
            yield f"{name}: {class_name} -> {eligible or 'nowhere'}"
    yield from describe_pairs(config)
    for trainer in config.trainers:
        leaves = " (leaves the network)" if "hosted" in trainer.tags else ""
        yield f"{', '.join(trainer.models)}: fine-tuning -> {trainer.name}{leaves}"
    for owner, words in requirements(config):
        yield f"{owner} requires backends that match {' and '.join(words)}"


def backends_by_model(config: Config) -> dict[str, list[BackendSettings]]:
    serving: dict[str, list[BackendSettings]] = {}
    for backend in config.backends:
        for model in backend.models:
            serving.setdefault(model, []).append(backend)
    return serving


def model_groups(
    config: Config, without: Collection[str] = ()
) -> dict[tuple[tuple[str, ...], frozenset[str]], list[str]]:
    """Groups models by their backends, and by what rules require of all their requests."""
    groups: dict[tuple[tuple[str, ...], frozenset[str]], list[str]] = defaultdict(list)
    unlisted = tuple(backend.name for backend in config.backends if not backend.models)
    required = _required_by_model(config)
    for model, backends in sorted(backends_by_model(config).items()):
        if model not in without:
            names, require = tuple(each.name for each in backends), required[""] | required[model]
            groups[names, require].append(model)
            if unlisted:
                label = f"{model}, if {' or '.join(unlisted)} lists that very name"
                groups[names + unlisted, require].append(label)
    if unlisted:
        groups[unlisted, required[""]].append(f"any other model of {' or '.join(unlisted)}")
    return groups


def _required_by_model(config: Config) -> dict[str, frozenset[str]]:
    """Returns what rules require of every request for each model, and under "", for any model."""
    required: dict[str, frozenset[str]] = defaultdict(frozenset)
    for rule in config.rules:
        for model in (rule.when.model or [""]) if rule.when.has_only("model") else ():
            required[model] |= set(rule.require)
    return required


class _VirtualRouting:
    def __init__(self, config: Config) -> None:
        self._models, self._required = config.models, _required_by_model(config)
        self._serving = backends_by_model(config)
        self._unlisted = [backend for backend in config.backends if not backend.models]

    def describe(
        self, path: Path, latency_class: LatencyClass, earlier: list[Sequence[BackendSettings]]
    ) -> str:
        """Describes the routes behind a path, and appends each model's backends to `earlier`."""
        if (name := path[-1]) in self._models and name not in path[:-1]:
            model, before = self._models[name], len(earlier)
            steps = [self.describe((*path, to), latency_class, earlier) for to in model.fallback]
            sides = []
            for side, weight in model.split.items():
                own = earlier[:before]
                if weight and (eligible := self.describe((*path, side), latency_class, own)):
                    sides.append(f"{100 * weight / sum(model.split.values()):.3g}%: [{eligible}]")
                    earlier += own[before:]
            return "; then ".join(filter(None, steps)) or " or ".join(sides)
        listed = self._serving.get(name, [])
        require = frozenset().union(*(self._required[each] for each in ("", *path)))
        if not may_fall_back(latency_class, earlier, listed):
            return ""
        earlier.append(listed)
        return f"{name} on {_describe_tiers(latency_class, require, listed or self._unlisted)}"


def _describe_tiers(
    latency_class: LatencyClass, require: frozenset[str], serving: Sequence[BackendSettings]
) -> str:
    eligible = find_tiers(latency_class, require.union(latency_class.require), serving)
    return "; then ".join(", ".join(map(_describe, tier)) for tier in eligible if tier) or "nowhere"


def _describe(backend: BackendSettings) -> str:
    notes = [f"a {backend.hardware} pool" if backend.pool else backend.hardware]
    if backend.role:
        notes.append(f"role {backend.role}")
    if "hosted" in backend.tags:
        notes.append("leaves the network")
    if is_metered(backend):
        caps = [_describe_caps(backend.limits)]
        for model, own in backend.per_model.items():
            if own.limits.caps_dollars:
                caps.append(f"{_describe_caps(own.limits)} on {model}")
        notes.append("; ".join(filter(None, caps)) or "no spending cap of its own")
    return f"{backend.name} ({', '.join(notes)})"


def _describe_caps(limits: Limits) -> str:
    caps = limits.model_dump(exclude_none=True).items()
    set_caps = [f"${n:g} per {key.split('_')[-1]}" for key, n in caps if key.startswith("dollars_")]
    return f"at most {' and '.join(set_caps)}" if set_caps else ""


def requirements(config: Config) -> list[tuple[str, tuple[str, ...]]]:
    uses = [(f"rule {n}", rule.require) for n, rule in enumerate(config.rules, start=1)]
    uses += [(f"tenant {tenant.name}", tenant.require) for tenant in config.tenants]
    return [(owner, words) for owner, words in uses if words]
