"""Finds the parts of a configuration that are valid, but probably mistaken."""

import difflib
import os
from collections.abc import Iterator
from itertools import combinations

from laneway.config.classes import DEFAULT_CLASSES, class_for_agents
from laneway.config.schema import Config
from laneway.core.parameters import KNOWN_PARAMETERS
from laneway.core.request import SHAPE_FEATURES
from laneway.core.section import did_you_mean
from laneway.core.settings import is_metered
from laneway.core.text import short_duration
from laneway.core.weights import may_be_same_weights
from laneway.policy.dead_rules import unreachable_rules
from laneway.policy.overview import backends_by_model, model_groups, requirements
from laneway.policy.pairs import unpaired
from laneway.policy.tiers import find_tiers
from laneway.policy.virtual_models import VirtualModels

USUAL_HOSTED_TTFT_S = 1.0
_STANDARD_TAGS = {"gpu", "tpu", "lpu", "cpu", "owned", "hosted"}

#: A description of some requests, the models that they can name, and their possible classes.
_Asker = tuple[str, frozenset[str] | None, list[str]]


def find_warnings(config: Config) -> Iterator[str]:
    yield from _likely_slips(config)
    yield from unreachable_rules(config)
    yield from _dead_ends(config)
    yield from _paid_bulk(config)
    yield from _mixed_models(config)
    yield from unpaired(config)
    if config.classes["standard"].ttft_s and class_for_agents(config.classes) != "agent":
        yield (
            "coding agents will use class standard, because class agent has no `ttft` or a lower "
            "`priority` than standard; change those keys, or rename the class"
        )
    if config.coordination and config.jobs.max_active and "://" not in config.state:
        yield "`state` is a folder, so each replica has its own jobs; PostgreSQL would share them"
    if config.coordination and config.admin and "://" not in config.state:
        yield "`state` is a folder, so replicas do not share issued keys, drains or usage"
    for backend in config.backends:
        if is_metered(backend) and "owned" in backend.tags and "owned" not in backend.labels:
            yield f"{backend.name} charges for each request but counts as owned; label it `hosted`"


def absent_secrets(config: Config) -> Iterator[str]:
    """Yields a note for each variable or file that is missing on this machine."""
    variables: list[str | None] = [name for b in config.backends for name in b.variables()]
    variables += [tenant.api_key_env for tenant in config.tenants]
    variables += [trainer.api_key_env for trainer in config.trainers]
    variables.append(config.admin.api_key_env if config.admin else None)
    variables.append(config.coordination.password_env if config.coordination else None)
    for variable in dict.fromkeys(variables):
        if variable and not os.environ.get(variable):
            yield f"the environment variable {variable} is not set here; `laneway serve` needs it"
    for path in config.files():
        if not os.access(path, os.R_OK):
            yield f"{path} cannot be read here; `laneway serve` needs it"


def doubtful_targets(config: Config) -> Iterator[str]:
    """Finds targets that rest on hosted APIs alone. Only traffic can show that one is too slow."""
    by_name = {backend.name: backend for backend in config.backends}
    for (names, always), models in model_groups(config).items():
        for name, each in config.classes.items():
            if not each.ttft_s or each.ttft_s >= USUAL_HOSTED_TTFT_S:
                continue
            eligible = find_tiers(each, {*always, *each.require}, [by_name[n] for n in names]).all
            if eligible and all("hosted" in b.tags and b.hardware != "lpu" for b in eligible):
                yield (
                    f"{', '.join(models)}: the class {name} has only hosted APIs, whose first "
                    f"token often takes {USUAL_HOSTED_TTFT_S:g} s, so its target of "
                    f"{short_duration(each.ttft_s)} may be out of reach; if so, raise "
                    f"`classes.{name}.ttft`"
                )


