"""Finds what is valid in a configuration, but probably not meant."""

import difflib
import os
import re
from collections.abc import Iterator
from itertools import combinations

from laneway.config.schema import DEFAULT_CLASSES, Config
from laneway.core.parameters import KNOWN_PARAMETERS
from laneway.core.request import SHAPE_FEATURES
from laneway.core.section import did_you_mean
from laneway.core.settings import is_metered
from laneway.policy.dead_rules import unreachable_rules
from laneway.policy.lanes import find_tiers
from laneway.policy.overview import model_groups, requirements
from laneway.policy.virtual_models import VirtualModels

_STANDARD_TAGS = {"gpu", "tpu", "lpu", "cpu", "owned", "hosted"}

# The parts of a model's name that providers add or leave out for the same weights.
_INCIDENTAL = re.compile(
    r".*/|\b(meta|instruct|it|chat|versatile|instant|turbo|hf|gguf|awq|gptq|latest|[bf][fp]\d+"
    r"|int\d|q\d\w*)\b"
)

#: Whose requests, what they require, the models that they can name, and their possible classes.
_Asker = tuple[str, frozenset[str], frozenset[str] | None, list[str]]


def find_warnings(config: Config) -> Iterator[str]:
    yield from _likely_slips(config)
    yield from unreachable_rules(config)
    yield from _dead_ends(config)
    yield from _paid_bulk(config)
    yield from _mixed_models(config)
    if config.coordination and config.jobs.max_active and "://" not in config.state:
        yield "`state` is a folder, so each replica has its own jobs; PostgreSQL would share them"
    if config.coordination and config.admin and "://" not in config.state:
        yield "`state` is a folder, so a key, a drain or usage is known to one replica alone"
    for backend in config.backends:
        if is_metered(backend) and "owned" in backend.tags and "owned" not in backend.labels:
            yield f"{backend.name} is paid by the token but counts as owned; give it a label"


def absent_secrets(config: Config) -> Iterator[str]:
    """These are facts of this machine, where the gateway may never run, and not of the file."""
    variables = [b.api_key_env for b in config.backends if not b.api_key_file]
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
    features = KNOWN_PARAMETERS | SHAPE_FEATURES
    for number, rule in enumerate(config.rules, start=1):
        for name in sorted((rule.when.model or frozenset()) - models):
            if VirtualModels(config.models).find(name, False):
                continue
            yield f"rule {number} has no effect on {name!r} unless a backend lists that very name"
        for name in sorted(set(rule.when.features or ()) - features):
            for near in difflib.get_close_matches(name, features, n=1):
                yield f"rule {number} names the unknown feature {name!r}; did you mean {near!r}?"


def _dead_ends(config: Config) -> Iterator[str]:
    """Requests that policy would always refuse. A rule's and a tenant's needs are taken apart."""
    by_name, classes = {backend.name: backend for backend in config.backends}, config.classes
    unlisted = {backend.name for backend in config.backends if not backend.models}
    askers: list[_Asker] = [("", frozenset(), None, list(classes))]
    for number, rule in enumerate(config.rules, start=1):
        given = [rule.latency_class] if rule.latency_class else list(classes)
        askers.append((f" under rule {number}", frozenset(rule.require), rule.when.model, given))
    for tenant in config.tenants:
        words = frozenset(tenant.require)
        askers.append((f" for tenant {tenant.name}", words, tenant.models, list(classes)))
    for (names, always), models in model_groups(config).items():
        serving, stuck = [by_name[name] for name in {*names, *unlisted}], set[str]()
        if unlisted.intersection(names) and not unlisted.issuperset(names):
            continue  # The same models are in a group without those that may list them.
        for whose, require, only, candidates in askers:
            asked = [model for model in models if only is None or model in only]
            nowhere = [
                name
                for name in candidates
                if name not in stuck
                and not find_tiers(
                    classes[name], {*always, *require, *classes[name].require}, serving
                ).all
            ]
            if asked and nowhere:
                stuck.update(() if whose else nowhere)
                yield f"{', '.join(asked)}: nowhere to go as {' or '.join(nowhere)}{whose}"


def _paid_bulk(config: Config) -> Iterator[str]:
    """A class that matches none of a model's backends uses them all."""
    if not all(backend.models for backend in config.backends):
        return
    for (names, always), models in model_groups(config).items():
        serving = [backend for backend in config.backends if backend.name in names]
        for name, bulk in config.classes.items():
            lane = find_tiers(bulk, {*always, *bulk.require}, serving)
            for backend in () if bulk.ttft_s else lane.all:
                if is_metered(backend) and backend.tags.isdisjoint(bulk.prefer + bulk.spill):
                    yield (
                        f"{', '.join(models)}: {name} goes to {backend.name}, which is paid by the "
                        "token, for want of anything that it prefers; if that is meant, prefer it"
                    )


def _mixed_models(config: Config) -> Iterator[str]:
    """Finds a name that backends seem to give to different weights, going by their own names."""
    for model in sorted(config.listed_models()):
        own = sorted({each.models[model] for each in config.backends if model in each.models})
        for pair in combinations(own, 2):
            shorter, longer = sorted(map(_name_parts, pair), key=len)
            if not (set(shorter) <= set(longer) or "".join(shorter) in "".join(longer)):
                yield (
                    f"{model} is {pair[0]} on one backend and {pair[1]} on another; if those are "
                    "different models, a reply that fails over is made of both. Give each its own "
                    f"name, and add `models: {{{model}: {{fallback: [FIRST, SECOND]}}}}`"
                )
                break


def _name_parts(name: str) -> list[str]:
    return re.findall(r"[a-z]+|[\d.]+", _INCIDENTAL.sub("", name.lower()))