def _likely_slips(config: Config) -> Iterator[str]:
    tags = _STANDARD_TAGS.union(*(backend.tags for backend in config.backends))
    words_of = {name: c.prefer + c.spill + c.require for name, c in config.classes.items()}
    inherited = words_of["standard"] + words_of["interactive"]
    words_of["agent"] = tuple(word for word in words_of["agent"] if word not in inherited)
    uses = [(f"class {name}", words) for name, words in words_of.items()]
    for owner, words in uses + requirements(config):
        for word in words:
            if word not in tags:
                yield f"{owner} names {word!r}, which no backend has; {did_you_mean(word, tags)}"
    for name in config.classes.keys() - {*DEFAULT_CLASSES, "agent"}:
        for near in difflib.get_close_matches(name, DEFAULT_CLASSES, n=1, cutoff=0.85):
            yield f"{name!r} is a new class; did you mean {near!r}?"
    models = config.listed_models() | config.models.keys()
    for name, model in config.models.items():
        for target in (each for each in model.targets if each not in models):
            for near in difflib.get_close_matches(target, models, n=1, cutoff=0.85):
                yield f"{name} names {target!r}, which no backend lists; did you mean {near!r}?"
    features, virtual = KNOWN_PARAMETERS | SHAPE_FEATURES, VirtualModels(config.models)
    for number, rule in enumerate(config.rules, start=1):
        for name in sorted((rule.when.model or frozenset()) - models):
            if virtual.find(name, False):
                continue
            yield f"rule {number} has no effect on {name!r} unless a backend lists that very name"
        for name in sorted(set(rule.when.features or ()) - features):
            for near in difflib.get_close_matches(name, features, n=1):
                yield f"rule {number} names the unknown feature {name!r}; did you mean {near!r}?"


def _dead_ends(config: Config) -> Iterator[str]:
    """Finds requests that policy always refuses. Rules and tenants are checked separately."""
    by_name, classes = {backend.name: backend for backend in config.backends}, config.classes
    unlisted = {backend.name for backend in config.backends if not backend.models}
    askers: dict[frozenset[str], list[_Asker]] = {frozenset(): [("", None, list(classes))]}
    for number, rule in enumerate(config.rules, start=1):
        given = [rule.latency_class] if rule.latency_class else list(classes)
        asker = f" under rule {number}", rule.when.model, given
        askers.setdefault(frozenset(rule.require), []).append(asker)
    for tenant in config.tenants:
        asker = f" for tenant {tenant.name}", tenant.models, list(classes)
        askers.setdefault(frozenset(tenant.require), []).append(asker)
    for (names, always), models in model_groups(config).items():
        serving, stuck = [by_name[name] for name in {*names, *unlisted}], set[str]()
        if unlisted.intersection(names) and not unlisted.issuperset(names):
            continue  # The same models are in a group without those that may list them.
        for require, alike in askers.items():
            closed = {
                name
                for name, each in classes.items()
                if not find_tiers(each, {*always, *require, *each.require}, serving).all
            }
            for whose, only, candidates in alike if closed - stuck else ():
                asked = [model for model in models if only is None or model in only]
                nowhere = [name for name in candidates if name in closed - stuck]
                if asked and nowhere:
                    stuck.update(() if whose else nowhere)
                    yield f"{', '.join(asked)}: nowhere to go as {' or '.join(nowhere)}{whose}"


def _paid_bulk(config: Config) -> Iterator[str]:
    """Finds bulk work for a model that only providers serve."""
    if not config.lists_every_model():
        return
    by_name = {backend.name: backend for backend in config.backends}
    for (names, always), models in model_groups(config).items():
        for name, bulk in config.classes.items():
            eligible = find_tiers(bulk, {*always, *bulk.require}, [by_name[each] for each in names])
            for backend in () if bulk.ttft_s else eligible.all:
                if is_metered(backend) and backend.tags.isdisjoint(bulk.prefer + bulk.spill):
                    yield (
                        f"{', '.join(models)}: {name} goes to {backend.name}, which charges for "
                        "each request, because no backend matches `prefer`; if you intend that, "
                        f"add {backend.name} to `classes.{name}.spill`"
                    )


def _mixed_models(config: Config) -> Iterator[str]:
    """Finds a public model name that seems to mean different weights on different backends."""
    for model, backends in sorted(backends_by_model(config).items()):
        for one, other in combinations(sorted({each.models[model] for each in backends}), 2):
            if not may_be_same_weights(model, one, other):
                yield (
                    f"{model} is {one} on one backend and {other} on another, so a reply that "
                    "fails on one cannot continue on the other. If they are different models, "
                    f"give each its own name, and add `models: {{{model}: {{fallback: [A, B]}}}}`"
                )
                break
